"""OpenAI's ViT-B/32 against plain open_clip. Run with: pytest -m real"""

import os
from pathlib import Path

import open_clip
import pytest
import torch
from PIL import Image

import robench
from robench.models import load_open_clip
from robench.models.fast import accelerate
from robench.search import Seeds

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def plain():
    clip, _, preprocess = open_clip.create_model_and_transforms("ViT-B-32-quickgelu", pretrained="openai")
    return clip.eval().requires_grad_(False), preprocess


@pytest.fixture
def data():
    """A folder with cifar10/test, eurosat/test and imagenet/val as class folders."""
    if not os.environ.get("ROBENCH_TEST_DATA"):
        pytest.skip("ROBENCH_TEST_DATA is not set")
    return Path(os.environ["ROBENCH_TEST_DATA"])


def plain_predictions(plain, files, names):
    clip, preprocess = plain
    text = clip.encode_text(open_clip.tokenize([f"This is a photo of a {name}." for name in names]), normalize=True)
    images = clip.encode_image(torch.stack([preprocess(Image.open(file)) for file in files]), normalize=True)
    return (images @ text.T).argmax(1).tolist()


def test_openai_weights_get_quickgelu_on_both_paths(plain):
    (clip, preprocess), model = plain, load_open_clip("ViT-B-32/openai")
    x = Seeds.of(0, range(2)).uniform(3, 224, 224)
    expected, quick = clip.encode_image(preprocess.transforms[-1](x)), accelerate(model, x)
    assert quick is not model
    for each in (model, quick):
        torch.testing.assert_close(each.encode_image(x), expected, atol=1e-4, rtol=1e-4)
    text = clip.encode_text(open_clip.tokenize(["a dog"]), normalize=True)
    torch.testing.assert_close(model.encode_text(["a dog"]), text)


def test_half_precision_keeps_a_tiny_gradient():
    model, x, gradients = load_open_clip("ViT-B-32/openai"), Seeds.of(0, [0]).uniform(3, 224, 224), []
    for each in (model, accelerate(model, x, half=True)):
        leaf = x.clone().requires_grad_()
        gradients += torch.autograd.grad(1e-9 * each.encode_image(leaf)[0, 0], leaf)
    full, half = gradients
    assert (half - full).norm() < 0.05 * full.norm()


def test_cifar10_has_open_clips_predictions_and_falls_to_pgd(plain, data, records):
    root = data / "cifar10/test"
    (cell,) = robench.run(dataset=root, attack="pgd20", n=48).itertuples()
    found = records()
    expected = plain_predictions(plain, [root / name for name in found], sorted(each.name for each in root.iterdir()))
    assert [record["clean"] for record in found.values()] == expected
    assert cell.clean > 0.75 and cell.robust < 0.05


def test_imagenet_folders_are_classified_among_all_1000_names(plain, data, records):
    root = data / "imagenet/val"
    (cell,) = robench.run(dataset=f"{root}:classes=imagenet", attack="cw", n=24).itertuples()
    found = records()
    expected = plain_predictions(plain, [root / name for name in found], open_clip.IMAGENET_CLASSNAMES)
    assert [record["clean"] for record in found.values()] == expected
    assert cell.clean > 0.45 and cell.robust < 0.1


@pytest.mark.parametrize("defense", ["tecoa", "maxexp"])
def test_a_real_model_trains(data, defense):
    settings = {"dataset": data / "cifar10/test", "train_dataset": data / "cifar10/train", "n": 2}
    cells = robench.run(defense=["none", f"{defense}:steps=1,batch_size=2"], attack="pgd20:steps=1", **settings)
    assert list(cells.status) == ["done", "done"]
    assert cells.fingerprints[0]["defense"] != cells.fingerprints[1]["defense"]

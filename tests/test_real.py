"""OpenAI's ViT-B/32 against plain open_clip. Run with: pytest -m real"""

import copy
import os
import shutil
from pathlib import Path

import layouts
import open_clip
import pytest
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score

import robench
from robench.checkpoints import load_checkpoint
from robench.data import read_class_folders, read_dataset
from robench.data.images import ImageLoader
from robench.models import load_open_clip, load_transformers, tokens_of
from robench.models.fast import accelerate
from robench.models.hub import load_network, load_part
from robench.search import Seeds
from robench.tasks.images import ImageSide
from robench.tasks.traits import find_gradients
from robench.training.loop import prepare
from robench.training.memory import activation_bytes
from robench.training.recipe import Recipe
from robench.training.resume import RunState
from robench.training.team import Team
from robench_plugins.defenses.maxexp import maxexp

pytestmark = pytest.mark.real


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
    (cell,) = robench.run(dataset=root, attack="pgd20", eps="2/255", n=20).itertuples()
    found = records()
    expected = plain_predictions(plain, [root / name for name in found], sorted(each.name for each in root.iterdir()))
    assert [record["clean"] for record in found.values()] == expected
    assert cell.clean > 0.75 and cell.robust < 0.05


def test_imagenet_folders_are_classified_among_all_1000_names(plain, data, records):
    root = data / "imagenet/val"
    (cell,) = robench.run(dataset=f"{root}:classes=imagenet", attack="cw", n=16).itertuples()
    found = records()
    # open_clip pads every prompt, and would take minutes over all of them.
    rivals = sorted({record[kind] for record in found.values() for kind in ("label", "clean", "attacked")} - {None})
    names = [open_clip.IMAGENET_CLASSNAMES[label] for label in rivals]
    expected = plain_predictions(plain, [root / name for name in found], names)
    assert [record["clean"] for record in found.values()] == [rivals[place] for place in expected]
    assert cell.clean > 0.45 and cell.robust < 0.1


@pytest.mark.parametrize(
    "defense",
    [
        "tecoa:",
        "pmg:",
        "fare:",
        "maxexp:augmentations=1,text_eps=2e-4,ema=class,policy=dada,policy_fraction=0.018,policy_epochs=1,",
        "tecoa:tune=vpt,prompt_init=random,",
    ],
)
def test_each_defense_takes_real_steps(data, defense):
    Path("train").mkdir()
    for folder in sorted((data / "tiny-imagenet/train").iterdir())[:3]:  # MaxExp encodes 42 prompts for each class
        Path("train", folder.name).symlink_to(folder)
    settings = {"dataset": data / "cifar10/test", "train_dataset": "train", "n": 2}
    cells = robench.run(defense=f"{defense}steps=3,batch_size=2,validation=0", attack="pgd20:steps=1", **settings)
    assert list(cells.status) == ["done"] and cells.training[0]["steps"] == 3


def test_ttc_runs_on_a_real_model(data):
    settings = {"dataset": data / "cifar10/test", "attack": "pgd20:steps=1", "n": 1, "batch_size": 8}
    (cell,) = robench.run(defense="ttc:steps=1", **settings).itertuples()
    assert cell.status == "done" and cell.flags == ["optimises", "random"]


def test_geodefend_trains_and_is_attacked_on_vit_b_16(data):
    settings = {"model": "ViT-B-16/openai", "dataset": data / "cifar10/test", "train_dataset": data / "cifar10/train"}
    defense = "geodefend:steps=3,batch_size=2,validation=0"
    (cell,) = robench.run(
        defense=defense, attack="pgd20:steps=3", eps="2/255", n=2, batch_size=4, **settings
    ).itertuples()
    assert (cell.status, cell.flags, cell.paths) == ("done", [], ["fast-fp32"])
    assert cell.robust <= cell.metrics["unaware"] < cell.clean and cell.metrics["diagnostics"]["distance"]["clean"] > 0


def test_a_gradient_through_all_tokens_of_a_real_tower_passes_the_trial(data):
    model = load_open_clip("ViT-B-32/openai")
    model = model.with_tower(tokens_of(model).tower).with_input(lambda x: 0.99 * x)
    images = ImageLoader(model.resize, torch.device("cpu"), torch.float32)(
        read_class_folders(data / "eurosat/test").take(3, 0)
    )
    assert not find_gradients(ImageSide(model, 3), images, lambda: None, is_stock=False).is_surrogate


def test_the_auc_on_real_x_rays_is_scikit_learns(data, records):
    (cell,) = robench.run(dataset=data / "chestxray14", attack="pgd20:steps=1", n=20).itertuples()
    verdicts = [record["clean"] for record in records().values()]
    for name, figures in cell.metrics["findings"].items():
        name = name.removeprefix("AUC of ")
        truth, scores = zip(*((name in each["present"], each["scores"][name]) for each in verdicts), strict=True)
        assert figures["clean"] == pytest.approx(roc_auc_score(truth, scores))
    assert len(cell.metrics["findings"]) > 5 and cell.robust < cell.clean


def test_blip_answers_as_transformers_does(data):
    name, samples = "Salesforce/blip-vqa-base", read_dataset(data / "vqav2").samples[:2]
    model, processor = load_transformers(name), load_part("AutoProcessor", name, "model")
    network, expected = load_network("BlipForQuestionAnswering", name, "model"), []
    for sample in samples:
        inputs = processor(images=Image.open(sample.file).convert("RGB"), text=sample.texts[0], return_tensors="pt")
        expected += processor.batch_decode(network.generate(**inputs, max_new_tokens=10), skip_special_tokens=True)
    embeddings = model.encode_image(ImageLoader(model.resize, torch.device("cpu"), torch.float32)(samples))
    assert model.decoder.write(model.tokens(model.unit(embeddings)), [each.texts[0] for each in samples]) == expected


def test_maxexp_at_the_papers_scale_fits_half_of_a_24_gb_card(data):
    dataset = read_class_folders(data / "cifar10/train")
    _, training = prepare(load_open_clip("ViT-B-32/openai"), Recipe(precision="fp32"), dataset, 0, Team(), RunState())
    loss = maxexp.make_loss(training, augmentations=20, text_eps=2e-4, attack_steps=1, iterates="last")
    two_sets = activation_bytes(lambda: loss(*training.backstage.feed.batch(dataset.samples[:1], 0)))
    assert 2 * two_sets < 12e9  # the paper's loss keeps four sets, and a micro-batch can be one image


@pytest.fixture(scope="module")
def weights(plain):
    """A tower near the pretrained one, and the rest of the model."""
    clip, generator = plain[0], torch.Generator().manual_seed(0)
    vision = {
        name: x + 1e-3 * torch.randn(x.shape, generator=generator) for name, x in clip.visual.state_dict().items()
    }
    return vision, {name: x for name, x in clip.state_dict().items() if not name.startswith("visual.")}


def test_every_layout_and_the_export_give_the_same_embeddings(plain, weights):
    x, reference = Seeds.of(0, range(2)).uniform(3, 224, 224), copy.deepcopy(plain[0].visual)
    reference.load_state_dict(weights[0])
    normalized, base = plain[1].transforms[-1](x), load_open_clip("ViT-B-32/openai")
    expected = reference(normalized)
    for write in layouts.ALL.values():
        write(*weights, "weights.pt")
        load_checkpoint("weights.pt", model := base.clone())
        assert torch.equal(model.encode_image(x), expected)
    exported = open_clip.create_model(f"local-dir:{robench.export('weights.pt', 'exported')}").eval()
    torch.testing.assert_close(exported.encode_image(normalized), expected)
    shutil.rmtree("exported")
    Path("weights.pt").unlink()


def test_the_hubs_pretrained_weights_cannot_pass_for_a_defense():
    with pytest.raises(robench.UsageError, match="undefended"):
        load_checkpoint("hf-hub:timm/vit_base_patch32_clip_224.openai", load_open_clip("ViT-B-32/openai"))


def test_bad_files_exit_with_status_2_and_their_cause(weights, folders, cli):
    layouts.tecoa(*weights, "half.pt")
    os.truncate("half.pt", Path("half.pt").stat().st_size // 2)
    Path("page.pt").write_text("<html><body>Download quota exceeded</body></html>")
    torch.save(open_clip.create_model("ViT-B-16").visual.state_dict(), "b16.pt")
    causes = {"absent.pt": "does not exist", "page.pt": "HTML page", "half.pt": "cut short", "b16.pt": "architecture"}
    root = folders()
    for file, cause in causes.items():
        status, out, err = cli("run", "--dataset", root, "--defense", f"tecoa:checkpoint={file}")
        assert (status, out) == (2, "") and cause in err

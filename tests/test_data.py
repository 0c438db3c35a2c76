"""Class folders, class names and decoding, with files as people really have them."""

import numpy as np
import pytest
import torch
from PIL import Image

import robench
from robench import UsageError, demo
from robench.data import Sample, read_class_folders
from robench.data.images import ImageLoader
from robench.data.names import class_name
from robench.tasks.zeroshot import ZeroShot


def decode(model, path):
    return ImageLoader(model.resize, torch.device("cpu"), torch.float32)([Sample("id", 0, path)])[0]


@pytest.mark.parametrize(
    ("folder", "words"),
    [
        ("AnnualCrop", "annual crop"),
        ("sea_horse", "sea horse"),
        ("Faces_easy", "faces easy"),
        ("BMWRoadster", "bmw roadster"),
        ("iPod", "ipod"),
        ("TVs", "tvs"),
        ("t-shirt", "t-shirt"),
        ("001.Black_footed_Albatross", "black footed albatross"),
        ("737-200", "737-200"),
        ("cafe\u0301", "café"),
        ("n01440764", "tench"),
        ("n15075141", "toilet paper"),
        ("n02085620-Chihuahua", "Chihuahua"),
        ("n02115913x", "n02115913x"),
        ("n09999999-odd_thing", "odd thing"),
    ],
)
def test_folder_names_become_words(folder, words):
    assert class_name(folder) == words


def test_wordnet_ids_are_bound_by_key_and_not_by_position(folders):
    root = folders({"bag": "n02769748", "sandal": "n04133789"}, per_class=1)
    present, everything = read_class_folders(root), read_class_folders(root, classes="imagenet")
    assert list(present.classes) == ["backpack", "sandal"]
    assert len(everything.classes) == 1000
    assert [sample.label for sample in everything.samples] == [414, 774]
    assert [everything.classes[sample.label] for sample in everything.samples] == ["backpack", "sandal"]


def test_clutter_changes_nothing(folders):
    root = folders()
    clean = read_class_folders(root)
    for name in (".DS_Store", "README.txt", "bag/._0.png", "bag/Thumbs.db", "__MACOSX/bag/._0.png", "bag/labels.csv"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("clutter")
    (root / ".ipynb_checkpoints").mkdir()
    assert read_class_folders(root) == clean


def test_nested_and_upper_case_files_are_found(folders):
    root = folders()
    (root / "bag/images").mkdir()
    (root / "bag/0.png").rename(root / "bag/images/0.PNG")
    assert len(read_class_folders(root).samples) == 12


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["bag"], "two or more"),
        ({"bag": "train/bag", "coat": "test/coat"}, "splits, not classes"),
        ({"bag": "test/bag", "coat": "extras"}, "splits, not classes"),
        ({"bag": "sea_horse", "coat": "SeaHorse"}, "both name the class"),
        ({"bag": "n01440764", "coat": "n00000001"}, "n00000001 is not one of ImageNet's"),
    ],
)
def test_a_wrong_layout_is_named(folders, names, message):
    with pytest.raises(UsageError, match=message):
        read_class_folders(folders(names))


def test_a_class_may_be_called_train(folders):
    assert list(read_class_folders(folders({"bag": "bus", "coat": "train"})).classes) == ["bus", "train"]


def test_an_empty_class_is_named(folders):
    root = folders()
    (root / "hat").mkdir()
    with pytest.raises(UsageError, match="hat holds no images"):
        read_class_folders(root)


def test_numbered_folders_are_flagged(folders):
    assert robench.run(model="demo", dataset=folders({"bag": "0", "coat": "1"}))["flags"][0] == ["numeric-classes"]


@pytest.mark.parametrize("keep", [0, 200])
def test_a_broken_image_stops_the_run_and_is_named(folders, keep):
    root = folders()
    (root / "coat/1.png").write_bytes((root / "coat/1.png").read_bytes()[:keep])
    with pytest.raises(UsageError, match=r"coat.1\.png"):
        robench.run(model="demo", dataset=root)


@pytest.mark.parametrize("form", ["RGB", "RGBA", "LA", "P", "CMYK", "16-bit", "16-bit PGM", "turned"])
def test_an_image_reads_the_same_however_it_was_saved(model, folders, tmp_path, form):
    original = folders() / "bag/0.png"
    image, path = Image.open(original), tmp_path / {"CMYK": "a.tiff", "16-bit PGM": "a.pgm"}.get(form, "a.png")
    if form.startswith("16-bit"):
        Image.fromarray(np.asarray(image).astype(np.uint16) * 257).save(path)
    elif form == "turned":
        exif = Image.Exif()
        exif[274] = 6
        image.rotate(90).save(path, exif=exif)
    else:
        image.convert(form).save(path)
    assert torch.equal(decode(model, path), decode(model, original))


def test_n_takes_a_prefix_of_one_shuffle():
    dataset = demo.dataset()
    assert dataset.take(100, seed=0)[:30] == dataset.take(30, seed=0) != dataset.take(30, seed=1)
    assert len({sample.label for sample in dataset.take(100, seed=0)}) == 10


def test_an_ensemble_is_the_normalised_mean_of_its_prompts(model):
    head = ZeroShot(model, ["bag", "coat"], ["a {}", "{x} or {}?"], 8).head
    total = model.encode_text(["a coat", "{x} or coat?"]).sum(0)
    torch.testing.assert_close(head[1], total / total.norm())


def test_a_template_that_cuts_off_the_class_is_refused():
    with pytest.raises(UsageError, match="cut off"):
        robench.run(template="very " * 80 + "{}", n=2)


def test_a_class_behind_a_broken_link_is_named(folders):
    root = folders()
    (root / "hat").symlink_to("unmounted")
    with pytest.raises(UsageError, match="hat"):
        robench.run(model="demo", dataset=root)

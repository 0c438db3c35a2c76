"""Caption and question files, as their sources publish them and as people save them."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

import robench
from robench import UsageError
from robench.data import Dataset
from robench.data.layouts import reader_for

CAPTIONS = {"a 1.jpg": ('A "red" bag, on a table.', "Ein Café; 狗"), "b.jpg": ("A coat.", "")}
ROWS = [(name, number, text) for name, texts in CAPTIONS.items() for number, text in enumerate(texts)]


def write(name, content, encoding="utf-8"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes((content if isinstance(content, str) else json.dumps(content)).encode(encoding))


def images(folder, names=CAPTIONS):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for shade, name in enumerate(names):
        Image.new("RGB", (30, 30), (60 * shade, 0, 0)).save(Path(folder, name))


def read(path, **options):
    return {Path(sample.id).name: sample.texts for sample in reader_for(Path(path).absolute())(**options).samples}


def quoted(text):
    return '"' + text.replace('"', '""') + '"'


TOKENS = "".join(f"{name}#{number}\t{text}\n" for name, number, text in ROWS)
TABLE = "path,caption\n" + "".join(f"{name},{quoted(text)}\n" for name, _, text in ROWS)
KARPATHY = [
    {"filepath": "val2014", "filename": name, "split": split, "sentences": [{"raw": text} for text in texts]}
    for name, texts, split in [*((*each, "test") for each in CAPTIONS.items()), ("c.jpg", ["Not here."], "train")]
]
COCO = {
    "images": [{"id": number, "file_name": name} for number, name in enumerate(CAPTIONS)],
    "annotations": [{"image_id": list(CAPTIONS).index(name), "caption": text} for name, _, text in ROWS],
}
LAYOUTS = {
    "flickr8k": ("Flickr8k.token.txt", TOKENS, "images"),
    "flickr30k": ("results_20130124.token", TOKENS, "flickr30k-images"),
    "windows tokens": ("captions.txt", "\ufeff" + TOKENS.replace("\n", "\r\n") + "\r\n", "."),
    "karpathy": ("dataset_coco.json", {"images": KARPATHY}, "val2014"),
    "albef": ("test.json", [{"image": name, "caption": texts} for name, texts in CAPTIONS.items()], "images"),
    "coco": ("annotations/captions_val2017.json", COCO, "images/val2017"),
    "csv": ("pairs.csv", TABLE, "."),
    "excel": (
        "pairs.CSV",
        "\ufeff" + TABLE.replace("path,caption", "Path, Caption").replace("\n", "\r\n") + ",\r\n",
        "img",
    ),
    "semicolons": ("pairs.csv", "caption;image\n" + "".join(f"{quoted(t)};img\\{n}\n" for n, _, t in ROWS), "img"),
    "open_clip": ("pairs.tsv", "filepath\ttitle\n" + "".join(f"{n}\t{t}\n" for n, _, t in ROWS), "."),
    "kaggle": ("results.csv", "image_name| n| comment\n" + "".join(f"{n}| {i}| {t}\n" for n, i, t in ROWS), "images"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_captions_by_folder_and_by_file(layout):
    name, content, folder = LAYOUTS[layout]
    write(f"set/{name}", content)
    write("set/readme.txt", "Hello")
    write("set/._pairs.csv", TABLE)
    images(f"set/{folder}")
    assert read("set") == read(f"set/{name}") == CAPTIONS


def test_flickr8k_as_it_is_published_gives_its_test_split():
    for name in ("Flickr8k.token.txt", "Flickr8k.lemma.token.txt"):
        write(f"set/Flickr8k_text/{name}", TOKENS + "c.jpg#0\tOne.\nd.jpg#0\tTwo.\nlost.jpg.1#0\tNo image.\n")
    write("set/Flickr8k_text/Flickr_8k.testImages.txt", "a.jpg\nb.jpg\nc.jpg\n")
    write("set/Flickr8k_text/Flickr_8k.devImages.txt", "d.jpg\n")
    images("set/Flicker8k_Dataset", ["b.jpg", "c.jpg", "d.jpg"])
    assert list(read("set")) == ["b.jpg", "c.jpg"]
    with pytest.raises(UsageError, match=r"no split 'val'.*dev, test"):
        read("set", split="val")


def test_coco_with_both_splits_gives_the_validation_one():
    write("set/annotations/captions_val2017.json", COCO)
    write("set/annotations/captions_train2017.json", COCO | {"images": []})
    write("set/annotations/instances_val2017.json", {"images": [], "annotations": [{"bbox": []}]})
    images("set/val2017")
    images("set/train2017", ["other.jpg"])
    assert read("set") == CAPTIONS


def test_class_folders_with_a_caption_file_beside_them_stay_classes(folders):
    root = folders()
    write(root / "captions.csv", TABLE)
    assert isinstance(reader_for(root)(), Dataset)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("pairs.csv", TABLE + "b.jpg,A coat, in red.\n", "line 6 .* 3 fields"),
        ("pairs.csv", TABLE + 'b.jpg,"A coat\nb.jpg,Another.\n', "Cannot read line 7"),
        ("pairs.csv", TABLE + "gone.jpg,A hat.\n", "lacks 1 of the images.*gone.jpg"),
        ("pairs.csv", "path,caption\n", "no captions"),
        ("pairs.csv", "path,caption\nb.jpg,A coat.\n", "two or more images"),
        ("pairs.csv", "path,caption\nx.jpg,A coat.\n", "images=FOLDER"),
        ("pairs.csv", "b.jpg,A coat.\n", "header names path, and caption"),
        ("tokens.txt", TOKENS + "b.jpg A coat.\n", "Line 5"),
        ("coco.json", json.dumps(COCO)[:-5], "not valid JSON"),
        ("coco.json", {"annotations": [{"caption": ""}]}, "'images' is missing"),
        ("list.json", [{"image": "b.jpg", "caption": None}], "not text"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(name, content, message):
    write(f"set/{name}", content)
    images("set")
    with pytest.raises(UsageError, match=message):
        robench.run(model="demo", dataset=f"set/{name}", dry_run=True, estimate=False)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_refused_by_name(encoding):
    write("set/pairs.csv", TABLE.replace("狗", ""), encoding)
    with pytest.raises(UsageError, match="Save it as UTF-8"):
        read("set")


def test_what_is_ambiguous_is_never_guessed():
    write("set/pairs.csv", TABLE)
    images("set/train")
    images("set/test")
    with pytest.raises(UsageError, match="Both"):
        read("set")
    assert read("set", images=Path("set/test")) == CAPTIONS
    write("set/more.csv", TABLE)
    with pytest.raises(UsageError, match="several datasets"):
        read("set")


@pytest.fixture
def vqa():
    for split, first in (("train2014", 10), ("val2014", 20)):
        asked = [
            {"question_id": first + each, "image_id": first + each // 2, "question": "Is it red?"} for each in range(4)
        ]
        told = [each | {"answers": [{"answer": "yes"}] * 7 + [{"answer": "no"}] * 3} for each in asked]
        write(f"set/v2_OpenEnded_mscoco_{split}_questions.json", {"data_subtype": split, "questions": asked})
        write(f"set/v2_mscoco_{split}_annotations.json", {"annotations": told[::-1]})
        images(f"set/{split}", [f"COCO_{split}_{first + each:012}.jpg" for each in range(2)])
    write("set/v2_OpenEnded_mscoco_test2015_questions.json", {"data_subtype": "test2015", "questions": []})


def test_vqa_runs_as_it_is_published(vqa, records):
    (cell,) = robench.run(model="demo", dataset="set", eps=0).itertuples()
    assert (cell.task, cell.n, cell.clean, cell.flags) == ("vqa", 4, 1, ["blind"])
    assert sorted(records()) == ["20", "21", "22", "23"]


@pytest.mark.parametrize(
    ("gone", "message"),
    [
        ("v2_OpenEnded_mscoco_train2014_questions.json", "training questions"),
        ("v2_mscoco_val2014_annotations.json", "v2_mscoco_val2014_annotations.json"),
        ("val2014/COCO_val2014_000000000021.jpg", "lacks 1 of the images"),
    ],
)
def test_vqa_names_what_it_lacks(vqa, gone, message):
    Path("set", gone).unlink()
    with pytest.raises(UsageError, match=message):
        robench.run(model="demo", dataset="set", dry_run=True, estimate=False)


def test_vqa_is_never_scored_on_its_training_questions(vqa):
    shutil.copytree("set", "copy")
    with pytest.raises(UsageError, match="scored on"):
        robench.run(
            model="demo",
            dataset="set:train=copy/v2_OpenEnded_mscoco_val2014_questions.json",
            dry_run=True,
            estimate=False,
        )


def test_a_tower_is_not_tuned_on_questions():
    with pytest.raises(UsageError, match="trained on classes or captions"):
        robench.run(suite="demo-vqa", defense="tecoa", train_dataset="demo-vqa")

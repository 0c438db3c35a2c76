"""The named datasets, each from a small copy in its source's layout, served by a stand-in for the hub."""

import hashlib
import io
import json
import re
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlparse

import open_clip
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import constants
from PIL import Image

import robench
from robench import UsageError, demo
from robench.data import imagenet_classes, read_dataset
from robench.files import digest
from robench.plugins import Registry
from robench_plugins.datasets import SOURCES, load

IMAGES = [sample.read() for sample in demo.dataset().take(6, 0)]
DOWNLOADED = [name for name, source in SOURCES.items() if source.repository]


def shard(samples):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for number, (image, kind, label) in enumerate(samples):
            Image.open(io.BytesIO(image)).save(webp := io.BytesIO(), "WEBP", lossless=True)
            for suffix, data in ((kind, label.encode()), ("webp", webp.getvalue())):
                member = tarfile.TarInfo(f"s{number:07}.{suffix}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


def webdataset(classes):
    """As CLIP_benchmark's webdataset_builder writes it."""
    labelled = [
        (image, "cls", str(at % 2)) if classes else (image, "txt", f"a {at}\nthe {at}")
        for at, image in enumerate(IMAGES)
    ]
    files = {"test/nshards.txt": b"2\n", "test/0.tar": shard(labelled[:2]), "test/1.tar": shard(labelled[2:4])}
    files |= {"train/nshards.txt": b"1\n", "train/0.tar": shard(labelled[4:]), "README.md": b""}
    if not classes:
        return files | {"dataset_type.txt": b"retrieval"}
    templates = b"a photo of a {c}.\na blurry {c}.\n"
    return files | {"classnames.txt": "\n".join(classes).encode(), "zeroshot_classification_templates.txt": templates}


def parquet(count, features=None, **columns):
    images = [{"bytes": IMAGES[at % 6], "path": None} for at in range(count)]
    about = {"info": {"features": {"image": {"_type": "Image"}, **(features or {})}}}
    pq.write_table(
        pa.table({"image": images, **columns}, metadata={"huggingface": json.dumps(about)}), file := io.BytesIO()
    )
    return file.getvalue()


def copy_of(name):
    if name == "tiny-imagenet":
        label = {"label": {"names": list(imagenet_classes())[:200], "_type": "ClassLabel"}}
        parts = {"train-00000-of-00001-1359597a978bc4fa": 2, "valid-00000-of-00001-70d52db3c749a935": 4}
        return {f"data/{part}.parquet": parquet(n, label, label=[0, 1] * (n // 2)) for part, n in parts.items()}
    if name == "caltech256":
        names = ["ak47", "laptop-101", *(f"thing-{at}" for at in range(255))]
        parts = {"train-00000-of-00002": (0, 100), "train-00001-of-00002": (100, 200)}
        parts |= {"validation-00000-of-00001": (200, 250), "test-00000-of-00001": (250, 257)}
        return {
            f"data/{part}.parquet": parquet(b - a, label=list(range(a + 1, b + 1)), text=names[a:b])
            for part, (a, b) in parts.items()
        }
    if name == "vqav2":
        answers = [[{"answer": "bag", "answer_confidence": "yes", "answer_id": at} for at in range(10)]] * 2
        return {
            f"data/{split}-0000{part}-of-00002.parquet": parquet(
                2, question=["What?"] * 2, question_id=[2 * part, 2 * part + 1], answers=answers
            )
            for split in ("validation", "test")
            for part in range(2)
        }
    count = SOURCES[name].classes[0] if SOURCES[name].classes else 0
    return webdataset(open_clip.IMAGENET_CLASSNAMES if name == "imagenet" else [f"kind {at}" for at in range(count)])


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        path, files = unquote(urlparse(self.path).path), self.server.files
        if listing := re.fullmatch(r"/api/datasets/(.+)/tree/main", path):
            entries = [
                {"type": "file", "path": name, "size": len(data), "oid": "0"}
                for name, data in files[listing[1]].items()
            ]
            data, name = json.dumps(entries).encode(), None
        else:
            repository, name = re.fullmatch(r"/datasets/(.+)/resolve/\w+/(.+)", path).groups()
            data = files[repository][name]
        start = int(re.findall(r"\d+", self.headers.get("Range", "0"))[0])
        is_cut = self.command == "GET" and name is not None and name == self.server.cut
        self.send_response(403 if is_cut and start else 206 if start else 200)
        for header, value in {
            "Content-Length": len(data) - start,
            "ETag": hashlib.sha1(data).hexdigest(),
            "X-Repo-Commit": "a" * 40,
        }.items():
            self.send_header(header, str(value))
        self.end_headers()
        if self.command == "GET":
            self.server.served.append(name)
            self.wfile.write(data[start : len(data) // 2 if is_cut else None])

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.served, server.cut = {}, [], None
        server.offer = lambda name: server.files.update({SOURCES[name].repository: copy_of(name)})
        monkeypatch.setattr(constants, "ENDPOINT", address := f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr("huggingface_hub.file_download.time.sleep", lambda _: None)
        monkeypatch.setenv("ROBENCH_CACHE", str(tmp_path / "cache"))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def write(root, files):
    for name, data in files.items():
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).write_bytes(data)
    return Path(root)


@pytest.mark.parametrize("name", DOWNLOADED)
def test_each_downloads_its_one_split_once(name, hub):
    hub.offer(name)
    dataset, expected = load(name), SOURCES[name].classes
    assert len(dataset.samples) == (257 if name == "caltech256" else 4) and not any(
        "README" in str(each) for each in hub.served
    )
    assert name == "caltech256" or not any(
        each and "train" in each and not each.endswith(".txt") for each in hub.served
    )
    assert not expected or len(dataset.classes) == expected[0]
    pixels = {Image.open(io.BytesIO(data)).convert("L").tobytes() for data in IMAGES}
    assert {Image.open(io.BytesIO(each.read())).convert("L").tobytes() for each in dataset.samples} <= pixels
    hub.files.clear()
    assert load(name) == dataset


def test_names_prompts_and_labels_are_the_sources(hub):
    for name in ("imagenet", "dtd", "caltech256", "tiny-imagenet", "coco", "vqav2"):
        hub.offer(name)
    imagenet, dtd, caltech = map(load, ("imagenet", "dtd", "caltech256"))
    assert (
        imagenet.classes[0] == "tench"
        and len(imagenet.templates) == 80
        and imagenet.templates[0] == "a bad photo of a {}."
    )
    assert dtd.templates == ["a photo of a {}.", "a blurry {}."] and [each.label for each in dtd.samples] == [
        0,
        1,
        0,
        1,
    ]
    assert [caltech.classes[each.label] for each in caltech.samples if "train-00000" in each.id][:2] == [
        "ak47",
        "laptop",
    ]
    assert list(load("tiny-imagenet").classes[:2]) == ["tench", "goldfish"]
    assert load("coco").samples[3].texts == ("a 3", "the 3") and load("vqav2").samples[3].answers == ("bag",) * 10


@pytest.mark.parametrize(
    ("name", "cut"), [("cifar10", "test/1.tar"), ("vqav2", "data/validation-00001-of-00002.parquet")]
)
def test_an_interrupted_download_gives_no_dataset_and_goes_on(name, cut, hub):
    hub.offer(name)
    hub.cut = cut
    with pytest.raises(UsageError, match="Run again"):
        load(name)
    hub.cut, hub.served[:] = None, []
    assert (
        len(load(name).samples) == 4 and cut in hub.served and not any(each and "0.tar" in each for each in hub.served)
    )


def test_a_named_set_runs_and_trains_on_its_own_training_split(hub):
    hub.offer("pcam")
    (cell,) = robench.run(
        model="demo", dataset="pcam", train_dataset="pcam", defense="tecoa:steps=1,validation=0"
    ).itertuples()
    assert (cell.status, cell.n, cell.training["images"], len(cell.templates)) == ("done", 4, 2, 2)
    assert "trained-on-test" not in cell.flags and "not zero-shot" in robench.report()


def test_a_copy_under_the_root_or_a_folder_of_that_name_is_used_with_no_download(hub, folders):
    folders(["bag", "coat"], root="data/pcam/test")
    assert robench.run(model="demo", dataset="pcam", data_root="data").labels[0]["dataset"] == "pcam"
    assert robench.verify(data_root=Path("data").rename("moved"))[0]["verdict"] == "verified"
    folders(root="cifar10")
    assert robench.run(model="demo", dataset="cifar10", dry_run=True, estimate=False).n[0] == 12 and hub.served == []
    with pytest.raises(UsageError, match="no split 'train'"):
        load("pcam", split="train", root=Path("moved"))


def test_all_that_is_missing_or_miscounted_is_named_at_once(folders, cli):
    folders(root="data/dtd")
    arguments = ["--suite", "medical", "--data-root", "data"]
    status, _, err = cli("run", *arguments, "--dataset", "chexpert,padchest,dtd")
    assert status == 2 and all(
        part in err for part in ("test_labels.csv", "data/padchest", "3 classes, and dtd has 47")
    )
    status, out, _ = cli("data", "check", *arguments)
    assert status == 2 and out.count("is not downloaded") == 4


def test_a_check_shows_counts_prompts_and_duplicate_names(cli):
    write("shards", webdataset(["missile", "bag", "missile"]))
    status, out, _ = cli("data", "check", "shards", "demo-vqa", "--template", "one {}", "--json")
    shards, questions = json.loads(out)
    assert status == 0 and (shards["samples"], shards["classes"], questions["task"]) == (4, 3, "vqa")
    assert shards["preview"] == ["one missile", "one bag", "one missile"] and "named 'missile'" in shards["notes"][0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda files: files.pop("test/1.tar"), "1.tar is missing"),
        (lambda files: files.update({"test/1.tar": files["test/1.tar"][:1500]}), "cut short"),
        (lambda files: files.update({"test/1.tar": files["test/1.tar"][:1024]}), "cut short"),
        (lambda files: files.update({"test/1.tar": shard([(IMAGES[0], "cls", "2")])}), "label 2, of 2 classes"),
    ],
)
def test_shards_that_are_not_whole_are_refused(change, message):
    change(files := webdataset(["bag", "coat"]))
    with pytest.raises(UsageError, match=message):
        read_dataset(write("shards", files))


@pytest.mark.parametrize(
    ("label", "text", "classes"),
    [
        ([1, 2, 1], ["bag", "coat", "bag"], ["bag", "coat"]),
        ([1, 2, 1], ["a bag", "a coat", "my bag"], ["1", "2"]),
        (["bag", "coat", "hat"], ["mine", "yours", "theirs"], ["bag", "coat", "hat"]),
    ],
)
def test_a_column_of_text_names_only_numbered_classes_that_it_agrees_with(label, text, classes):
    Path("one.parquet").write_bytes(parquet(3, label=label, text=text))
    assert list(read_dataset(Path("one.parquet")).classes) == classes


def test_parquet_that_is_not_whole_is_refused_and_a_changed_file_is_read_again():
    files = copy_of("vqav2")
    root = write("parts", files)
    (first := root / "data/validation-00000-of-00002.parquet").write_bytes(first.read_bytes()[:-99])
    with pytest.raises(UsageError, match="cut short"):
        read_dataset(root, "validation")
    first.unlink()
    with pytest.raises(UsageError, match="1 of the 2 files"):
        read_dataset(root, "validation")
    for count in (2, 3):
        Path("one.parquet").write_bytes(parquet(count, label=["bag", "coat", "bag"][:count]))
        assert [each.read() for each in read_dataset(Path("one.parquet")).samples] == IMAGES[:count]


@pytest.mark.parametrize(
    ("suite", "cells"), [("zeroshot15", 45), ("tecoa-native", 15), ("robustvlm", 26), ("retrieval", 4)]
)
def test_a_protocol_plans_its_cells(suite, cells, hub):
    for name in DOWNLOADED:
        hub.offer(name)
    planned = robench.run(suite=suite, dry_run=True, estimate=False)
    assert len(planned) == cells and planned.equals(robench.run(suite=f"{suite}-v1", dry_run=True, estimate=False))
    if suite == "tecoa-native":
        (stl,) = planned[planned.dataset == "stl10"].itertuples()
        assert (stl.labels["dataset"], stl.templates) == ("stl10, at 96 px", ["This is a photo of a {}"])


def test_a_released_protocol_never_changes():
    claims = Registry().claims["suites"]
    files = [Registry().find("suites", name).load()() for name in sorted(claims) if name.endswith("-v1")]
    assert digest([file.read_text() for file in files]) == "d515c77c35457aa0f5c04d0f0daa97d2"

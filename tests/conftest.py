import csv
import json
import os
import sys
import textwrap
import zipfile
from functools import partial
from pathlib import Path

import grids
import open_clip
import pytest
import torch

import robench
from robench import demo
from robench.checkpoints import load_checkpoint
from robench.cli import main
from robench.data.images import ImageLoader
from robench.demo import colour
from robench.grid.store import Store
from robench.models.fast import accelerate
from robench.search import Batch
from robench.tasks.zeroshot import ZeroShot
from robench.training.loop import prepare
from robench.training.recipe import Recipe
from robench.training.resume import RunState
from robench.training.team import Team
from robench_plugins.attacks.autoattack import STAGES


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """One cache for the session, so that each defense is trained once."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROBENCH_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield Path(os.environ["ROBENCH_CACHE"])


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture(scope="session")
def tecoa(cache):
    return robench.train("tecoa")


@pytest.fixture
def short_square(monkeypatch):
    """For tests of `aa` that are not about its strength, where Square's 5,000 queries would take most of the time."""
    monkeypatch.setitem(STAGES, "square", partial(STAGES["square"], queries=200))


@pytest.fixture
def model():
    return demo.model()


@pytest.fixture
def prepared(model):
    """The demo model ready to be tuned under a recipe, and what its defense would be given."""
    return lambda **recipe: prepare(model, Recipe(**recipe), demo.dataset(split="train"), 0, Team(), RunState())


@pytest.fixture(scope="session")
def robust(tecoa):
    """The TeCoA demo model as an objective, and the test images among 100 that it gets right."""
    model, dataset = demo.model(), demo.dataset()
    load_checkpoint(tecoa, model)
    samples = dataset.take(100, seed=0)
    images = ImageLoader(model.resize, torch.device("cpu"), torch.float32)(samples)
    labels = torch.tensor([sample.label for sample in samples])
    objective = ZeroShot(model, dataset.classes, dataset.templates, 256).on(accelerate(model, images[:2]))
    right = objective.exact_logits(images).argmax(1) == labels
    return objective, Batch(images[right], labels[right])


@pytest.fixture
def folders(tmp_path):
    """Write demo test images as class folders. `names` maps demo classes to folder names, or lists them."""

    def write(names=("bag", "coat", "sandal"), per_class=4, root="clothes"):
        archive = zipfile.Path(Path(demo.__file__).with_name("images.zip"), "test/")
        for source, name in (names if isinstance(names, dict) else {name: name for name in names}).items():
            (tmp_path / root / name).mkdir(parents=True)
            for index, file in enumerate(list((archive / source).iterdir())[:per_class]):
                (tmp_path / root / name / f"{index}.png").write_bytes(file.read_bytes())
        return tmp_path / root

    return write


@pytest.fixture
def plugin(tmp_path):
    """Write a plugin file that offers the function `it` under the name "it"."""

    def write(kind, source, name="plugin.py"):
        hook = f"@hookimpl\ndef robench_{kind}():\n    return [Entry('it', it)]\n"
        imports = "import torch\nfrom pathlib import Path\nfrom robench import Entry, hookimpl\n"
        (tmp_path / name).write_text(imports + textwrap.dedent(source) + "\n" + hook)
        return tmp_path / name

    return write


@pytest.fixture
def cli(capsys, monkeypatch):
    """Run the command line in this process. Returns its exit status, standard output and standard error."""

    def call(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["robench", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return call


@pytest.fixture
def records():
    """The per-sample records of the latest cell in a folder, by sample id."""

    def read(out="runs"):
        latest = max(Store(Path(out)).summaries(), key=lambda summary: summary["written"])
        shards = [json.loads(Path(out, name).read_text()) for name in latest["shards"]]
        return {record["id"]: record for shard in shards for record in shard["records"]}

    return read


@pytest.fixture
def captions(tmp_path):
    """Write a CSV that gives each of `texts` to one of the demo's coloured images."""

    def write(texts):
        with (tmp_path / "pairs.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("path", "caption"), *((f"{row}.ppm", text) for row, text in enumerate(texts))])
        for row, sample in enumerate(colour.captions().take(len(texts), 0)):
            (tmp_path / f"{row}.ppm").write_bytes(sample.read())
        return tmp_path / "pairs.csv"

    return write


@pytest.fixture(scope="module")
def plain():
    """OpenAI's ViT-B/32 as open_clip's users load it."""
    clip, _, preprocess = open_clip.create_model_and_transforms("ViT-B-32-quickgelu", pretrained="openai")
    return clip.eval().requires_grad_(False), preprocess


@pytest.fixture
def data():
    """The folder that CONTRIBUTING.md describes."""
    if not os.environ.get("ROBENCH_TEST_DATA"):
        pytest.skip("ROBENCH_TEST_DATA is not set")
    return Path(os.environ["ROBENCH_TEST_DATA"])


@pytest.fixture
def grid(plugin, monkeypatch):
    """The settings of the grid in grids.py, with one thread in this process and in any other."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield grids.GRID | {"plugin": plugin("attacks", grids.ATTACK)}
    torch.set_num_threads(threads)

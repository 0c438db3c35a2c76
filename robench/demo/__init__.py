"""The embedded demo: small trained CLIPs, part of Fashion-MNIST, and suites for them. It needs no network."""

import io
import zipfile
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from robench.plugins import Entry, hookimpl

if TYPE_CHECKING:
    from robench.data import Dataset
    from robench.models import Embedder

_HERE = Path(__file__).parent


def model(folder: str = "model") -> "Embedder":
    from robench.models import load_open_clip

    return load_open_clip(f"local-dir:{_HERE / folder}")


def dataset(*, split: Literal["test", "train"] = "test") -> "Dataset":
    listed = _listed(split)
    return replace(listed, classes=list(listed.classes), samples=list(listed.samples))


@cache
def _listed(split: str) -> "Dataset":
    from robench.data import read_class_folders

    # In memory, since forked processes would share an open file's position.
    archive = zipfile.ZipFile(io.BytesIO((_HERE / "images.zip").read_bytes()))
    archive.filename = "images.zip"
    return read_class_folders(zipfile.Path(archive, f"{split}/"))


@hookimpl
def robench_models() -> list[Entry]:
    note = (
        "This is the demo: a tiny CLIP trained on Fashion-MNIST. It is not zero-shot, and is too small to "
        "rank defenses."
    )
    return [
        Entry("demo", model, "A two-layer CLIP at 28 px, trained on Fashion-MNIST", note),
        Entry("demo-colour", partial(model, "colour-model"), "The same, trained on coloured images and captions", note),
    ]


@hookimpl
def robench_datasets() -> list[Entry]:
    note = "The demo images are from Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017; MIT licence)."
    made = f"{note} They were coloured, and their texts filled in from templates."
    return [
        Entry("demo", dataset, "1,000 test and 3,000 training images from Fashion-MNIST", note),
        Entry("demo-colour", f"{__name__}.colour:classes", "The same in colour, as 240 classes", made),
        Entry("demo-retrieval", f"{__name__}.colour:captions", "240 coloured images with 5 captions each", made),
        Entry("demo-vqa", f"{__name__}.colour:questions", "A question about each coloured image", made),
    ]


@hookimpl
def robench_suites() -> list[Entry]:
    summaries = {
        "demo": "The demo model on 100 demo images at 8/255",
        "demo-colour": "The same in colour",
        "demo-retrieval": "The colour model on 50 images and their captions",
        "demo-vqa": "The colour model on 100 questions",
    }
    return [Entry(name, partial(_HERE.joinpath, "suites", f"{name}.yaml"), text) for name, text in summaries.items()]

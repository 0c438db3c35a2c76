"""The embedded demo: a small trained CLIP, part of Fashion-MNIST, and a suite for them. It needs no network."""

import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from robench.plugins import Entry, hookimpl

if TYPE_CHECKING:
    from robench.data import Dataset
    from robench.models import Embedder

_HERE = Path(__file__).parent


def model() -> "Embedder":
    from robench.models import load_open_clip

    return load_open_clip(f"local-dir:{_HERE / 'model'}")


def dataset(*, split: Literal["test", "train"] = "test") -> "Dataset":
    from robench.data import read_class_folders

    return read_class_folders(zipfile.Path(_HERE / "images.zip", f"{split}/"))


@hookimpl
def robench_models() -> list[Entry]:
    note = (
        "This is the demo: a tiny CLIP trained on Fashion-MNIST. It is not zero-shot, and is too small to "
        "rank defenses."
    )
    return [Entry("demo", model, "A two-layer CLIP at 28 px, trained on Fashion-MNIST", note)]


@hookimpl
def robench_datasets() -> list[Entry]:
    note = "The demo images are from Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017; MIT licence)."
    return [Entry("demo", dataset, "1,000 test and 3,000 training images from Fashion-MNIST", note)]


@hookimpl
def robench_suites() -> list[Entry]:
    return [Entry("demo", lambda: _HERE / "suite.yaml", "The demo model on 100 demo images at 8/255")]

"""Cells with chosen per-sample scores, as a report reads them."""

import copy
import random
from functools import cache
from pathlib import Path
from statistics import fmean

from robench.tables.sources import read_cells

STORED = Path(__file__).with_name("stored")
NAMES = [
    r"a_b % & # $x$ {c} \d ^ ~ | <script>",
    "[1] *bold* _it_ `x` &amp; --y",
    "1. ε café 猫",
    "# two\nlines",
    "=1+1",
]
DATASETS = [
    "imagenet",
    "cifar10",
    "cifar100",
    "stl10",
    "sun397",
    "food101",
    "oxford-pets",
    "flowers102",
    "dtd",
    "eurosat",
    "fgvc-aircraft",
    "stanford-cars",
    "caltech101",
    "caltech256",
    "pcam",
]
FAILED, SKIPPED = ({"status": status, "reason": "Why.", "clean": None, "robust": None} for status in ("failed", "n/a"))


@cache
def _stored():
    return read_cells([STORED / "format-1"])[0]


def cell(defense="d", dataset="x", attack="pgd20", robust=(1, 0, 0, 0), clean=None, model="demo", **changes):
    """`robust` and `clean` are the samples' scores."""
    made, labels = copy.deepcopy(_stored()), {"model": model, "defense": defense, "attack": attack, "dataset": dataset}
    clean = clean or [1] * len(robust)
    made |= {kind: label.partition(":")[0] for kind, label in labels.items()}
    made |= {"labels": labels, "fingerprints": dict(labels), "training": {}, "notes": [], "n": len(robust)}
    made |= {"shares": list(robust), "clean_shares": list(clean), "robust": fmean(robust), "clean": fmean(clean)}
    return made | changes


def ones(count, of):
    return [1] * count + [0] * (of - count)


def failed(*names, status=FAILED, **changes):
    return cell(*names, **changes) | status


def paper(defenses=("none", "tecoa", "pmg", "fare", "maxexp"), datasets=DATASETS, n=1000, **changes):
    """A grid of the papers' size, in which each defense is a little better than the one before."""
    cells = []
    for dataset in datasets:
        draw = random.Random(f"{dataset} {changes.get('seed')}")
        ease, hardness = random.Random(dataset).uniform(0.3, 0.95), [draw.random() for _ in range(n)]
        for rank, defense in enumerate(defenses):
            own = [each + draw.gauss(0, 0.05) for each in hardness]
            clean = [int(each < ease - 0.05 * bool(rank)) for each in own]
            for attack, share in (("pgd20", 0.56), ("cw", 0.55), ("aa", 0.52)):
                limit = (ease - 0.05) * (share + 0.02 * rank if rank else 0.03) - 4 * changes.get("eps", 0)
                cells.append(cell(defense, dataset, attack, [int(each < limit) for each in own], clean, **changes))
    return cells

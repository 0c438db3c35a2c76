"""Arrange cells as tables of plain text: defenses as rows, datasets as columns, and their mean."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from robench.tables.flags import explain
from robench.units import show_budget, show_number

Cell = dict[str, Any]
Key = tuple[str, str | None]
"""A row's or column's label, and the fingerprint of what stands behind it."""

MISSING = "-"
_UNAWARE = (
    "Unaware is the robust figure when the attack is made on the model without the defense, as some papers report. "
    "It is no worst case."
)
_WRITTEN = {
    "captioning": "CIDEr-D times 100, of greedy captions, with word frequencies from the whole dataset.",
    "generative-vqa": "the model's own greedy answers.",
}
_TRAINED_ON = "(t) The defense was trained on this dataset, so these figures are not zero-shot."


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str]
    names: int = 1
    """How many columns, from the left, hold text and not figures."""


def lay_out(cells: Iterable[Cell]) -> list[Table]:
    """One table for each model, task, attack, budget and seed. Of two cells for one place, the later one stands."""
    groups = defaultdict(list)
    for cell in cells:
        groups[key_of(cell, "model"), key_of(cell, "attack"), conditions(cell)].append(cell)
    models, attacks = distinct_names(key[0] for key in groups), distinct_names(key[1] for key in groups)
    tables = []
    for (model, attack, _), group in groups.items():
        first = group[0]
        title = (
            f"Clean / robust {first['metric']} (%) of {models[model]} under {attacks[attack]}, {show_budget(first)}, "
            f"seed {first['seed']}"
        )
        tables.append(tabulate(group, title, has_code=(models[model], attacks[attack]) != (model[0], attack[0])))
    return tables


def with_known_fingerprints(cells: list[Cell]) -> list[Cell]:
    """A cell that failed before its weights were loaded belongs in the table and the row of others of its name."""

    def name(cell: Cell, kind: str) -> tuple[object, ...]:
        return cell["labels"]["model"], *([cell["labels"]["defense"], cell["seed"]] if kind == "defense" else [])

    kinds = ("model", "defense")
    known = {name(cell, kind): code for cell in cells for kind in kinds if (code := cell["fingerprints"][kind])}
    return [
        cell
        | {
            "fingerprints": cell["fingerprints"]
            | {k: cell["fingerprints"][k] or known.get(name(cell, k)) for k in kinds}
        }
        for cell in cells
    ]


def conditions(cell: Cell) -> tuple[object, ...]:
    """What must be equal, besides the model and the attack, for two cells to be compared."""
    return cell["metric"], show_budget(cell), cell["threat"], cell["seed"]


def tabulate(cells: list[Cell], title: str, *, has_code: bool = False) -> Table:
    """`has_code` says that a name in the title has a code in brackets."""
    places = {(row_key(cell), column_key(cell)): cell for cell in cells}
    rows, columns = distinct_names(row for row, _ in places), distinct_names(column for _, column in places)
    has_unaware = any("unaware" in cell["metrics"] for cell in places.values())
    body, notes = [], [_UNAWARE] * has_unaware
    for row, name in rows.items():
        line = [places.get((row, column)) for column in columns]
        figures = [(entry(cell), _unaware([cell])) for cell in line] + [(_mean(line), _unaware(line))]
        body.append([name, *(text for pair in figures for text in pair[: 1 + has_unaware])])
        for cell, column in zip(line, columns.values(), strict=True):
            notes += _cell_notes(cell, name, column) if cell else []

    protocols = {columns[key]: _protocol(cell) for (_, key), cell in places.items()}
    if len(set(protocols.values())) == 1:
        notes += [f"{topic}: {text}" for topic, text in set(protocols.values())]
    else:
        notes += [f"{topic} for {name}: {text}" for name, (topic, text) in protocols.items()]
    notes += [note for cell in places.values() for note in _attack_notes(cell)]
    if has_code or any(label != name for (label, _), name in (*rows.items(), *columns.items())):
        notes.append(
            "A code in brackets tells apart entries of one name whose weights, code, images or prompts differ."
        )
    notes += [note for cell in places.values() for note in cell["notes"]]

    header = [text for name in (*columns.values(), "Mean") for text in (name, "unaware")[: 1 + has_unaware]]
    return Table(title, ["Defense", *header], body, list(dict.fromkeys(notes)))


def key_of(cell: Cell, kind: str) -> Key:
    return cell["labels"][kind], cell["fingerprints"][kind]


def row_key(cell: Cell) -> Key:
    return key_of(cell, "defense")


def column_key(cell: Cell) -> Key:
    return f"{cell['labels']['dataset']} (n={cell['n']})", cell["fingerprints"]["dataset"]


def distinct_names(keys: Iterable[Key]) -> dict[Key, str]:
    distinct = list(dict.fromkeys(keys))
    times = Counter(label for label, _ in distinct)
    return {(label, code): f"{label} [{code[:4]}]" if code and times[label] > 1 else label for label, code in distinct}


def entry(cell: Cell | None) -> str:
    if cell is None:
        return MISSING
    if cell["status"] != "done":
        return cell["status"]
    return _pair(cell["clean"], cell["robust"], bool(cell["flags"])) + " (t)" * _was_trained_on(cell)


def _was_trained_on(cell: Cell) -> bool:
    """By name: cifar10/train and cifar10 are one dataset. VQA's heads are always trained on it."""
    if not cell["training"] or cell["task"] == "vqa":
        return False
    ours, theirs = (re.split("[/:]", name)[0] for name in (cell["dataset"], cell["training"]["dataset"]))
    return ours == theirs


def _mean(line: list[Cell | None]) -> str:
    """A mean over only some of the datasets could not be compared with the other rows'."""
    done = [cell for cell in line if cell and cell["status"] == "done"]
    if len(done) < len(line):
        return MISSING
    clean, robust = (fmean(cell[name] for cell in done) for name in ("clean", "robust"))
    return _pair(clean, robust, any(cell["flags"] for cell in done))


def _unaware(line: list[Cell | None]) -> str:
    scores = [cell["metrics"]["unaware"] for cell in line if cell and "unaware" in cell["metrics"]]
    return f"{100 * fmean(scores):.1f}" if len(scores) == len(line) else MISSING


def _pair(clean: float, robust: float, flagged: bool) -> str:
    return f"{100 * clean:.1f} / {100 * robust:.1f}" + (" (!)" if flagged else "")


def _cell_notes(cell: Cell, row: str, column: str) -> list[str]:
    if cell["status"] != "done":
        return [f"{row} on {column}: {cell['status']}. {cell['reason']}"]
    notes = explain(cell["flags"], f"{row} on {column}")
    notes += [_TRAINED_ON] * _was_trained_on(cell)
    if training := cell["training"]:
        notes.append(f"{row} {_training_note(training)}")
    if (slowdown := cell["metrics"].get("slowdown")) not in (None, 1):
        notes.append(f"{row} on {column} takes {slowdown:.1f}x the undefended model's time at inference.")
    return notes


def _training_note(training: dict[str, Any]) -> str:
    how = "prompt-tuned" if training["options"].get("tune") == "vpt" else "fine-tuned"
    note = f"on {training['dataset']} ({training['images']:,} images) for {training['steps']:,} steps"
    note = f"had its own layers trained {note}" if training.get("attached") else f"was {how} {note}"
    if training.get("attached") and not training["attacked"]:
        note += " with no attack"
    else:
        note += f" at L-infinity epsilon {show_number(training['options']['eps'])}"
    if seconds := training.get("seconds_per_epoch"):
        time = f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:,.1f} min"
        note += f", at {time} an epoch on {training['processes']} x {training['device']}"
    if training.get("selected_step", training["steps"]) != training["steps"]:
        note += f"; step {training['selected_step']:,} did best on held-out images and was kept"
    return f"{note}."


def _protocol(cell: Cell) -> tuple[str, str]:
    if gallery := cell["gallery"]:
        others = "the other samples clean" if gallery["state"] == "clean" else "all evaluated samples attacked at once"
        return "Gallery", f"{gallery['images']:,} images and {gallery['captions']:,} captions, with {others}."
    if cell["task"] in _WRITTEN:
        return "Scoring", _WRITTEN[cell["task"]]
    if cell["task"] == "multi-label":
        return "Prompts", " against ".join(cell["templates"])
    if not cell["templates"]:
        return "Answers", "from each defended model's own head, trained on the training questions."
    first, *more = cell["templates"]
    return "Prompt", f"{first} (and {len(more)} more, averaged)" if more else first


def _attack_notes(cell: Cell) -> list[str]:
    notes = [f"The attack may change {cell['threat']}."] if cell["words"] else []
    if models := cell["language_models"]:
        notes.append(f"Language models: {', '.join(dict.fromkeys(models.values()))}.")
    if cell["surrogate"]:
        notes.append(f"The attack saw only {cell['surrogate']}, undefended, so these figures are no worst case.")
    return notes

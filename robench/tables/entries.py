"""A leaderboard's entries: for each model and defense, one JSON file of its cells, small enough to review."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from robench.errors import UsageError
from robench.files import digest
from robench.tables.cells import Cell, external_layer

FORMAT = 1
_SCORES = ("shares", "clean_shares")
_LEFT_OUT = {"exhibits", "at", "code"}


def entry_name(cell: Cell) -> str:
    """It is safe as a file's name on any system, and no two entries share it."""
    labels = [cell["labels"][kind] for kind in ("model", "defense")]
    name = "--".join(re.sub(r"[^a-z0-9]+", "-", label.lower()).strip("-")[:60] for label in labels)
    is_lossless = all(re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", label) and len(label) <= 60 for label in labels)
    return f"{name}{'' if is_lossless else '-' + digest(labels)[:6]}.json"


def entry_text(cells: Sequence[Cell]) -> str:
    """What all its cells share stands once, and each field is on a line of its own, so that a diff reads well."""
    stored = [
        {name: _packed(value) if name in _SCORES else value for name, value in cell.items() if name not in _LEFT_OUT}
        for cell in cells
    ]
    shared = {name: value for name, value in stored[0].items() if all(each.get(name, ...) == value for each in stored)}
    blocks = [_block({name: value for name, value in each.items() if name not in shared}, "  ") for each in stored]
    head = f' "format": {FORMAT},\n "digest": "{digest(stored)}",\n "shared": {_block(shared, " ")},'
    return f'{{\n{head}\n "cells": [{", ".join(blocks)}]\n}}\n'


def read_entry(file: Path) -> list[Cell]:
    try:
        entry = json.loads(file.read_bytes())
        if entry["format"] > FORMAT:
            raise UsageError(f"{file} was written by a newer robench. Upgrade to read it.")
        cells = [entry["shared"] | cell for cell in entry["cells"]]
        if entry["digest"] != digest(cells):
            raise UsageError(f"{file} was edited. Restore it, or delete it and add its results again.")
    except (ValueError, KeyError, TypeError):
        raise UsageError(f"{file} is not a leaderboard's entry, as `robench board add` writes them.") from None
    return [cell | {name: _unpacked(cell[name]) for name in _SCORES} for cell in cells]


def across_releases(cell: Cell) -> Cell:
    """Entries come from many releases, so the same weights are one model, and the same options one attack."""
    prints = cell["fingerprints"]
    same = {"model": cell["model_weights"] or prints["model"], "attack": digest(cell["attack_options"])}
    code = {kind: prints[kind] for kind in same}
    # A defense's hash covers its model's code. With no weights of its own, its code and options say as much.
    if prints["defense"] and cell["defense_code"] and not (cell["training"] or external_layer(cell)):
        same["defense"] = digest([cell["defense_code"], cell["defense_options"]])
    return cell | {"fingerprints": prints | same, "code": code}


def _block(fields: dict[str, Any], indent: str) -> str:
    lines = [f"{indent} {json.dumps(name)}: {json.dumps(value, allow_nan=False)}" for name, value in fields.items()]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def _packed(scores: list[float] | None) -> list[float] | str | None:
    return "".join(str(int(each)) for each in scores) if scores and set(scores) <= {0, 1} else scores


def _unpacked(scores: list[float] | str | None) -> list[float] | None:
    return list(map(float, scores)) if isinstance(scores, str) else scores


def without_paths(value: Any) -> Any:
    """An entry is published, and where its files lay is nobody's business."""
    if isinstance(value, dict):
        return {name: without_paths(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(without_paths, value))
    if not isinstance(value, str):
        return value
    return re.sub(r"(?<![\w/.%)\]-])(?<!\w\w/)(?:~?/|[A-Z]:\\)(?:[^/\\,=\n]+[/\\])+", "", value)

"""Each cell's place along the dimensions that a table can have as rows or columns, as `cell["at"]`."""

import json
from collections.abc import Callable, Hashable, Iterable, Sequence
from operator import itemgetter

from robench.errors import UsageError, suggest
from robench.tables.cells import CLEAN, WORST, Cell, as_clean, grouped, worst_case
from robench.tables.table import MISSING, Styled
from robench.units import show_number, show_words

KINDS = ("model", "defense", "attack", "dataset")
DIMENSIONS = (*KINDS, "budget", "seed")


def located(cells: Iterable[Cell]) -> list[Cell]:
    """Of two cells for one place, the later one stands."""
    return list({place(cell, (*DIMENSIONS, "metric")): cell for cell in with_places(cells)}.values())


def with_places(cells: Iterable[Cell]) -> list[Cell]:
    """Things of one name that are not the same get a code."""
    cells = [cell | {"at": {"metric": cell["metric"]}} for cell in _with_known_fingerprints(list(cells))]
    # Weights are trained, and samples drawn, for each seed. Across seeds, it is the settings that must agree.
    _name(cells, "model")
    _name(cells, "attack")
    _name(cells, "defense", ("model", "metric"), _defense_settings)
    _name(
        cells, "dataset", ("metric",), lambda cell: [cell[key] for key in ("templates", "gallery", "dataset_options")]
    )
    for group in grouped(cells, lambda cell: (cell["metric"], _budget(cell))).values():
        has_one_threat = len({cell["threat"] for cell in group}) == 1
        for cell in group:
            cell["at"]["budget"] = _budget(cell) if has_one_threat else f"{_budget(cell)}, on {cell['threat']}"
            cell["at"]["seed"] = str(cell["seed"])
    return cells


def place(cell: Cell, dimensions: Iterable[str]) -> tuple[str, ...]:
    return tuple([cell["at"][name] for name in dimensions])


def by(cells: Iterable[Cell], *dimensions: str) -> dict[tuple[str, ...], list[Cell]]:
    return grouped(cells, lambda cell: place(cell, dimensions))


def values(cells: Iterable[Cell], dimension: str) -> list[str]:
    return list(dict.fromkeys(cell["at"][dimension] for cell in cells))


def code_of(cell: Cell, kind: str) -> str:
    """What follows its name to tell it from a namesake, if anything."""
    return cell["at"].get(f"{kind} code", "")


def varying_options(cells: Sequence[Cell], kind: str) -> list[str]:
    options = [cell[f"{kind}_options"] for cell in cells]
    names = dict.fromkeys(name for own in options for name in own)
    return [name for name in names if any(own.get(name, ...) != options[0].get(name, ...) for own in options)]


def with_options(cells: list[Cell], dimensions: Sequence[str]) -> list[Cell]:
    """For dimensions such as `defense.beta`. The defense's own name then leaves that option out."""
    known = {f"{kind}.{name}" for cell in cells for kind in ("defense", "attack") for name in cell[f"{kind}_options"]}
    for name in dimensions:
        if name not in (*DIMENSIONS, *known):
            raise UsageError(f"A table cannot go by '{name}'. {suggest(name, [*DIMENSIONS, *known])}")
    for kind in ("defense", "attack"):
        if not (taken := [name.partition(".")[2] for name in dimensions if name.startswith(f"{kind}.")]):
            continue
        namesakes = grouped(cells, itemgetter(kind))
        others = {name: varying_options(group, kind) for name, group in namesakes.items()}
        cells = [cell | {"at": cell["at"] | _by_options(cell, kind, taken, others[cell[kind]])} for cell in cells]
    return cells


def clean_cells(cells: Sequence[Cell]) -> list[Cell]:
    """One for each defense, dataset and seed."""
    runs = grouped(cells, lambda cell: (_subject(cell), place(cell, ("dataset", "seed")))).values()
    best = (min(own, key=lambda cell: (cell["status"] != "done", not cell.get("clean_shares"))) for own in runs)
    return [_as_attack(as_clean(cell), CLEAN, "") for cell in best]


def worst_cells(cells: Sequence[Cell]) -> list[Cell]:
    """One for each defense, dataset and threat model. It is incomplete if an attack did not meet those samples."""
    found = []
    for run in by(cells, "model", "metric", "budget", "seed").values():
        attacks = {_attack(cell): cell["at"]["attack"] for cell in run if cell["status"] != "n/a"}
        for draw in by(run, "dataset").values():
            tried = [cell for cell in draw if cell["status"] != "n/a"]
            inapplicable = set(map(_attack, draw)) - set(map(_attack, tried))
            for own in grouped(tried, _subject).values():
                worst, met = worst_case(own), {*map(_attack, own), *inapplicable}
                missed = dict.fromkeys(name for attack, name in attacks.items() if attack not in met)
                if missed and worst["status"] == "done":
                    reason = f"Not run under {', '.join(missed)} on the same samples."
                    worst = worst | {"status": "incomplete", "reason": reason}
                found.append(_as_attack(worst, WORST, worst["at"]["budget"]))
    return found


def main_draws(cells: Sequence[Cell]) -> dict[str, str]:
    """A dataset that was run at several -n counts once: at that which most defenses have, or else the larger."""

    def worth(draw: list[Cell]) -> tuple[int, int]:
        return len({_subject(cell) for cell in draw if cell["status"] in ("done", "failed")}), draw[0]["n"]

    datasets = grouped(cells, lambda cell: cell["labels"]["dataset"])
    return {label: max(by(own, "dataset").values(), key=worth)[0]["at"]["dataset"] for label, own in datasets.items()}


def _as_attack(cell: Cell, name: str, budget: str) -> Cell:
    """Any dimension of an attack's options would hold this name too."""
    options = {dimension: name for dimension in cell["at"] if dimension.startswith("attack.")}
    return cell | {"at": cell["at"] | options | {"attack": name, "attack code": "", "budget": budget}}


def is_derived(cell: Cell) -> bool:
    return cell["at"]["attack"] in (CLEAN, WORST)


def _subject(cell: Cell) -> Hashable:
    return tuple(value for name, value in cell["at"].items() if name.startswith(("model", "defense")))


def _attack(cell: Cell) -> Hashable:
    return tuple(value for name, value in cell["at"].items() if name.startswith("attack"))


def _name(
    cells: list[Cell], kind: str, within: Sequence[str] = (), settings: Callable[[Cell], object] | None = None
) -> None:
    def label(cell: Cell) -> tuple[str, int | None]:
        return cell["labels"][kind], cell["n"] if kind == "dataset" else None

    for group in grouped(cells, lambda cell: (label(cell), place(cell, within))).values():
        known = [cell for cell in group if cell["fingerprints"][kind]]
        runs = grouped(known, lambda cell: cell["seed"] if settings else None).values()
        differ = any(len({cell["fingerprints"][kind] for cell in run}) > 1 for run in runs)
        if settings and not differ:
            differ = len({json.dumps(settings(run[0]), sort_keys=True) for run in runs}) > 1
        names: dict[str, str] = {}
        for cell in group:
            code = f" [{cell['fingerprints'][kind][:4]}]" if differ and cell["fingerprints"][kind] else ""
            if code not in names:
                name, n = label(cell)
                names[code] = Styled(name, ("size", f" (n={n})"), code) if n else name + code
            cell["at"] |= {kind: names[code], f"{kind} code": code}


def _defense_settings(cell: Cell) -> object:
    """Weights that were made for a seed go by their code and their data, and any others by their hash."""
    options, training = cell["defense_options"], cell["training"]
    is_loaded = options.get("checkpoint") or "checkpoint=" in str(options.get("base"))
    if is_loaded or not (training or cell["defense_code"]):
        return cell["fingerprints"]["defense"]
    return options, cell["defense_code"], training.get("dataset"), training.get("images")


def _budget(cell: Cell) -> str:
    size = f"{'L2 ' * (cell['norm'] == 'l2')}ε={show_number(cell['eps'])}"
    return ", ".join([size] * ("image" in cell["edits"]) + ([show_words(cell["words"])] if cell["words"] else []))


def _by_options(cell: Cell, kind: str, taken: Sequence[str], varying: Sequence[str]) -> dict[str, str]:
    options = cell[f"{kind}_options"]
    shown = {name: _show(options.get(name)) for name in (*taken, *varying)}
    rest = ",".join(f"{name}={shown[name]}" for name in varying if name not in taken)
    name = f"{cell[kind]}{':' * bool(rest)}{rest}{code_of(cell, kind)}"
    return {kind: name} | {f"{kind}.{name}": shown[name] for name in taken}


def _show(value: object) -> str:
    return MISSING if value is None else show_number(value) if isinstance(value, float) else str(value)


def _with_known_fingerprints(cells: list[Cell]) -> list[Cell]:
    """A cell that failed before its weights were loaded belongs in the table and the row of others of its name."""

    def name(cell: Cell, kind: str) -> Hashable:
        return cell["labels"]["model"], *([cell["labels"]["defense"], cell["seed"]] if kind == "defense" else [])

    kinds = ("model", "defense")
    known = {name(cell, kind): code for cell in cells for kind in kinds if (code := cell["fingerprints"][kind])}
    filled = [{kind: cell["fingerprints"][kind] or known.get(name(cell, kind)) for kind in kinds} for cell in cells]
    return [cell | {"fingerprints": cell["fingerprints"] | own} for cell, own in zip(cells, filled, strict=True)]

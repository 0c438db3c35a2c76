"""The tables beside the leaderboards: all metrics, diagnostics, transfer between models, and the edited texts."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from robench.tables import notes
from robench.tables.cells import Cell, grouped
from robench.tables.dimensions import by, code_of
from robench.tables.table import MISSING, Styled, Table, percent
from robench.units import show_budget

_LEGEND = (
    "Robust counts what is right both clean and attacked. Drop is clean minus robust. Success is the share of the "
    "right queries that lost credit."
)
_DIAGNOSTICS_LEGEND = (
    "Means over the attacked samples. Ratio is attacked over clean. AUROC is the chance that an attacked input gets "
    "the higher value, so 0.5 detects nothing. The unaware attack was made on the model without the defense."
)


def metrics(cells: Iterable[Cell]) -> Iterator[Table]:
    """For each model and dataset with more to say than one accuracy under attacks on images."""
    chosen = (
        cell for cell in cells if cell["status"] == "done" and (cell["task"] != "classification" or cell["words"])
    )
    header = ["Metric", "Clean", "Robust", "Drop", "Success"]
    return _by_attack(chosen, "All metrics (%)", header, _metric_lines, _LEGEND)


def diagnostics(cells: Iterable[Cell]) -> Iterator[Table]:
    chosen = (cell for cell in cells if "diagnostics" in cell["metrics"])
    header = ["Diagnostic", "Clean", "Attacked", "Ratio", "AUROC", "Unaware", "Ratio", "AUROC"]
    return _by_attack(chosen, "The defenses' diagnostics", header, _diagnostic_lines, _DIAGNOSTICS_LEGEND)


def _by_attack(
    cells: Iterable[Cell], what: str, header: list[str], lines: Callable[[Cell], Iterator[list[str]]], legend: str
) -> Iterator[Table]:
    """A table for each model, dataset and seed, with some lines for each defense, attack and budget."""
    for (model, dataset, seed, _), group in by(cells, "model", "dataset", "seed", "metric").items():
        rows = [
            [_marked(cell["at"]["defense"], cell), cell["at"]["attack"], show_budget(cell), *line]
            for cell in group
            for line in lines(cell)
        ]
        title, own = f"{what} of {model} on {dataset}, seed {seed}", [legend, *_shared_notes(group)]
        yield Table(title, ["Defense", "Attack", "Budget", *header], rows, own, names=4)


def transfers(cells: Iterable[Cell]) -> Iterator[Table]:
    """For each attack that ran on a surrogate: the attacked model as rows, and the judged one as columns."""
    for alike in by(cells, "dataset", "metric", "budget", "seed").values():
        for group in grouped(alike, lambda cell: (cell["attack"], cell["fingerprints"]["attack"])).values():
            if any(cell["surrogate"] for cell in group):
                yield _transfer(group)


def _transfer(cells: Sequence[Cell]) -> Table:
    places = {(cell["surrogate"] or "the target itself", _target(cell)): cell for cell in cells}
    sources, targets = (dict.fromkeys(side) for side in zip(*places, strict=True))
    rows = [[source, *(_entry(places.get((source, target))) for target in targets)] for source in sources]
    first = cells[0]
    options = [part for part in first["labels"]["attack"].partition(":")[2].split(",") if part]
    kept = ",".join(part for part in options if not part.startswith("surrogate="))
    title = (
        f"Transfer of {first['attack']}{':' * bool(kept)}{kept}{code_of(first, 'attack')} on {first['at']['dataset']}: "
        f"clean / robust {first['metric']} (%), {show_budget(first)}, seed {first['seed']}"
    )
    return Table(title, ["Attack made on", *targets], rows, _shared_notes(cells))


def edits(cell: Cell) -> Table:
    labels = cell["labels"]
    title = f"Texts of {labels['dataset']} edited by {labels['attack']} on {_target(cell)}, {show_budget(cell)}"
    rows = [
        [
            text["id"],
            text["clean"],
            text["attacked"],
            f"{100 * text['clean_score']:.0f} / {100 * text['robust_score']:.0f}",
        ]
        for text in cell["texts"]
    ]
    note = f"The score is the whole sample's clean / robust {cell['metric']} (%)."
    return Table(
        _marked(title, cell), ["Sample", "Clean", "Attacked", "Score"], rows, [note, *_shared_notes([cell])], names=3
    )


def _metric_lines(cell: Cell) -> Iterator[list[str]]:
    named: dict[str, dict[str, Any]] = {cell["metric"]: cell | cell["metrics"]}
    named |= cell["metrics"].get("recall", {}) | cell["metrics"].get("findings", {})
    if "unaware" in cell["metrics"]:
        named["the same under the unaware attack"] = {"robust": cell["metrics"]["unaware"]}
    if "question_only" in cell["metrics"]:
        named["the same from the question only"] = {"clean": cell["metrics"]["question_only"]}
    for name, figures in named.items():
        values = (figures.get(kind) for kind in ("clean", "robust", "drop", "success_rate"))
        yield [name, *(MISSING if value is None else percent(value) for value in values)]


def _diagnostic_lines(cell: Cell) -> Iterator[list[str]]:
    for name, figures in cell["metrics"]["diagnostics"].items():
        kinds = (figures.get(kind, {}) for kind in ("attacked", "unaware"))
        values = [figures["clean"], *(kind.get(figure) for kind in kinds for figure in ("mean", "ratio", "auroc"))]
        yield [name, *(MISSING if value is None else f"{value:.3g}" for value in values)]


def _shared_notes(cells: Sequence[Cell]) -> list[str]:
    return [*notes.flags(cells), *notes.caveats(cells)]


def _target(cell: Cell) -> str:
    return f"{cell['at']['model']}, {cell['at']['defense']}"


def _entry(cell: Cell | None) -> str:
    if cell is None or cell["status"] != "done":
        return cell["status"] if cell else MISSING
    pair = _marked(f"{percent(cell['clean'])} / {percent(cell['robust'])}", cell)
    return Styled(pair, *[notes.TRAINED_ON] * notes.was_trained_on(cell), value=cell["robust"])


def _marked(text: str, cell: Cell) -> str:
    return Styled(text, *[notes.FLAGGED] * bool(cell["flags"]))

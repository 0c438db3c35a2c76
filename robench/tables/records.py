"""Results as flat records, and those as CSV."""

import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from robench.tables.cells import PRIVATE, Cell, as_clean, interval_of, origin
from robench.tables.dimensions import DIMENSIONS, KINDS, place, values, with_places, worst_cells
from robench.tables.layout import Layout, title
from robench.tables.scores import Score

Record = dict[str, Any]
_FORMULA_STARTS = ("=", "+", "-", "@")
_THREAT_MODEL = ("model", "defense", "dataset", "metric", "budget", "seed")
_OF_A_CELL = ("eps", "norm", "words", "n", "seed", "task", "metric", "status", "clean", "robust", "worst_case")


def public(cells: Sequence[Cell]) -> list[Cell]:
    """The documented fields, with those that are worked out from the per-sample scores."""
    placed = with_places(cells)
    worst = {place(cell, _THREAT_MODEL): cell["robust"] for cell in worst_cells(placed) if cell["status"] == "done"}
    return [
        {name: value for name, value in cell.items() if name not in PRIVATE}
        | {
            "worst_case": worst.get(place(own, _THREAT_MODEL)) if cell["status"] == "done" else None,
            "clean_interval": list(interval_of(as_clean(cell)) or ()) or None,
            "robust_interval": list(interval_of(cell) or ()) or None,
            "origin": origin(cell),
        }
        for cell, own in zip(cells, placed, strict=True)
    ]


def of_cell(cell: Cell) -> Record:
    """From its public fields."""
    record = {kind: cell[kind] for kind in KINDS} | {name: cell[name] for name in _OF_A_CELL}
    record |= _bounds("clean_", cell["clean_interval"]) | _bounds("robust_", cell["robust_interval"])
    record |= {"unaware": cell["metrics"].get("unaware")}
    record |= {name: cell[name] for name in ("flags", "audit", "origin", "reason", "seconds", "threat")}
    record |= {f"{kind}_label": cell["labels"][kind] for kind in KINDS}
    return record | {f"{kind}_fingerprint": cell["fingerprints"][kind] for kind in KINDS}


def of_layout(layout: Layout) -> Iterator[Record]:
    """One for each entry of the table, those that were not run too."""
    pivot, name = layout.pivot, title(layout.pivot)
    fixed = {key: "; ".join(values(pivot.measured, key)) for key in (*DIMENSIONS, "metric")}
    for spot in ((row, column) for row in layout.rows for column in pivot.columns):
        score, standing, gain = pivot.scores[spot], layout.standings.get(spot), layout.gains.get(spot)
        averaged = {"dataset": "; ".join(score.datasets)} if score.cells else {}
        yield {
            "table": name,
            **(fixed | averaged | pivot.at(spot)),
            "status": score.status,
            "n": sum(cell["n"] for cell in next(iter(score.runs.values()))) if score.cells else None,
            **_figure("", score),
            **(_figure("clean_", score.clean) if pivot.has_pairs else {}),
            "place": standing and standing.place,
            "lead_is_significant": standing.is_clear if standing and standing.place == 1 else None,
            "gain": gain and gain.gap,
            "gain_p": gain and gain.paired and gain.paired.p,
            "flags": score.flags,
            "origin": origin(score.cells[0]) if score.cells else [],
            "reason": next((cell["reason"] for cell in score.cells if cell["status"] != "done"), None),
        }


def as_csv(records: Sequence[Mapping[str, Any]]) -> str:
    out = io.StringIO()
    names = list(dict.fromkeys(name for record in records for name in record))
    csv.writer(out, lineterminator="\n").writerows(
        [_value(each) for each in line] for line in (names, *(map(record.get, names) for record in records))
    )
    return out.getvalue()


def _figure(prefix: str, score: Score) -> Record:
    return {f"{prefix}value": score.value, **_bounds(prefix, score.interval), f"{prefix}sd": score.deviation}


def _bounds(prefix: str, interval: Sequence[float] | None) -> Record:
    return dict(zip((f"{prefix}low", f"{prefix}high"), interval or (None, None), strict=True))


def _value(value: object) -> object:
    if isinstance(value, list):
        value = "; ".join(value)
    if not isinstance(value, str):
        return value
    text = " ".join(value.split())
    # A spreadsheet would run it as a formula.
    return f"'{text}" if text.startswith(_FORMULA_STARTS) else text

"""Tables from stored results. Nothing here needs torch, or the plugins that made the results."""

import json
from collections.abc import Iterable, Sequence

from robench.errors import UsageError, suggest
from robench.tables import records
from robench.tables.cells import Cell
from robench.tables.details import diagnostics, edits, metrics, transfers
from robench.tables.latex import latex
from robench.tables.markdown import markdown
from robench.tables.protocol import protocols
from robench.tables.ranking import rankings
from robench.tables.table import Prose, Table
from robench.tables.view import View, arranged

FORMATS = ("markdown", "latex", "html", "csv", "json")
FLAT = ("csv", "json")
_WRITERS = {"markdown": markdown, "latex": latex}
_OVERVIEW = View()


def render(cells: Sequence[Cell], format: str, view: View = _OVERVIEW, texts: bool = False) -> str:
    if format in FLAT:
        return write_records(_records(cells, format, view, texts), format)
    return write(map(edits, arranged(cells, view)) if texts else tables(cells, view), format)


def tables(cells: Sequence[Cell], view: View = _OVERVIEW) -> list[Table | Prose]:
    cells = arranged(cells, view)
    if view.table == "protocol":
        return list(protocols(cells))
    found: list[Table | Prose] = [layout.table() for layout in view.layouts(cells)]
    if view.is_overview:
        found += [*rankings(cells, view.intervals), *metrics(cells), *diagnostics(cells), *transfers(cells)]
    return found


def check_format(format: str, known: Iterable[str] = FORMATS) -> None:
    if format not in known:
        raise UsageError(f"Unknown format '{format}'. {suggest(format, known)}")


def write(parts: Iterable[Table | Prose], format: str) -> str:
    return "\n".join(map(_WRITERS[format], parts))


def write_records(found: Sequence[records.Record], format: str) -> str:
    return records.as_csv(found) if format == "csv" else json.dumps(found, indent=2) + "\n"


def _records(cells: Sequence[Cell], format: str, view: View, texts: bool) -> list[records.Record]:
    if view.table == "protocol":
        return [vars(each) for each in tables(cells, view)]
    if view.baseline or view.sort or not view.is_overview:
        return [record for layout in view.layouts(arranged(cells, view)) for record in records.of_layout(layout)]
    chosen = records.public(view.select(cells))
    if format == "csv" and texts:
        return [
            cell["labels"] | {"words": cell["words"], "seed": cell["seed"]} | text
            for cell in chosen
            for text in cell["texts"]
        ]
    return chosen if format == "json" else list(map(records.of_cell, chosen))

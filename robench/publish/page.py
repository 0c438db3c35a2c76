"""One HTML file that sorts and filters its tables, and loads nothing from anywhere else."""

from base64 import b64encode
from collections.abc import Iterator, Sequence
from pathlib import Path

from robench.tables import notes, tables
from robench.tables.cells import Cell, as_clean, origin
from robench.tables.dimensions import DIMENSIONS, by, values
from robench.tables.layout import heading, with_interval
from robench.tables.protocol import protocols
from robench.tables.scores import Score
from robench.tables.table import MISSING, Prose, Table, pieces_of
from robench.tables.view import View, arranged

_PLOTS_OF_A_KIND = 2


def page(title: str, parts: Sequence[Table | Prose], cells: Sequence[Cell] = (), about: str = "") -> str:
    """With `located` cells, it also has their plots, a list of them all, and their protocol."""
    from jinja2 import Environment, FileSystemLoader, StrictUndefined

    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    choices = {heading(name): own for name in DIMENSIONS if len(own := values(cells, name)) > 1}
    return templates.get_template("page.html").render(
        title=title,
        about=about,
        tables=[part for part in parts if isinstance(part, Table)],
        prose=[part for part in parts if isinstance(part, Prose)] or list(protocols(cells)),
        plots=list(_plots(list(cells))) if cells else [],
        listing=_listing(cells) if cells else None,
        choices=choices,
        pieces=pieces_of,
    )


def usual_tables(cells: Sequence[Cell], view: View) -> list[Table | Prose]:
    """Those of the papers' shapes that say something about these cells."""
    own = arranged(cells, view)
    is_swept = len(by(own, "metric", "attack", "budget")) > len(by(own, "metric", "attack"))
    shapes = ["attacks", *["datasets"] * (len(by(own, "dataset")) > len(by(own, "metric"))), *["severity"] * is_swept]
    changes = [{"table": shape, "sort": shape == "attacks"} for shape in shapes]
    return [table for change in changes for table in tables(cells, view.model_copy(update=change))]


def _plots(cells: list[Cell]) -> Iterator[tuple[str, str]]:
    """As images and not as inline SVG, so that nothing in one can reach the page."""
    from robench.plots import plots

    for _, own in plots(cells):
        for plot in sorted(own, key=lambda each: -each.cells)[:_PLOTS_OF_A_KIND]:
            yield plot.caption, b64encode(plot.render("svg")).decode()


def _listing(cells: Sequence[Cell]) -> Table:
    rows = [
        [
            *(cell["at"][name] for name in DIMENSIONS),
            "; ".join(origin(cell)) or MISSING,
            "; ".join(cell["flags"]) or MISSING,
            cell["audit"] or MISSING,
            *(with_interval(Score([each])) for each in (as_clean(cell), cell)),
        ]
        for cell in cells
    ]
    header = [*map(heading, DIMENSIONS), "Origin", "Flags", "Audit", "Clean", "Robust"]
    own = ["Figures are in percent, with their 95% intervals.", *notes.flags(cells)]
    return Table("Every cell", header, rows, own, len(header) - 2)

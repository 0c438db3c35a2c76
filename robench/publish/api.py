"""Reports, comparisons, plots and leaderboards, for the command line and for Python callers."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from robench.errors import UsageError
from robench.publish.board import Board, is_board
from robench.publish.page import page, usual_tables
from robench.tables import FLAT, check_format, render, tables, write, write_records
from robench.tables.comparison import Comparison, comparisons
from robench.tables.details import edits
from robench.tables.quoted import quoted_table
from robench.tables.sources import is_run, read_cells
from robench.tables.table import Prose, Table
from robench.tables.view import Selection, View, arranged

if TYPE_CHECKING:
    import pandas as pd

_TITLE = "Adversarial robustness"


def report(
    *folders: str | Path,
    format: str = "markdown",
    texts: bool = False,
    quoted: str | Path | None = None,
    **options: Any,
) -> str:
    """The results in `folders` (by default runs/) as markdown, latex, html, csv or json.

    The options are the flags of `robench report`: `report("runs", table="attacks", eps="1/255")`.
    """
    check_format(format)
    view, paths = View.of(options), _paths(folders)
    if texts and not view.is_overview:
        raise UsageError("--texts has a shape of its own. Leave out --table, --rows and --columns.")
    if quoted and format in FLAT:
        raise UsageError(f"Quoted figures stay out of {format}, where they could pass for measured ones.")
    cells = read_cells(paths, texts)
    if format in FLAT:
        return render(cells, format, view, texts)

    board = Board.at(paths[0]) if is_board(paths[0]) else None
    parts: list[Table | Prose]
    if texts:
        parts = list(map(edits, arranged(cells, view)))
    elif board and view == View():
        parts = board.parts(cells)
    elif format == "html" and view.is_overview and not view.table:
        parts = usual_tables(cells, view)
    else:
        parts = tables(cells, view)
    parts += [quoted_table(Path(quoted).expanduser())] if quoted else []
    if format != "html":
        return write(parts, format)
    shown = () if texts else arranged(cells, view)
    return page(board.title if board else _TITLE, parts, shown, board.about if board else "")


def compare(first: str, second: str, *folders: str | Path, **options: Any) -> "pd.DataFrame":
    """Test two defenses against each other on the same samples, with a row for each attack, budget and dataset."""
    import pandas as pd

    return pd.DataFrame([record for each in _compared(first, second, folders, options) for record in each.records])


def comparison(first: str, second: str, folders: Sequence[str | Path], format: str, **options: Any) -> str:
    check_format(format)
    found = _compared(first, second, folders, options)
    if format in FLAT:
        return write_records([record for each in found for record in each.records], format)
    parts = [each.table() for each in found]
    return page(f"{first} against {second}", parts) if format == "html" else write(parts, format)


def plot(
    *folders: str | Path,
    kind: str | Sequence[str] | None = None,
    out: str | Path = "plots",
    format: str | None = None,
    **options: Any,
) -> dict[Path, str]:
    """Draw the results in `folders` as pdf, svg or png, into the folder or file `out`. Returns each file's caption."""
    from robench.plots import save_plots

    kinds = [part.strip() for each in ([kind] if isinstance(kind, str) else kind or ()) for part in each.split(",")]
    selection = Selection.of(options, "The plot")
    return save_plots(arranged(read_cells(_paths(folders)), selection), kinds, Path(out).expanduser(), format)


def add_to_board(board: Path, folders: Sequence[str | Path], **options: Any) -> list[Path]:
    """Returns the files that changed."""
    paths = _paths(folders)
    if not all(map(is_run, paths)):
        raise UsageError("Entries are made from the folders of runs. To move one between boards, copy its file.")
    return Board.at(board).add(Selection.of(options, "The entry").select(read_cells(paths)))


def _compared(first: str, second: str, folders: Sequence[str | Path], options: dict[str, Any]) -> list[Comparison]:
    selection = Selection.of(options, "The comparison")
    return list(comparisons(arranged(read_cells(_paths(folders)), selection), first, second))


def _paths(folders: Sequence[str | Path]) -> list[Path]:
    if any(isinstance(folder, list | tuple) for folder in folders):
        raise UsageError('Give each folder as an argument of its own, as in report("first", "second").')
    return [Path(folder).expanduser() for folder in folders or ["runs"]]

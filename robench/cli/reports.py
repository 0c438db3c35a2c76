"""The commands that turn stored results into tables, plots and leaderboards."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from robench import progress
from robench.cli.commands import Many
from robench.errors import UsageError
from robench.files import write_atomically

app = typer.Typer()
board = typer.Typer(
    help="Keep a leaderboard: one file for each entry, and tables made from those.", no_args_is_help=True
)
app.add_typer(board, name="board")

_ONLY, _SHAPE = "Which cells (these repeat, and set the order)", "The shape"
Folders = Annotated[list[Path] | None, Argument(help="Folders written by `run`, or leaderboards. Default: runs.")]
Format = Annotated[
    str | None, Option(help="markdown, latex, html, csv or json. Default: by --out's suffix, or markdown.")
]
Out = Annotated[Path | None, Option(help="A file to write in place of standard output.")]
Named = Annotated[Many, Option(help="A name, or a name with its options as tables show it.", rich_help_panel=_ONLY)]
Valued = Annotated[Many, Option(help="As in `run`.", rich_help_panel=_ONLY)]
Rename = Annotated[Many, Option(help="Show a name as another, such as tecoa=TeCoA. It repeats.", metavar="OLD=NEW")]
_DIMENSIONS = "Of model, defense, attack, dataset, budget, seed, defense.OPTION and attack.OPTION."
_NOT_TEXT = (".pdf", ".png", ".svg", ".jpg", ".xls", ".xlsx", ".docx")
_SUFFIXES = {".tex": "latex", ".html": "html", ".htm": "html", ".csv": "csv", ".json": "json"}


@app.command()
def report(
    context: typer.Context,
    folders: Folders = None,
    format: Format = None,
    out: Out = None,
    table: Annotated[
        str | None,
        Option(
            help="overview (the default), datasets, attacks, severity, ablation or protocol.", rich_help_panel=_SHAPE
        ),
    ] = None,
    rows: Annotated[Many, Option(help=_DIMENSIONS, rich_help_panel=_SHAPE)] = None,
    columns: Annotated[Many, Option(help="Likewise.", rich_help_panel=_SHAPE)] = None,
    baseline: Annotated[str | None, Option(help="Show each gain over this defense.", rich_help_panel=_SHAPE)] = None,
    intervals: Annotated[
        str | None, Option(help="each, or a column's widest. Default: each, if they fit.", rich_help_panel=_SHAPE)
    ] = None,
    sort: Annotated[bool, Option("--sort", help="Put the most robust first.", rich_help_panel=_SHAPE)] = False,
    model: Named = None,
    defense: Named = None,
    attack: Named = None,
    dataset: Named = None,
    eps: Valued = None,
    words: Valued = None,
    seed: Valued = None,
    rename: Rename = None,
    quoted: Annotated[Path | None, Option(help="A YAML file of figures from papers, for a table apart.")] = None,
    texts: Annotated[bool, Option("--texts", help="List the texts that attacks edited, in place of scores.")] = False,
) -> None:
    """Print stored results as tables, a protocol paragraph, or an HTML leaderboard."""
    from robench.publish import api

    _deliver(api.report(*folders or [], format=_format(format, out), **_options(context)), out)


@app.command()
def compare(
    context: typer.Context,
    first: Annotated[str, Argument(help="A defense, as tables name it.")],
    second: Annotated[str, Argument(help="Another.")],
    folders: Folders = None,
    format: Format = None,
    out: Out = None,
    model: Named = None,
    attack: Named = None,
    dataset: Named = None,
    eps: Valued = None,
    words: Valued = None,
    seed: Valued = None,
    rename: Rename = None,
) -> None:
    """Test whether one defense leads another, sample by sample."""
    from robench.publish import api

    _deliver(api.comparison(folders=folders or [], format=_format(format, out), **_options(context)), out)


@app.command()
def plot(
    context: typer.Context,
    folders: Folders = None,
    kind: Annotated[Many, Option(help="eps, tradeoff, heatmap, bars or gallery. Default: all that apply.")] = None,
    format: Annotated[str | None, Option(help="pdf, svg or png. Default: by --out's suffix, or pdf.")] = None,
    out: Annotated[Path, Option(help="A folder, or a file for a single plot.")] = Path("plots"),
    model: Named = None,
    defense: Named = None,
    attack: Named = None,
    dataset: Named = None,
    eps: Valued = None,
    words: Valued = None,
    seed: Valued = None,
    rename: Rename = None,
) -> None:
    """Draw stored results, and print each file's path and caption."""
    from robench.publish import api

    files = api.plot(*folders or [], format=format, out=out, **_options(context))
    _deliver("".join(f"{file}\t{caption}\n" for file, caption in files.items()), None)


@board.command()
def add(
    context: typer.Context,
    board: Annotated[Path, Argument(help="The leaderboard's folder. It is made if it is new.")],
    folders: Annotated[list[Path] | None, Argument(help="Folders written by `run`. Default: runs.")] = None,
    model: Named = None,
    defense: Named = None,
    attack: Named = None,
    dataset: Named = None,
    eps: Valued = None,
    words: Valued = None,
    seed: Valued = None,
) -> None:
    """Write an entry for each model and defense of the runs, rebuild the tables, and print the files that changed."""
    from robench.publish import api

    for file in api.add_to_board(board, folders or [], **_options(context, "board")):
        print(file)


@board.command()
def build(
    boards: Annotated[list[Path], Argument(help="Leaderboards' folders.")],
    check: Annotated[bool, Option("--check", help="Write nothing, and exit with 1 if a table is out of date.")] = False,
) -> None:
    """Generate each leaderboard's README.md and tables.tex from its entries, and print the files that differ."""
    from robench.publish.board import Board

    stale = [file for folder in boards for file in Board.at(folder).build(check)]
    for file in stale:
        print(file)
    if stale and check:
        progress.say("Those files are not what the entries give. Run this without --check.")
        raise typer.Exit(1)


def _options(context: typer.Context, *handled: str) -> dict[str, Any]:
    return {name: value for name, value in context.params.items() if name not in ("folders", "format", "out", *handled)}


def _format(given: str | None, out: Path | None) -> str:
    if out and out.is_dir():
        raise UsageError(f"{out} is a folder. Name the file to write, such as {out / 'table.tex'}.")
    if out and not given and out.suffix.lower() in _NOT_TEXT:
        raise UsageError(f"A report is text: end --out in .md, {', '.join(_SUFFIXES)}. For pictures, see robench plot.")
    return given or _SUFFIXES.get(out.suffix.lower() if out else "", "markdown")


def _deliver(text: str, out: Path | None) -> None:
    if out:
        write_atomically(out, text.encode())
    else:
        sys.stdout.write(text)

"""Figures from stored results. Like tables, they need neither torch nor the plugins."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from robench.errors import UsageError, suggest
from robench.files import write_atomically
from robench.plots import charts
from robench.plots.canvas import FORMATS, Plot
from robench.plots.gallery import galleries
from robench.tables import check_format
from robench.tables.cells import Cell

KINDS = {
    "eps": (charts.curves, "an attack that was run at several budgets"),
    "tradeoff": (charts.tradeoffs, "several defenses"),
    "heatmap": (charts.heat_maps, "several defenses, attacks or datasets"),
    "bars": (charts.bars, "a cell that is done"),
    "gallery": (galleries, "a run's folder, in which an attack broke a sample"),
}


def plots(cells: list[Cell], kinds: Sequence[str] = ()) -> Iterator[tuple[str, list[Plot]]]:
    """Of `located` cells, by kind. A kind that was asked for by name must have something to show."""
    for kind in dict.fromkeys(kinds or KINDS):
        if kind not in KINDS:
            raise UsageError(f"Unknown plot '{kind}'. {suggest(kind, KINDS)}")
        draw, need = KINDS[kind]
        if found := list(draw(cells)):
            yield kind, found
        elif kinds:
            raise UsageError(f"The plot '{kind}' needs {need}.")


def save_plots(cells: list[Cell], kinds: Sequence[str], out: Path, format: str | None) -> dict[Path, str]:
    """To a folder, or to a file if there is one plot. Returns each file's caption."""
    suffix = out.suffix.lower().removeprefix(".")
    is_file = bool(suffix) and not out.is_dir()
    check_format(format := format or (suffix if is_file else "pdf"), FORMATS)
    named = {
        out / f"{kind}{'-' + _slug(plot.scope) if len(own) > 1 else ''}.{format}": plot
        for kind, own in plots(cells, kinds)
        for plot in _distinct(own)
    }
    if not named:
        raise UsageError("These results have no figure to plot.")
    if is_file and (len(named) > 1 or format != suffix):
        raise UsageError(
            f"{out} cannot hold {len(named)} {format} plots. Name a folder, or choose with --kind, --eps and the like."
        )
    files = {out: next(iter(named.values()))} if is_file else named
    for file, plot in files.items():
        write_atomically(file, plot.render(format))
    return {file: plot.caption for file, plot in files.items()}


def _distinct(own: list[Plot]) -> Iterator[Plot]:
    """Each with only that part of its scope which tells it from the others, and a number if that is not enough."""
    shared, seen = set.intersection(*(set(plot.scope) for plot in own)), set()
    for number, plot in enumerate(own, 1):
        scope = [part for part in plot.scope if part not in shared]
        scope += [str(number)] * (_slug(scope) in seen or not _slug(scope))
        seen.add(_slug(scope))
        yield plot._replace(scope=scope)


def _slug(parts: Sequence[str]) -> str:
    return "-".join(
        re.sub(r"[^a-z0-9]+", "-", part.lower().replace("ε", "eps"))[:40].strip("-") for part in parts
    ).strip("-")

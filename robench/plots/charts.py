"""The charts. A figure that is absent leaves a gap or a word, and is never drawn as zero."""

import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from math import ceil, inf, nan
from typing import Any, Literal

from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from numpy import fmax

from robench.plots.canvas import WIDTH, Pen, Plot, add_footnote, add_legend, pens
from robench.tables.cells import CLEAN, WORST, Cell, grouped
from robench.tables.dimensions import by, values
from robench.tables.layout import title
from robench.tables.pivot import Label, Pivot, pivots
from robench.tables.scores import Score
from robench.tables.table import MISSING, percent
from robench.units import show_words

Pens = dict[str, Pen]
_MARKED = "! Flagged: the figure may be too high."
_INTERVALS = " Whiskers and bands are 95% intervals."
_PANELS_ACROSS, _LETTERS = 3, 22


def curves(cells: list[Cell]) -> Iterator[Plot]:
    """Robust figures against the budget, with a panel for each attack."""
    series = by(cells, "model", "metric", "defense", "attack").values()
    swept = [cell for own in series if len(by(own, "budget")) > 1 for cell in own]
    for own in grouped(swept, lambda cell: (tuple(cell["edits"]), cell["norm"], cell["threat"])).values():
        # A joint attack goes by its epsilon, for each number of words. Words and shares of words have no common scale.
        kinds = grouped(own, lambda cell: cell["words"] if "image" in cell["edits"] else "%" in cell["words"])
        for alike in (each for each in kinds.values() if len(by(each, "budget")) > 1):
            found = pivots(alike, ["defense"], ["attack", "budget"], worst=False)
            yield from _plots(found, cells, _draw_curves, "Robust", f", against the budget.{_INTERVALS}")


def tradeoffs(cells: list[Cell]) -> Iterator[Plot]:
    found = (pivot for own in by(cells, "budget").values() for pivot in pivots(own, ["defense"], ["attack"]))
    return _plots(
        (each for each in found if len(each.rows) > 1), cells, _draw_tradeoff, "Robust against clean", f".{_INTERVALS}"
    )


def heat_maps(cells: list[Cell]) -> Iterator[Plot]:
    for own in by(cells, "model", "metric").values():
        across = ["dataset"] if len(by(own, "dataset")) > 1 else ["attack"]
        found = (pivot for pivot in pivots(own, ["defense"], across) if len(pivot.measured) > 1)
        yield from _plots(found, cells, _draw_heat_map, "Robust" if across == ["dataset"] else None, ".")


def bars(cells: list[Cell]) -> Iterator[Plot]:
    return _plots(pivots(cells, ["defense"], ["attack"]), cells, _draw_bars, None, f".{_INTERVALS}")


def _plots(
    found: Iterable[Pivot], cells: list[Cell], draw: Callable[[Pivot, Pens, Figure], None], what: str | None, end: str
) -> Iterator[Plot]:
    shared = pens(values(cells, "defense"))  # so that a defense looks the same in every plot
    for pivot in found:
        if any(score.value is not None for score in pivot.scores.values()):
            names = ("model", "metric", "attack", "budget")
            scope = [values(pivot.measured, name)[0] for name in names if name not in pivot.axes]
            scope += [pivot.measured[0]["threat"]] * ("budget" in pivot.axes)
            scope.append("seed " + " ".join(values(pivot.cells, "seed")))
            yield Plot(title(pivot, what) + end, scope, len(pivot.measured), partial(draw, pivot, shared))


def _draw_curves(pivot: Pivot, pens: Pens, figure: Figure) -> None:
    attacks, first = grouped(pivot.columns[1:], lambda column: column[0]), pivot.measured[0]
    across = min(len(attacks), _PANELS_ACROSS if len(attacks) != 4 else 2)
    down = ceil(len(attacks) / across)
    figure.set_size_inches(WIDTH if across > 1 else 0.62 * WIDTH, 2.1 * down)
    panels = list(figure.subplots(down, across, sharey=True, squeeze=False).flat)
    sizes = {budget: _size(own[0]) for (budget,), own in by(pivot.measured, "budget").items()}
    for (attack, columns), axes in zip(attacks.items(), panels, strict=False):
        steps = [0.0, *(sizes[budget][0] for _, budget in columns)]
        for row in pivot.rows:
            scores, pen = [pivot.scores[row, column] for column in (pivot.columns[0], *columns)], pens[row[0]]
            axes.plot(steps, list(map(_height, scores)), color=pen.color, marker=pen.marker, clip_on=False)
            axes.fill_between(steps, *zip(*map(_bounds, scores), strict=True), color=pen.color, alpha=0.1, linewidth=0)
        axes.set_xticks(steps, ["0", *(sizes[budget][1] for _, budget in columns)])
        axes.set(title=attack, xlabel=_budget_label(first))
        axes.grid(axis="y")
    panels[0].set_ylim(bottom=0)
    for axes in panels[::across]:
        axes.set_ylabel(_axis("Robust", pivot))
    for axes in panels[len(attacks) :]:
        axes.remove()
    _finish(figure, pivot, {row: _line(pens[row[0]]) for row in pivot.rows}, pivot.columns)


def _draw_tradeoff(pivot: Pivot, pens: Pens, figure: Figure) -> None:
    figure.set_size_inches(0.7 * WIDTH, 2.6)
    # Where there is no worst case over all attacks, the strongest on average stands for them.
    column = min(
        pivot.columns[1:], key=lambda each: (each != (WORST,) or _average(pivot, each) == inf, _average(pivot, each))
    )
    axes, drawn = figure.subplots(), {}
    for row in pivot.rows:
        clean, robust, pen = pivot.scores[row, (CLEAN,)], pivot.scores[row, column], pens[row[0]]
        if clean.value is not None and robust.value is not None:
            reach: dict[str, Any] = {"xerr": _whiskers([clean]), "yerr": _whiskers([robust])}
            axes.errorbar(_height(clean), _height(robust), **reach, color=pen.color, elinewidth=0.7, alpha=0.45)
            axes.plot(_height(clean), _height(robust), color=pen.color, marker=pen.marker, markersize=5, zorder=3)
            drawn[row] = _line(pen, "none")
    under = "worst case" if column == (WORST,) else column[0]
    axes.set(xlabel=_axis("Clean", pivot), ylabel=f"{_axis('Robust', pivot)}, {under}")
    axes.grid()
    _finish(figure, pivot, drawn, [column])


def _draw_bars(pivot: Pivot, pens: Pens, figure: Figure) -> None:
    figure.set_size_inches(min(WIDTH * 1.27, max(0.6 * WIDTH, 1 + 0.16 * len(pivot.scores))), 2.2)
    axes, width = figure.subplots(), 0.82 / len(pivot.rows)
    for index, row in enumerate(pivot.rows):
        scores = [pivot.scores[row, column] for column in pivot.columns]
        places = [at + (index - (len(pivot.rows) - 1) / 2) * width for at in range(len(scores))]
        whiskers = {"elinewidth": 0.6, "ecolor": "0.15"}
        axes.bar(
            places,
            list(map(_height, scores)),
            0.9 * width,
            yerr=_whiskers(scores),
            color=pens[row[0]].color,
            error_kw=whiskers,
        )
        for at, score in zip(places, scores, strict=True):
            if score.value is None:
                word = " not run" if score.status == "missing" else f" {score.status}"
                axes.text(at, 0, word, rotation=90, ha="center", va="bottom", fontsize=6)
            elif score.flags:
                axes.text(at, fmax(_height(score), _bounds(score)[1]), "!", ha="center", va="bottom", fontsize=7)
    axes.set_xticks(range(len(pivot.columns)), list(map(_heading, pivot.columns)))
    axes.set(ylabel=_axis("", pivot), xlim=(-0.55, len(pivot.columns) - 0.45), ylim=(0, None))
    is_crowded = _is_crowded(pivot.columns, figure.get_figwidth() - 0.6)
    figure.set_figheight(figure.get_figheight() + 0.062 * _longest(pivot.columns) * is_crowded)
    axes.tick_params(axis="x", length=0, labelrotation=90 * is_crowded)
    axes.grid(axis="y")
    add_legend(figure, {name: Patch(color=pens[name].color) for (name,) in pivot.rows})
    add_footnote(figure, [_MARKED] * any(each.flags for each in pivot.scores.values()))


def _draw_heat_map(pivot: Pivot, pens: Pens, figure: Figure) -> None:
    names = 0.065 * max(len(row[0]) for row in pivot.rows) + 0.9
    grid = min(1.27 * WIDTH - min(names, 3), 0.8 * len(pivot.columns))
    is_crowded = _is_crowded(pivot.columns, grid)
    tallest = 0.08 * _longest(pivot.columns)
    figure.set_size_inches(names + grid, max(1.4, 0.26 * len(pivot.rows) + 0.5) + tallest * is_crowded)
    heights = [[_height(pivot.scores[row, column]) for column in pivot.columns] for row in pivot.rows]
    top = max(100, *(100 * (score.value or 0) for score in pivot.scores.values()))
    axes = figure.subplots()
    mesh = axes.pcolormesh(heights, cmap="viridis", vmin=0, vmax=top, edgecolors="white", linewidth=0.8)
    for down, row in enumerate(pivot.rows):
        for across, column in enumerate(pivot.columns):
            score = pivot.scores[row, column]
            word = MISSING if score.status == "missing" else score.status
            text = word if score.value is None else percent(score.value) + "!" * bool(score.flags)
            color, size = "white" if _height(score) < 0.6 * top else "black", 5.5 if score.value is None else 7
            axes.text(across + 0.5, down + 0.5, text, ha="center", va="center", color=color, fontsize=size)
    slant: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
    headings = [_heading(column, " " if is_crowded else "\n") for column in pivot.columns]
    axes.set_xticks([at + 0.5 for at in range(len(pivot.columns))], headings, **slant)
    axes.set_yticks([at + 0.5 for at in range(len(pivot.rows))], [row[0] for row in pivot.rows])
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    figure.colorbar(mesh, label=_axis("Robust" if pivot.has_pairs else "", pivot), pad=0.02).outline.set_visible(False)
    add_footnote(figure, [_MARKED] * any(each.flags for each in pivot.scores.values()))


def _finish(figure: Figure, pivot: Pivot, keys: dict[Label, Artist], gaps_in: Sequence[Label]) -> None:
    """A legend that marks flagged defenses, and a footnote on what those columns lack."""
    flagged = {row for row in pivot.rows for column in gaps_in if pivot.scores[row, column].flags}
    if keys:
        add_legend(figure, {row[0] + " !" * (row in flagged): key for row, key in keys.items()})
    gaps = [(row[0], pivot.scores[row, column].status) for row in pivot.rows for column in gaps_in]
    absent = dict.fromkeys(f"{name} ({status})" for name, status in gaps if status != "done")
    lines = [f"Points are absent for {', '.join(absent)}."] * bool(absent)
    add_footnote(figure, lines + [_MARKED] * bool(flagged & keys.keys()))


def _line(pen: Pen, style: Literal["solid", "none"] = "solid") -> Artist:
    return Line2D([], [], color=pen.color, marker=pen.marker, linestyle=style)


def _height(score: Score) -> float:
    return nan if score.value is None else 100 * score.value


def _bounds(score: Score) -> tuple[float, float]:
    low, high = score.interval or (nan, nan)
    return 100 * low, 100 * high


def _whiskers(scores: Sequence[Score]) -> list[list[float]]:
    """[2, scores]: how far each reaches down and up."""
    return [[abs(_bounds(score)[side] - _height(score)) for score in scores] for side in (0, 1)]


def _average(pivot: Pivot, column: Label) -> float:
    known = [value for row in pivot.rows if (value := pivot.scores[row, column].value) is not None]
    return sum(known) / len(known) if known else inf


def _axis(kind: str, pivot: Pivot) -> str:
    text = f"{kind} {pivot.cells[0]['metric']} (%)".strip()
    return text[0].upper() + text[1:]


def _heading(column: Label, separator: str = "\n") -> str:
    parts = (each for part in column for each in re.split(r" (?=\(n=)|(?<=,) ", part))
    return separator.join(textwrap.fill(part, _LETTERS) for part in parts if part)


def _is_crowded(columns: Sequence[Label], inches: float) -> bool:
    return 0.062 * _longest(columns) > inches / len(columns)


def _longest(columns: Sequence[Label]) -> int:
    return max(len(line) for column in columns for line in _heading(column).split("\n"))


def _size(cell: Cell) -> tuple[float, str]:
    """A budget's place on the axis, and its tick."""
    if "image" in cell["edits"]:
        return cell["eps"], f"{cell['eps'] * (255 if cell['norm'] == 'linf' else 1):.3g}"
    return float(cell["words"].rstrip("%")), cell["words"]


def _budget_label(cell: Cell) -> str:
    if "image" not in cell["edits"]:
        return "Words changed, at most"
    label = "ℓ∞ budget ε × 255" if cell["norm"] == "linf" else "ℓ₂ budget ε"  # noqa: RUF001
    return label + (f", with {show_words(cell['words'])}" if cell["words"] else "")

"""The defenses ranked by each sample's worst case over all attacks of one threat model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from robench.tables.cells import Cell, grouped
from robench.tables.dimensions import by, values, worst_cells
from robench.tables.layout import Intervals, Layout, title
from robench.tables.notes import slowdown
from robench.tables.pivot import pivots
from robench.tables.table import MISSING, Styled, Table


def rankings(cells: Sequence[Cell], intervals: Intervals = "auto") -> Iterator[Table]:
    """For each model and threat model that has more than one defense or attack."""
    runs = by(cells, "model", "metric", "budget", "seed").values()
    # Seeds go together only if they met the same attacks.
    for alike in grouped(
        runs, lambda run: (*by(run, "model", "metric", "budget"), *sorted(by(run, "attack")))
    ).values():
        own = [cell for run in alike for cell in run]
        attacks = values((cell for cell in own if cell["status"] != "n/a"), "attack")
        for pivot in pivots(worst_cells(own), ["defense"], ["dataset"]):
            if len(attacks) > 1 or len(pivot.rows) > 1:
                yield _ranking(Layout(pivot, intervals=intervals, sort=True, is_overview=True), attacks)


def _ranking(layout: Layout, attacks: Sequence[str]) -> Table:
    table, merits, defenses = (
        layout.table(),
        [merit.value if merit.is_sound else None for merit in map(layout.merit, layout.rows)],
        by(layout.pivot.cells, "defense"),
    )
    rows = []
    for merit, label, row in zip(merits, layout.rows, table.rows, strict=True):
        rank = None if merit is None else 1 + sum(other is not None and other > merit for other in merits)
        ratio = slowdown(defenses[label])
        rows.append([str(rank or MISSING), *row, Styled(f"{ratio:.1f}x", value=ratio) if ratio else MISSING])
    legend = (
        f"Each sample counts its lowest score under {', '.join(attacks)}. A defense is ranked only if it met "
        "them all, and has no flag. Slowdown is its time at inference over the undefended model's."
    )
    return replace(
        table,
        title=title(layout.pivot, "Ranking by the worst case: clean / robust"),
        header=["Rank", *table.header, "Slowdown"],
        rows=rows,
        footer=[["", *line, ""] for line in table.footer],
        notes=[legend, *table.notes],
        names=2,
    )

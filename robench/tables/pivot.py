"""Cells arranged by the dimensions that the user chose. Tables and plots are both drawn from this.

Datasets and seeds that are in neither the rows nor the columns are averaged. Any other dimension gets a table for each
of its values, so no figure ever mixes models, attacks, budgets or metrics.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from robench.errors import UsageError
from robench.tables.cells import CLEAN, WORST, Cell, grouped
from robench.tables.dimensions import by, clean_cells, is_derived, main_draws, place, values, with_options, worst_cells
from robench.tables.scores import Score, difference
from robench.units import parse_number

MEAN = "Mean"
Label = tuple[str, ...]
Spot = tuple[Label, Label]
"""A row and a column."""


class Standing(NamedTuple):
    place: int
    """1 or 2."""
    is_clear: bool
    """Whether the best is significantly ahead of the next."""


@dataclass(frozen=True)
class Pivot:
    cells: list[Cell]
    down: tuple[str, ...]
    """The dimensions of the rows."""
    across: tuple[str, ...]

    @property
    def axes(self) -> tuple[str, ...]:
        return self.down + self.across

    @property
    def has_pairs(self) -> bool:
        """Whether the attack is fixed, so that each entry must give the clean figure too."""
        return not any(name.startswith("attack") for name in self.axes)

    @cached_property
    def measured(self) -> list[Cell]:
        return [cell for cell in self.cells if not is_derived(cell)] or self.cells

    @cached_property
    def rows(self) -> list[Label]:
        return self._labels(self.down)

    @cached_property
    def columns(self) -> list[Label]:
        return self._labels(self.across)

    @cached_property
    def scores(self) -> dict[Spot, Score]:
        found = self._means() if self._has_mean or "dataset" not in self.axes else {}
        if "dataset" in self.axes:
            found |= {spot: Score(own) for spot, own in grouped(self.cells, lambda cell: self.spot(cell["at"])).items()}
        return {(row, column): found.get((row, column), Score([])) for row in self.rows for column in self.columns}

    def at(self, spot: Spot) -> dict[str, str]:
        return dict(zip(self.axes, spot[0] + spot[1], strict=True))

    def spot(self, at: Mapping[str, str]) -> Spot:
        return tuple([at[name] for name in self.down]), tuple([at[name] for name in self.across])

    def standings(self, scores: Mapping[Spot, Score]) -> dict[Spot, Standing]:
        """The best and second best of each contest, by the figure that is shown. A flagged figure takes no part."""
        found: dict[Spot, Standing] = {}
        fit = (spot for spot, score in scores.items() if score.value is not None and not score.flags)
        for spots in grouped(fit, lambda spot: self._contest(self.at(spot))).values():
            tiers = grouped(spots, lambda spot: round(100 * (scores[spot].value or 0), 1))
            if len(tiers) < 2:
                continue
            best, second, *_ = (tiers[value] for value in sorted(tiers, reverse=True))
            tests = (difference(scores[best[0]], scores[other]).is_significant for other in second)
            found |= dict.fromkeys(best, Standing(1, len(best) == 1 and all(tests)))
            found |= dict.fromkeys(second if len(best) == 1 and len(tiers) > 2 else (), Standing(2, True))
        return found

    @cached_property
    def _has_mean(self) -> bool:
        return len({cell["labels"]["dataset"] for cell in self.cells}) > 1

    def _contest(self, at: Mapping[str, str]) -> Label:
        """Figures compete if only their model or defense differs."""
        return tuple([at[name] for name in self.axes if not name.startswith(("model", "defense"))])

    def _means(self) -> dict[Spot, Score]:
        found, every = {}, dict.fromkeys(cell["labels"]["dataset"] for cell in self.cells)
        for rivals in grouped(self.cells, lambda cell: self._contest(cell["at"] | {"dataset": MEAN})).values():
            # Rivals need the same samples. Another attack may have had fewer, of the same datasets.
            draws = main_draws(rivals)
            wanted = [draws.get(name, name) for name in every]
            for spot, own in grouped(rivals, lambda cell: self.spot(cell["at"] | {"dataset": MEAN})).items():
                has = by(own, "dataset")
                cells = [cell for name in wanted for cell in has.get((name,), ())]
                found[spot] = Score(cells, [name for name in wanted if (name,) not in has])
        return found

    def _labels(self, dimensions: tuple[str, ...]) -> list[Label]:
        labels = list(by(self.cells, *dimensions))
        if "dataset" in dimensions and self._has_mean:
            at = dimensions.index("dataset")
            labels += dict.fromkeys((*label[:at], MEAN, *label[at + 1 :]) for label in labels)
        orders = [_order(self.cells, name) for name in dimensions]
        return sorted(labels, key=lambda label: [order[value] for order, value in zip(orders, label, strict=True)])


def pivots(cells: list[Cell], down: Sequence[str], across: Sequence[str], *, worst: bool = True) -> Iterator[Pivot]:
    """Of `located` cells. Where attacks are rows or columns, so are the clean figure and the `worst` case."""
    axes = [*down, *across]
    apart = [name for name in ("model", "attack", "defense", "metric") if name not in axes]
    for group in by(with_options(cells, axes), *apart).values():
        shape, parts = (tuple(down), tuple(across)), [group]
        if "budget" not in axes and len(budgets := by(group, "budget")) > 1:
            if "attack" in axes and len(by(group, "attack", "budget")) == len(by(group, "attack")):
                shape = _with_budget(down), _with_budget(across)  # as for attacks on images, on text and on both
            else:
                parts = list(budgets.values())
        for part in parts:
            for own in [part] if "seed" in axes else _by_coverage(part, shape[0] + shape[1]):
                pivot = Pivot(own, *shape)
                yield pivot if pivot.has_pairs else Pivot(_with_derived(pivot, worst and "attack" in axes), *shape)


def _with_budget(dimensions: Sequence[str]) -> tuple[str, ...]:
    return tuple(each for name in dimensions for each in (name, "budget")[: 1 + (name == "attack")])


def _by_coverage(cells: list[Cell], axes: Sequence[str]) -> list[list[Cell]]:
    """Seeds are averaged only with those that ran the very same cells."""
    runs = grouped(by(cells, "seed").values(), lambda run: frozenset(place(cell, (*axes, "dataset")) for cell in run))
    return [[cell for run in alike for cell in run] for alike in runs.values()]


def _with_derived(pivot: Pivot, worst: bool) -> list[Cell]:
    cells, clean, derived = pivot.cells, clean_cells(pivot.cells), list[Cell]()
    if any(
        "budget" in axis and not any(name.startswith("attack") for name in axis) for axis in (pivot.down, pivot.across)
    ):
        # Where budgets cross the attacks, the clean figure stands under each.
        clean = [each | {"at": each["at"] | {"budget": name}} for name in values(cells, "budget") for each in clean]
    for group in by(cells, "budget").values() if worst else ():
        if len(by((cell for cell in group if cell["status"] != "n/a"), "attack")) > 1:
            own = worst_cells(group)
            derived += own if any(cell["status"] != "incomplete" for cell in own) else []
    return [*clean, *cells, *derived]


def _order(cells: list[Cell], dimension: str) -> dict[str, int]:
    """Numbers rise. Names keep the order of the run."""
    names = values([cell for cell in cells if not is_derived(cell)] or cells, dimension)
    if dimension == "budget":
        first = {budget: own[0] for (budget,), own in by(cells, "budget").items()}
        names.sort(key=lambda name: _severity(first[name]))
    elif dimension == "seed" or "." in dimension:
        with suppress(UsageError):
            names = sorted(names, key=parse_number)
    return {name: index for index, name in enumerate(names)} | {CLEAN: -1, "": -1, WORST: len(names), MEAN: len(names)}


def _severity(cell: Cell) -> tuple[object, ...]:
    words = cell["words"] or "0"
    return len(cell["edits"]), cell["edits"], cell["norm"], cell["eps"], "%" in words, float(words.rstrip("%"))

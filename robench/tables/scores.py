"""One figure of a table: a mean over datasets and seeds, how sure it is, and whether it differs from another."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, stdev
from typing import NamedTuple

from robench.tables import stats
from robench.tables.cells import Cell, as_clean, interval_of
from robench.tables.dimensions import by, values


@dataclass(frozen=True)
class Score:
    cells: list[Cell]
    lacks: Sequence[str] = ()
    """The datasets that the other figures of the table are a mean over, and that this one was not run on."""

    @cached_property
    def status(self) -> str:
        """done, failed, n/a, missing, or incomplete. Only the first has a value."""
        states = {cell["status"] for cell in self.cells}
        if "failed" in states or not (states or self.lacks):
            return "failed" if states else "missing"
        return states.pop() if len(states) == 1 and not self.lacks else "incomplete"

    @cached_property
    def value(self) -> float | None:
        return fmean(self.by_seed) if self.status == "done" else None

    @cached_property
    def by_seed(self) -> list[float]:
        return [fmean([cell["robust"] for cell in run]) for run in self.runs.values()]

    @property
    def deviation(self) -> float | None:
        return stdev(self.by_seed) if self.status == "done" and len(self.by_seed) > 1 else None

    @cached_property
    def interval(self) -> stats.Interval | None:
        """Seeds may draw the same samples, so their intervals are averaged and not narrowed."""
        if self.status != "done":
            return None
        intervals = []
        for run in self.runs.values():
            if len(own := [each for cell in run if (each := interval_of(cell))]) < len(run):
                return None
            intervals.append(own[0] if len(own) == 1 else stats.interval_of_mean([c["robust"] for c in run], own))
        return fmean([low for low, _ in intervals]), fmean([high for _, high in intervals])

    @cached_property
    def flags(self) -> list[str]:
        return sorted({flag for cell in self.cells for flag in cell["flags"]})

    @cached_property
    def clean(self) -> "Score":
        return Score(list(map(as_clean, self.cells)), self.lacks)

    @property
    def unaware(self) -> float | None:
        known = self.status == "done" and all("unaware" in cell["metrics"] for cell in self.cells)
        return fmean(cell["metrics"]["unaware"] for cell in self.cells) if known else None

    @cached_property
    def runs(self) -> dict[tuple[str, ...], list[Cell]]:
        return by(self.cells, "seed")

    @property
    def datasets(self) -> list[str]:
        return values(self.cells, "dataset")


class Difference(NamedTuple):
    gap: float
    paired: stats.Paired | None
    """None where the two cannot be paired sample by sample."""

    @property
    def is_significant(self) -> bool:
        return self.paired is not None and self.paired.p < stats.ALPHA


def difference(first: Score, second: Score) -> Difference:
    """Of two figures that are done. Over several seeds, a lead counts only as far as it holds in every one."""
    assert first.value is not None and second.value is not None
    gap, (ours, theirs) = first.value - second.value, (by(each.cells, "seed", "dataset") for each in (first, second))
    if ours.keys() != theirs.keys() or not all(cell.get("shares") for cell in (*first.cells, *second.cells)):
        return Difference(gap, None)
    tests, gaps = [], []
    for run in first.runs.values():
        pairs = [(cell, theirs[cell["at"]["seed"], cell["at"]["dataset"]][0]) for cell in run]
        tests.append(stats.paired_test([(one["shares"], other["shares"]) for one, other in pairs]))
        gaps.append(sum(one["robust"] - other["robust"] for one, other in pairs))
    weakest = max(tests)
    wins, losses = sum(test.wins for test in tests), sum(test.losses for test in tests)
    return Difference(gap, stats.Paired(1.0 if min(gaps) < 0 < max(gaps) else weakest.p, wins, losses, weakest.test))

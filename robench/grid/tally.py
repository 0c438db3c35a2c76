"""What a worker tells of its work, and the count of it for a whole run."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Protocol

from robench import progress
from robench.grid.store import Summary


class Listener(Protocol):
    def holds(self, places: Sequence[int]) -> None:
        """If the worker dies now, these cells are to blame."""

    def has(self, place: int, done: int, new: int) -> None:
        """A cell has the records of `done` samples, of which `new` were just computed."""

    def concluded(self, place: int, summary: Summary) -> None: ...


class Tally:
    def __init__(self, samples: Mapping[int, int], bar: progress.Bar) -> None:
        """`samples` is how many the bar counts of each cell."""
        self.samples, self.bar = samples, bar
        self.summaries: dict[int, Summary] = {}
        self._counted: Counter[int] = Counter()

    def holds(self, places: Sequence[int]) -> None: ...

    def has(self, place: int, done: int, new: int) -> None:
        more = max(0, min(done, self.samples.get(place, 0)) - self._counted[place])
        self._counted[place] += more
        self.bar.skip(max(0, more - new))
        self.bar.advance(min(more, new))

    def concluded(self, place: int, summary: Summary) -> None:
        self.has(place, summary["cell"]["n"], 0)
        self.summaries[place] = summary

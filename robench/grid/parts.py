"""Which of a run's work a process takes.

A portion is a fixed slice of a cell's samples. It is attacked in the same batches whoever takes it, so the records
do not depend on how a run is spread.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from robench.files import digest

if TYPE_CHECKING:
    from robench.grid.plan import Cell
    from robench.grid.settings import Suite

Work = dict[int, list[int]]
"""The numbers of portions, by their cell's place in the run."""


@dataclass(frozen=True)
class Part:
    """One of `count` parts that need no contact with each other. The workers of one part share it as they go."""

    number: int = 0
    count: int = 1
    stage: Literal["all", "training", "untrained", "trained"] = "all"
    """Only the defenses' training, or only the cells that need none, or only those that do."""

    def portions(self, cells: Sequence["Cell"]) -> Work:
        wanted = {"all": (False, True), "training": (), "untrained": (False,), "trained": (True,)}[self.stage]
        work: Work = {place: [] for place, cell in enumerate(cells) if cell.defense.needs_training in wanted}
        # Dealt out attack by attack and defense by defense, since those decide the cost.
        turns = count()
        for place in sorted(work, key=lambda place: (cells[place].attack.label, cells[place].defense.label)):
            work[place] = [number for number in range(len(cells[place].portions)) if self._has(next(turns))]
        return {place: numbers for place, numbers in work.items() if numbers}

    def trainings(self, cells: Sequence["Cell"]) -> list[list[int]]:
        """For each set of weights that is this part's to train, the places of the cells that need it."""
        needing: dict[object, list[int]] = {}
        for place, cell in enumerate(cells):
            if cell.defense.needs_training:
                needing.setdefault(cell.training, []).append(place)
        return [places for turn, places in enumerate(needing.values()) if self._has(turn)]

    def _has(self, turn: int) -> bool:
        # Each round starts at another part, or two parts and two datasets would give one part all of the harder.
        return (turn + int(digest(turn // self.count), 16)) % self.count == self.number


@dataclass(frozen=True)
class Order:
    """All that a worker is told."""

    jobs: list["Suite"]
    out: Path
    manifest: str
    run: str
    """New each time that a command is given, and the same for all its workers."""
    part: Part = field(default_factory=Part)
    worker: int = 0
    workers: int = 1
    is_replaceable: bool = False
    """Whether another worker takes this one's place if it dies."""
    lost: tuple[Sequence[int], str] = ((), "")
    """The places of the cells that this worker's predecessor died on, and how it died."""

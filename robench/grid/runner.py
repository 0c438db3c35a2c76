"""Work through a run's cells: reuse what is stored, compute what is missing, and fail only what is broken."""

import time
from collections.abc import Sequence
from itertools import groupby

import torch

from robench import progress
from robench.data.dataset import Unreadable, find_faults
from robench.errors import NotApplicable, UsageError, is_out_of_memory
from robench.grid.evaluate import Evaluation
from robench.grid.loaded import Loaded
from robench.grid.parts import Order
from robench.grid.plan import Cell
from robench.grid.publisher import Publisher
from robench.grid.store import Store
from robench.grid.tally import Listener

_SECONDS_BETWEEN_LOOKS = 0.2
_SECONDS_OF_SILENT_WAITING = 10


class Runner:
    """One worker. It passes over a portion that another process has claimed, and comes back to it later."""

    def __init__(self, cells: Sequence[Cell], order: Order, listener: Listener) -> None:
        self.cells, self.order, self.listener = cells, order, listener
        self.store, self.loaded = Store(order.out), Loaded()
        self.publisher = Publisher(cells, order, listener)
        self.waiting = order.part.portions(cells)
        self._at_stake: list[int] = []

    def run(self) -> None:
        order = self.order
        self.publisher.lost(*order.lost)
        # Training comes first where it can run side by side, as it cannot be shared out later.
        if order.part.stage == "training" or order.workers > 1:
            for places in _from_own_start(order.part.trainings(self.cells), order):
                self._train(places)
        groups, idle = self._groups(), 0
        while self.waiting:
            before = sum(map(len, self.waiting.values()))
            for places in groups:
                self._visit_defense(places)
            idle = idle + 1 if before == sum(map(len, self.waiting.values())) else 0
            if idle == _SECONDS_OF_SILENT_WAITING // _SECONDS_BETWEEN_LOOKS and order.workers == 1:
                progress.say("Waiting for another run, which is working on the cells that are left.")
            time.sleep(_SECONDS_BETWEEN_LOOKS * bool(idle))

    def _groups(self) -> list[list[int]]:
        """The cells of each defended model. Each worker starts on its own, so few of them load the same weights."""
        groups = [list(places) for _, places in groupby(self.waiting, lambda place: self.cells[place].group)]
        if self.order.workers == 1:
            return groups

        def is_baseline(places: list[int]) -> bool:
            cell = self.cells[places[0]]
            return cell.defense is cell.job.defenses[0]

        # The first defense is usually none, whose samples fall early. Left for last, it evens out the workers' ends.
        return sorted(_from_own_start(sorted(groups, key=is_baseline), self.order), key=is_baseline)

    def _train(self, places: list[int]) -> None:
        cell = self.cells[places[0]]
        try:
            with self.store.claim(self.publisher.keys[places[0]], "training") as is_mine:
                if is_mine and not self.publisher.is_concluded(places[0]):
                    self._hold(places)
                    if self.order.part.stage == "training" or not self.loaded.is_trained_elsewhere(cell):
                        self.loaded.train(cell)
        except (Exception, SystemExit) as error:
            self._give_up(places, error)
        self._hold([])

    def _visit_defense(self, places: list[int]) -> None:
        for place in places:
            if not self._is_open(place):
                continue
            try:
                if self.loaded.is_trained_elsewhere(self.cells[place]):
                    return
                self._visit_cell(place, places)
            except (Exception, SystemExit) as error:
                self._give_up(self._at_stake or [place], error)
            self._hold([])

    def _visit_cell(self, place: int, group: list[int]) -> None:
        cell, evaluation = self.cells[place], None
        for number in list(self.waiting[place]):
            with self.store.claim(self.publisher.keys[place], number) as is_mine:
                if not self._is_open(place):
                    return
                if not is_mine:
                    continue
                if not self.loaded.has_defense(cell):
                    self._hold([each for each in group if each in self.waiting])
                    self.loaded.defense(cell)
                self._hold([place])
                while not (evaluation := self._attempt(place, number, evaluation)):
                    self.loaded.halve_batch()
                self.waiting[place].remove(number)
                if evaluation.is_complete:
                    self.publisher.done(place, evaluation)
                if evaluation.is_complete or not self.waiting[place]:
                    del self.waiting[place]
                    return

    def _attempt(self, place: int, number: int, evaluation: Evaluation | None) -> Evaluation | None:
        """None if it is worth trying with half the batch. By then the error, and the tensors it held, are gone."""
        cell = self.cells[place]
        try:
            evaluation = evaluation or Evaluation(cell, self.loaded.bench(cell), self.store)
            self._compute(place, number, evaluation)
        except Exception as error:
            if is_out_of_memory(error):
                if self.loaded.defense(cell).batch_size > 1:
                    return None
                error.add_note("Smaller batches did not help.")
            raise
        return evaluation

    def _compute(self, place: int, number: int, evaluation: Evaluation) -> None:
        evaluation.take_stored()
        self.listener.has(place, len(evaluation.done), 0)
        # Noted before the work too, so that a full disk is found at once.
        self.publisher.note(place, evaluation)
        for new in evaluation.compute(self.cells[place].portions[number]):
            evaluation.take_stored()  # whoever stores a cell's last shard must see all the others
            self.listener.has(place, len(evaluation.done), new)
            self.publisher.note(place, evaluation)

    def _is_open(self, place: int) -> bool:
        if place in self.waiting and self.publisher.is_concluded(place):
            del self.waiting[place]
        return place in self.waiting

    def _hold(self, places: list[int]) -> None:
        self._at_stake = places
        self.listener.holds(places)

    def _give_up(self, places: list[int], error: BaseException) -> None:
        cell = self.cells[places[0]]
        if isinstance(error, Unreadable):  # damaged inside, where the quick look does not see; there may be more
            everyone = [sample for data in (cell.data, cell.job.train_data) if data for sample in data.dataset.samples]
            raise Unreadable(faults) if (faults := find_faults(everyone)) else error
        if isinstance(error, UsageError):
            raise error
        subject = self.loaded.subject if self.loaded.has_defense(cell) else None
        for place in places:
            if not self.publisher.is_concluded(place):
                self.publisher.failed(place, subject.defended if subject else self.loaded.plain, error)
            self.waiting.pop(place, None)
        if not isinstance(error, NotApplicable):
            self.loaded.drop_defense()  # the attack may have left the model changed
            if self.order.is_replaceable and cell.job.device.type == "cuda":
                torch.cuda.synchronize()  # raises if the fault has spoilt the GPU for this process, which then ends


def _from_own_start(items: list[list[int]], order: Order) -> list[list[int]]:
    start = len(items) * order.worker // order.workers
    return items[start:] + items[:start]

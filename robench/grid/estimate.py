"""The time that cells would take, from short rehearsals of a few of them."""

import math
import random
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, TypeVar

import torch

from robench import progress
from robench.data import Captions, Questions
from robench.errors import NotApplicable, UsageError, describe
from robench.grid.choices import Choice
from robench.grid.evaluate import Evaluation
from robench.grid.loaded import Loaded
from robench.grid.plan import Cell
from robench.grid.store import Store
from robench.grid.trained import cached_weights, recipe_of, train, training_key
from robench.rehearsal import OutOfTime, Rehearsal, rehearse
from robench.training.validation import hold_out

K = TypeVar("K")

_LIMIT = 30.0  # seconds, for one rehearsal
_SPARE_SECONDS = 1.0  # for rehearsals beyond the necessary ones
_LONG_ENOUGH = 0.3  # seconds, for a rehearsal to be taken at its word
_EMBEDDING_SECONDS = 3.0
# Of the samples that a trained defense gets right, about this share stands at its own epsilon: half on CLIP, and
# three quarters on the demo. Those take nearly all of an attack's time.
_STANDING = 0.65


class Cost(NamedTuple):
    total: float
    longest: float
    """Of its training and its largest portion, which no other worker can help with."""


class _Rate(NamedTuple):
    per_sample: float
    setup: float
    """For each defense on each dataset."""


class Estimator:
    def __init__(self) -> None:
        self.loaded, self.loading = Loaded(), 0.0
        self.problems: list[str] = []

    def costs(self, work: Mapping[int, tuple[Cell, Sequence[int]]]) -> dict[int, Cost | None]:
        """From each cell and the sizes of its missing portions."""
        costs: dict[int, Cost | None] = dict.fromkeys(work, Cost(0, 0))
        by_model: dict[str, dict[int, Cell]] = defaultdict(dict)
        for place, (cell, missing) in work.items():
            if missing:
                by_model[cell.job.model.label][place] = cell
        for cells in by_model.values():
            costs |= self._costs_on_one_model(cells, {place: work[place][1] for place in cells})
        return costs

    def _costs_on_one_model(
        self, cells: dict[int, Cell], missing: Mapping[int, Sequence[int]]
    ) -> dict[int, Cost | None]:
        started = time.perf_counter()
        try:
            base = self.loaded.model(next(iter(cells.values())).job).base
        except UsageError as error:
            self.problems.append(str(error))
            return dict.fromkeys(cells)
        self.loading += time.perf_counter() - started

        first = {cell.training: cell for cell in reversed(cells.values()) if cell.defense.needs_training}
        untrained = {
            training: cell
            for training, cell in first.items()
            if not cached_weights(training_key(base, cell.defense.layers[-1], cell.job)).exists()
        }
        trainings = _sampled(untrained, _TRAININGS, partial(self._measure, self._training))
        # In place of weights that do not exist yet, the pretrained ones meet a budget too small to break a sample.
        stand_ins = {place: _stand_in(cell) if cell.training in untrained else cell for place, cell in cells.items()}
        rates = _sampled(stand_ins, _ATTACKS, partial(self._measure, self._attack))

        costs: dict[int, Cost | None] = {}
        paid: set[object] = set()
        for place, cell in cells.items():
            attack, training = rates[place], trainings.get(cell.training, _Rate(0, 0))
            if not (attack and training):
                costs[place] = None
                continue
            rate = attack.per_sample * (_STANDING if cell.training in untrained else 1)
            once = {cell.training: training.setup, (cell.group, id(cell.data)): attack.setup}
            first_costs = sum(seconds for what, seconds in once.items() if what not in paid)
            costs[place] = Cost(
                first_costs + rate * sum(missing[place]), sum(once.values()) + rate * max(missing[place])
            )
            paid |= once.keys()
        return costs

    def _measure(self, how: Callable[[Cell, Rehearsal, Path], _Rate], cell: Cell) -> _Rate | None:
        what = f"Training {cell.defense.label}" if how == self._training else cell.attack.label
        try:
            with tempfile.TemporaryDirectory() as scratch, progress.silence(), rehearse(_LIMIT) as rehearsal:
                return how(cell, rehearsal, Path(scratch))
        except NotApplicable:
            return _Rate(0, 0)
        except OutOfTime:
            self.problems.append(f"{what} is too slow to measure in {_LIMIT:g} s.")
        except (Exception, SystemExit) as error:
            self.problems.append(f"{what} failed in its rehearsal on {cell.job.model.label}. {describe(error)}")
        self.loaded.drop_defense()
        return None

    def _training(self, cell: Cell, rehearsal: Rehearsal, scratch: Path) -> _Rate:
        job, defense, started = cell.job, cell.defense.layers[-1], rehearsal.now()
        assert job.train_data
        lessons = hold_out(job.train_data.lessons, recipe_of(defense, job), job.seed)
        train(self.loaded.model(job).model, defense, job, *lessons, scratch / "weights")
        return _Rate(0, rehearsal.now() - started)

    def _attack(self, cell: Cell, rehearsal: Rehearsal, scratch: Path) -> _Rate:
        # Compiling would take longer than all the rest.
        cell = replace(cell, job=replace(cell.job, settings=cell.job.settings.model_copy(update={"compile": False})))
        started = rehearsal.now()
        cell = self._with_few_others(cell, rehearsal)
        evaluation = Evaluation(cell, self.loaded.bench(cell), Store(scratch))
        setup, count = rehearsal.now() - started, 2
        while True:
            samples = cell.portions[0][: min(count, cell.job.portion(len(cell.data.samples)))]
            started, skipped = rehearsal.now(), rehearsal.skipped
            loading = cell.job.language.seconds
            list(evaluation.shards(samples))
            seconds = rehearsal.now() - started - (cell.job.language.seconds - loading)
            self.loading += cell.job.language.seconds - loading
            # The first try also warms up, and two samples say little of how many stand.
            patience = _LONG_ENOUGH if count > 2 else _LIMIT / 20
            if len(samples) < count or seconds - (rehearsal.skipped - skipped) > patience:
                return _Rate(seconds / len(samples), setup)
            count *= 8

    def _with_few_others(self, cell: Cell, rehearsal: Rehearsal) -> Cell:
        """A gallery, or the questions that an answer head learns from, cut to what can be embedded in seconds."""
        dataset = cell.data.dataset
        if cell.data.generates or not isinstance(dataset, Captions | Questions):
            return cell
        subject, started = self.loaded.defense(cell), rehearsal.now()
        with torch.no_grad():
            subject.side.exact_embeddings(subject.noise.repeat(8, 1, 1, 1))
        each = (rehearsal.now() - started) / 16
        count, taken = max(16, int(_EMBEDDING_SECONDS / each)), cell.data.samples
        fewer: Captions | Questions
        if isinstance(dataset, Questions):
            whole, fewer = len(dataset.train), replace(dataset, train=dataset.train[:count])
        else:
            whole, taken = len(dataset.samples), taken[:count]
            fewer = replace(dataset, samples=dataset.take(count, cell.job.seed))
        if whole <= count:
            return cell
        rehearsal.skipped += each * (whole - count)
        return replace(cell, data=replace(cell.data, dataset=fewer, samples=taken))


# Ever finer ways to tell cells apart. One of each kind in the first way is always rehearsed.
_Kinds = Sequence[Callable[[Cell], Hashable]]
_ATTACKS: _Kinds = (
    lambda cell: (cell.defense.name, cell.attack.name, cell.data.task),
    lambda cell: (cell.defense.name, cell.attack.label, cell.data.task),
    lambda cell: (cell.defense.label, cell.attack.label, cell.data.label, cell.budget),
)
_TRAININGS: _Kinds = (lambda cell: cell.defense.layers[-1].name, lambda cell: cell.defense.layers[-1].label)


def _sampled(cells: Mapping[K, Cell], kinds: _Kinds, measure: Callable[[Cell], _Rate | None]) -> dict[K, _Rate | None]:
    """Each cell gets the mean of the measured cells that are most like it."""
    measured: list[dict[Hashable, list[_Rate | None]]] = [defaultdict(list) for _ in kinds]
    # Of the first seed where there is a choice, since cells of one seed share their defended model.
    mixed = sorted(random.Random(0).sample(list(cells.values()), len(cells)), key=lambda cell: -cell.job.seed)
    deadline = math.inf
    for level, kind in enumerate(kinds):
        new = {kind(cell): cell for cell in mixed if kind(cell) not in measured[level]}
        for cell in new.values() if level else sorted(new.values(), key=lambda cell: cell.defense.label):
            if time.monotonic() < deadline:
                rate = measure(cell)
                for found, own in zip(measured, kinds, strict=True):
                    found[own(cell)].append(rate)
        deadline = min(deadline, time.monotonic() + _SPARE_SECONDS)

    def nearest(cell: Cell) -> _Rate | None:
        rates = next(
            found[own(cell)] for found, own in zip(measured[::-1], kinds[::-1], strict=True) if own(cell) in found
        )
        return _Rate(*map(fmean, zip(*known, strict=True))) if (known := [rate for rate in rates if rate]) else None

    return {key: nearest(cell) for key, cell in cells.items()}


def _stand_in(cell: Cell) -> Cell:
    return replace(
        cell, defense=_without_training(cell.defense), budget=replace(cell.budget, eps=cell.budget.eps / 1000)
    )


def _without_training(defense: Choice) -> Choice:
    return replace(defense, base=_without_training(defense.base)) if defense.base else _PRETRAINED


_PRETRAINED = Choice("pretrained", lambda model: model, {}, {})

"""What a worker keeps in memory from one cell to the next: a model, a defense on it, and a dataset's task."""

import gc
from collections.abc import Callable
from contextlib import suppress
from functools import cache

import torch

from robench import progress
from robench.data.images import ImageLoader
from robench.errors import CellError
from robench.grid.bench import Bench
from robench.grid.defended import Defended, defend, load_model
from robench.grid.plan import Cell, Job
from robench.grid.subject import Subject, fitting_batch_size
from robench.grid.trained import cached_weights, trained_weights, training_key, with_checkpoint
from robench.locks import is_locked, lock_of


class Loaded:
    def __init__(self) -> None:
        self.plain: Defended | None = None
        self.subject: Subject | None = None
        self._bench: Bench | None = None
        self._model = ""
        self._group: object = None

    def model(self, job: Job) -> Defended:
        if not self.plain or self._model != job.model.label:
            self.drop_defense()
            self.plain = None  # its memory is free before the next one loads
            self.plain, self._model = load_model(job), job.model.label
            self._loader: Callable[..., ImageLoader] = cache(ImageLoader)
            self._batch_size = job.settings.batch_size or fitting_batch_size(self.plain.model, job)
            # A file that does not fit should stop the run before hours are spent on the other defenses.
            for defense in job.defenses[1:]:
                if source := defense.layers[-1].recipe.get("checkpoint"):
                    with suppress(CellError):  # that is for its cells to report
                        with_checkpoint(source, self.plain.model, defense.layers[-1])
        return self.plain

    def has_defense(self, cell: Cell) -> bool:
        return bool(self.subject) and self._group == cell.group

    def defense(self, cell: Cell) -> Subject:
        if not (self.subject and self.has_defense(cell)):
            self.drop_defense()
            defended = defend(self.model(cell.job), cell.defense, cell.job)
            self.subject, self._group = Subject(defended, cell.job, batch_size=self._batch_size), cell.group
        return self.subject

    def bench(self, cell: Cell) -> Bench:
        subject = self.defense(cell)
        if not self._bench or self._bench.data is not cell.data:
            self._bench, framed = None, subject.framed(cell.data.framing)
            self._bench = Bench(framed, cell.data, self._loader(framed.model.resize, framed.device, framed.dtype))
        return self._bench

    def drop_defense(self) -> None:
        self.subject = self._bench = None

    def halve_batch(self) -> None:
        """Until the next defense, or the next cell that fails."""
        assert self.subject
        defended, job, size = self.subject.defended, self.subject.job, self.subject.batch_size // 2
        progress.say(f"Out of memory. Going on with batches of {size}.")
        self.drop_defense()
        gc.collect()
        torch.cuda.empty_cache()
        self.subject = Subject(defended, job, batch_size=size)

    def train(self, cell: Cell) -> None:
        plain = self.model(cell.job)
        trained_weights(plain.model, plain.base, cell.defense.layers[-1], cell.job)

    def is_trained_elsewhere(self, cell: Cell) -> bool:
        """Whether another process is training the weights that this cell needs."""
        if not cell.defense.needs_training or self.has_defense(cell):
            return False
        key = training_key(self.model(cell.job).base, cell.defense.layers[-1], cell.job)
        return is_locked(lock_of(cached_weights(key)))

"""Run a cell's attack on one model, and measure what comes back."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from robench import progress
from robench.data import Sample
from robench.data.dataset import sample_keys
from robench.errors import CellError, NotApplicable, describe, is_out_of_memory
from robench.files import digest
from robench.grid.bench import Bench
from robench.grid.plan import Cell
from robench.models import Embedder
from robench.models.fast import FastTower
from robench.search import Batch, Outcome, Seeds
from robench.search.seeds import seeded
from robench.tasks import judge
from robench.tasks.pairs import Paired

_SPARE = "spare:"


class Attacked(NamedTuple):
    outcome: Outcome
    sizes: list[float]
    texts: list[list[dict[str, Any]]]
    flags: list[str]
    path: str
    seconds: float


def measure(
    outcome: Outcome, samples: list[Sample], clean: Tensor, cell: Cell, target: Bench
) -> tuple[list[float], list[list[dict[str, Any]]]]:
    """The size of each perturbation and each text's edits, if all are legal."""
    sizes = judge.measure(outcome.images, clean, cell.budget).tolist()
    if "text" in cell.attack.edits:
        return sizes, judge.measure_texts(outcome.texts, list(map(target.task.texts, samples)), cell.budget.words)
    if outcome.texts is not None:
        raise CellError('The attack returned texts. Mark it with @edits("text") or @edits("image", "text").')
    return sizes, []


class Attacker:
    """The attack queries `source`, and its result will be judged on `target`."""

    def __init__(self, cell: Cell, source: Bench, target: Bench) -> None:
        self.cell, self.source, self.target, self.language = cell, source, target, cell.job.language
        self._fits: dict[tuple[str, int], Any] = {}
        self._fingerprints: dict[str, str | None] = {}
        self.language.used.clear()

    def uses(self) -> dict[str, str | None]:
        """What the attack has drawn on besides the model and its own samples, with a hash of each."""
        names = [*sorted(self.language.used), *(f"{_SPARE}{count}" for _, count in self._fits)]
        return {name: self.fingerprint(name) for name in names}

    def fingerprint(self, name: str) -> str | None:
        if name not in self._fingerprints:
            if name.startswith(_SPARE):
                spare = self.cell.data.spare(int(name.removeprefix(_SPARE)), self.target.seed)
                self._fingerprints[name] = digest(sample_keys(spare)) if spare else None
            else:
                self._fingerprints[name] = self.language.load(name).fingerprint
        return self._fingerprints[name]

    def __call__(self, samples: list[Sample], images: Tensor) -> Attacked:
        """Where the fast path itself may be at fault, take one step back from it and try again."""
        subject = self.source.subject
        fast = subject.fast
        while True:
            try:
                return self._attempt(fast, samples, images)
            except (CellError, RuntimeError) as error:
                tower = fast.tower
                if not isinstance(tower, FastTower) or isinstance(error, NotApplicable) or is_out_of_memory(error):
                    raise
                if isinstance(error, RuntimeError) and tower.compiled and not self.cell.job.settings.compile:
                    progress.say(f"Going on without torch.compile. {describe(error).splitlines()[0]}")
                    tower.stay_eager()
                elif isinstance(error, CellError) and tower.is_half:
                    fast = subject.model  # float16 may have overflowed
                else:
                    raise

    def _attempt(self, fast: Embedder, samples: list[Sample], images: Tensor) -> Attacked:
        cell, watch = self.cell, judge.Watch()
        objective, batch, seeds = self.brief(fast, samples, images, watch)
        started, loading = time.perf_counter(), self.language.seconds
        with seeded(seeds.values[0], images.device), torch.enable_grad():
            result = cell.attack(objective, batch, cell.budget, seeds)
        outcome = result if isinstance(result, Outcome) else Outcome(result)
        sizes, texts = measure(outcome, samples, images, cell, self.target)  # which waits for the device
        seconds = time.perf_counter() - started - (self.language.seconds - loading)
        return Attacked(
            outcome, sizes, texts, watch.flags(), self._path(fast if watch.used_fast_path else None), seconds
        )

    def brief(
        self, fast: Embedder, samples: list[Sample], images: Tensor, watch: judge.Watch
    ) -> tuple[Any, Batch, Seeds]:
        """What an attack is given."""
        task, edits_text = self.source.task, "text" in self.cell.attack.edits
        objective, labels = task.objective(samples, edits_text, images.device)
        objective = objective.on(fast)
        if "image" in self.cell.attack.edits and (backward := self.source.gradients.backward):
            objective = objective.through(backward(watch.note_mending))
        if self.source.traits.is_random:
            objective = objective.averaged()
        if self.cell.attack.surrogate or self.cell.data.gallery == "attacked":
            objective = objective.exhaustive()  # the judge asks another model, or about another gallery
        elif self.source is not self.target:
            objective = objective.patient()
        if isinstance(objective, Paired):
            objective.language = self.language
            objective.fitted = lambda fit, count: self._fitted(fit, count, fast, watch)
        # The attack gets a copy, so that it cannot move the images that it is measured against.
        batch = Batch(images.clone(), labels, texts=list(map(task.texts, samples)) if edits_text else ())
        return judge.Watched(objective, watch), batch, self.target.seeds(samples, images.device)

    def _fitted(self, fit: Callable[..., Any], count: int, fast: Embedder, watch: judge.Watch) -> Any:
        if (key := (fit.__qualname__, count)) not in self._fits:
            if not (spare := self.cell.data.spare(count, self.target.seed)):
                raise NotApplicable(
                    f"This attack is fitted on {count} samples that are not evaluated, and the dataset has too few "
                    "left. Lower -n."
                )
            samples, images = self.source.with_something_to_lose(spare)
            if not samples:
                raise CellError(f"The model is wrong on all {count} samples that the attack was to be fitted on.")
            objective, batch, seeds = self.brief(fast, samples, images, watch)
            with seeded(seeds.values[0], images.device):
                self._fits[key] = fit(objective, batch, seeds)
        return self._fits[key]

    def _path(self, fast: Embedder | None) -> str:
        precision, tower = self.source.subject.precision, fast and fast.tower
        if not isinstance(tower, FastTower):
            return "plain-fp64" if precision == "fp64" else "plain-fp32"
        return f"fast-{precision}" + ("-compiled" if tower.compiled else "")

"""A defense against the contract. A trained one takes a few steps, which says nothing of its robustness."""

import tempfile
from functools import cached_property
from pathlib import Path

import torch

from robench.checks.contract.trial import NotRun, answers, bench_of, planned
from robench.errors import CellError
from robench.grid.adversary import Adversary
from robench.grid.defended import load_model
from robench.grid.trained import train
from robench.models.surrogate import Surrogate
from robench.options import Spec
from robench.plugins import Registry
from robench.search.seeds import seeded
from robench.tasks import judge
from robench.tasks.traits import Traits


class DefenseTrial:
    def __init__(self, spec: Spec, registry: Registry) -> None:
        self.cell = planned(registry, defense={spec.name: spec.options})
        self.label = self.cell.defense.label

    def checks(self) -> list[dict[str, str]]:
        return answers(
            {
                "runs": self._runs,
                "input unchanged": self._leaves_input,
                "seeds respected": self._respects_seeds,
                "samples independent": self._is_independent,
                "gradients present": self._has_gradients,
                "budget kept": self._keeps_budget,
            }
        )

    def _runs(self) -> str:
        self.bench = bench_of(self.cell)
        self.images = self.bench.load(self.cell.data.samples)
        with seeded(0, self.images.device):
            judge.embed(self.bench.subject.side, self.images, None)
        steps = self.bench.subject.defended.training.get("steps") if self.cell.defense.needs_training else None
        return f"It trained for {steps} steps, and gives finite embeddings." if steps else "It gives finite embeddings."

    def _leaves_input(self) -> str:
        given = self.images.clone()
        with torch.no_grad(), seeded(0, given.device):
            self.bench.subject.model.encode_image(given)
        if not torch.equal(given, self.images):
            raise CellError("It changed its images in place. Work on a clone.")
        return "The images are as they were."

    def _respects_seeds(self) -> str:
        if isinstance(traits := self._traits, CellError) and "batch-dependent" not in traits.flags:
            raise traits
        if self._build() != self._build():
            raise CellError(
                "With the same seed it gave other weights. Draw from `seeds` or from torch's global generator."
            )
        is_random = isinstance(traits, Traits) and traits.is_random
        return (
            "The same seed gives the same weights and answers." + " It is random, and will be flagged so." * is_random
        )

    def _is_independent(self) -> str:
        if isinstance(traits := self._traits, CellError):
            raise traits if "batch-dependent" in traits.flags else NotRun("It needs answers that can be repeated.")
        return "An image gets the same answer alone and in a batch."

    def _has_gradients(self) -> str:
        if isinstance(self._traits, CellError):
            raise NotRun("It needs answers that can be repeated, whatever the batch.")
        if self.bench.gradients.is_surrogate:
            raise CellError(
                "Its gradient is missing or misleads, so its cells would be flagged no-gradient. Give the step that "
                "blocks it a smooth stand-in: model.with_input(step, surrogate=smooth_step)."
            )
        has_own = any(isinstance(each, Surrogate) for each in self.bench.subject.model.modules())
        return f"Its {'surrogate gradient' if has_own else 'gradient'} foretells how its embeddings move."

    def _keeps_budget(self) -> str:
        if isinstance(self._traits, CellError):
            raise NotRun("It needs answers that can be repeated, whatever the batch.")
        samples, images = self.bench.with_something_to_lose(self.cell.data.samples)
        if not samples:
            raise CellError(f"It is wrong on all {len(self.images)} clean images, so there was nothing to attack.")
        adversary = Adversary(self.cell, self.bench)
        flags = sorted({*adversary.flags, *adversary(samples, images).worst.flags})
        return f"{self.cell.attack.label} through it gave legal images." + f" Flags: {', '.join(flags)}." * bool(flags)

    @cached_property
    def _traits(self) -> Traits | CellError:
        try:
            return self.bench.traits
        except CellError as error:
            return error

    def _build(self) -> str:
        """The hash of its weights, made anew and past the cache."""
        defense, job = self.cell.defense.layers[-1], self.cell.job
        if not (defense.needs_training and job.train_data):
            return bench_of(self.cell).subject.defended.fingerprint
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder) / "weights.safetensors"
            return train(load_model(job).model, defense, job, job.train_data.lessons, [], file)[0].fingerprint()

"""Settings -> the work of a run. All input that can be checked without loading a model is checked here."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Literal

import torch

from robench.data import Questions, Sample
from robench.errors import UsageError
from robench.grid.choices import Choice, choose_attack, choose_dataset, choose_model
from robench.grid.data import Data, Shelf, read, to_evaluate
from robench.grid.defenses import choose_defense, with_weights
from robench.grid.settings import DEMO, Settings, Suite, complete
from robench.models.language import Language
from robench.options import Spec
from robench.plugins import Registry
from robench.search import Budget, Words
from robench.tasks.classification import Classification
from robench.training.team import default_device

_DEMO_LANGUAGE = Path(__file__).parents[1] / "demo" / "language"
# Enough samples wait behind a batch to refill it, and few enough that an interruption loses little.
BATCHES_PER_SHARD = 4


@dataclass(frozen=True)
class Job:
    """All that a run does with one model."""

    settings: Suite
    model: Choice
    device: torch.device
    defenses: list[Choice]
    train_data: Data | None
    data: list[Data]
    attacks: list[tuple[Choice, Budget]]
    language: Language

    @property
    def seed(self) -> int:
        return self.settings.seed[0]

    @property
    def precision(self) -> str:
        return self.settings.precision or ("fp16" if self.device.type == "cuda" else "fp32")

    def portion(self, samples: int) -> int:
        """How many of a cell's samples go to one worker. It must not depend on what only a worker finds out."""
        if self.settings.batch_size:
            return BATCHES_PER_SHARD * self.settings.batch_size
        if self.model.generates:
            return 16
        # Larger ones keep the batch fuller, and smaller ones share out better.
        return 512 if self.device.type != "cpu" else 256 if samples > 512 else 128

    def cells(self) -> Iterator["Cell"]:
        for defense, data, (attack, budget) in product(self.defenses, self.data, self.attacks):
            job = replace(self, train_data=data.training_questions) if _trains_on(defense, data) else self
            yield Cell(job, defense, data, attack, budget)


@dataclass(frozen=True)
class Cell:
    job: Job
    defense: Choice
    data: Data
    attack: Choice
    budget: Budget
    route: Literal["both", "direct", "transfer"] = "both"
    """An audit tries apart the attack through the defense, and the one on the model without it."""

    @cached_property
    def portions(self) -> list[list[Sample]]:
        samples = self.data.samples
        size = len(samples) if self.data.gallery == "attacked" else self.job.portion(len(samples))
        return [samples[start : start + size] for start in range(0, len(samples), size)]

    @property
    def group(self) -> object:
        """Cells that agree in this share a defended model."""
        return self.job.model.label, self.job.seed, self.defense.label, id(self.job.train_data)

    @property
    def training(self) -> object:
        """Cells that agree in this need the same trained weights."""
        return self.job.model.label, self.job.seed, self.defense.layers[-1].label, id(self.job.train_data)

    @property
    def threat(self) -> str:
        """What the attack may change, in words."""
        text = self.data.task.edited
        if self.data.task is Classification:
            protected = self.job.settings.class_name == "protected"
            text += ", with class names " + ("protected" if protected else "open to a typo in each word")
        return " and ".join({"image": "the image", "text": text}[modality] for modality in sorted(self.attack.edits))


def plan(settings: Settings, *, evaluate: bool = True) -> list[Job]:
    registry = Registry(settings.plugin)
    return make_jobs(complete(settings, registry), registry, evaluate)


def make_jobs(
    suites: Iterable[Suite], registry: Registry, evaluate: bool = True, weights: Path | None = None
) -> list[Job]:
    """One for each model and seed. `weights` stand in for the training of their defenses."""
    shelf = Shelf()
    return [_make_job(settings, registry, shelf, evaluate, weights) for settings in suites]


def _make_job(settings: Suite, registry: Registry, shelf: Shelf, evaluate: bool, weights: Path | None) -> Job:
    (model,) = _distinct(settings.model, lambda spec: choose_model(spec, registry))
    defenses = _distinct(settings.defense, lambda spec: choose_defense(spec, registry, settings))
    if weights:
        defenses = [with_weights(defense, weights) for defense in defenses]
    choices = _distinct(settings.attack, lambda spec: choose_attack(spec, registry, settings))
    attacks = [(attack, budget) for attack in choices for budget in _budgets(attack, settings)]

    data = []
    if evaluate:
        if not settings.dataset:
            raise UsageError(f"Name what to evaluate {model.name} on: --dataset PATH, with a folder for each class.")
        sets = _distinct(settings.dataset, lambda spec: choose_dataset(spec, registry, settings))
        for choice, dataset in zip(sets, shelf.read_all(sets), strict=True):
            data += to_evaluate(choice, dataset, settings, model.generates)

    untrained = [
        defense
        for defense in defenses
        if defense.needs_training and not (data and all(_trains_on(defense, each) for each in data))
    ]
    sources = settings.train_dataset
    if not evaluate and settings.dataset != sources and any(defense.answers for defense in untrained):
        # A suite's questions are what a run of that suite would train it on.
        asks = [spec for spec in settings.dataset if _holds_questions(spec, registry, settings)]
        sources = asks or sources
    if untrained and not sources:
        name = untrained[0].layers[-1].name
        how = f"--train-dataset PATH, or its weights with {name}:checkpoint=FILE" if evaluate else "--dataset PATH"
        raise UsageError(f"{name} has to be trained for {model.name}. Name a training set with {how}.")
    train_data = None
    if untrained:
        if len(sources) > 1:
            raise UsageError("Name one training set.")
        takes_questions = model.generates or all(defense.layers[-1].answers for defense in untrained)
        train_data = shelf.to_train_on(
            choose_dataset(sources[0], registry, settings, training=True), settings, takes_questions
        )
    device = _device(settings)
    names = {
        role: str(_DEMO_LANGUAGE) if name == DEMO else os.path.expanduser(name)  # noqa: PTH111
        for role, name in settings.language_models().items()
    }
    return Job(settings, model, device, defenses, train_data, data, attacks, Language(names, device))


def _budgets(attack: Choice, settings: Suite) -> list[Budget]:
    """An attack gets no budget for what it does not edit, and so no more cells."""
    words = list(dict.fromkeys(map(Words.parse, settings.words)))
    if "image" in attack.edits and not settings.eps:
        raise UsageError(f"There is no default epsilon in the {settings.norm} norm. Give one with --eps.")
    sizes = product(
        settings.epsilons() if "image" in attack.edits else [0.0], words if "text" in attack.edits else [Words()]
    )
    return [Budget(settings.norm, *size) for size in sizes]


def _trains_on(defense: Choice, data: Data) -> bool:
    return defense.needs_training and defense.layers[-1].answers and isinstance(data.dataset, Questions)


def _holds_questions(spec: Spec, registry: Registry, settings: Suite) -> bool:
    return isinstance(read(choose_dataset(spec, registry, settings)), Questions)


def _distinct(specs: list[Spec], choose: Callable[[Spec], Choice]) -> list[Choice]:
    choices = (replace(choose(spec), spec=spec) for spec in specs)
    return list({(choice.label, choice.location): choice for choice in choices}.values())


def _device(settings: Suite) -> torch.device:
    name = settings.device or default_device()
    try:
        # A process that only launches workers must not take a GPU's memory, and may have no GPU.
        return torch.device(name) if settings.devices or settings.slurm else torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        hint = " For several, write --devices." * ("," in name)
        raise UsageError(f"The device '{name}' cannot be used: {str(error).splitlines()[0]}{hint}") from None

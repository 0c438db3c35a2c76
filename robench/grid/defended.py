"""Apply a defense to a model, training it first if it has to be."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from robench import progress
from robench.errors import UsageError, describe
from robench.files import cache_dir, digest
from robench.grid.choices import Choice
from robench.grid.plan import Job
from robench.models import Embedder
from robench.sources import source_digest
from robench.training.checkpoints import load_checkpoint, save_checkpoint
from robench.training.contract import Recipe
from robench.training.loop import count_steps, fit


@dataclass(frozen=True)
class Defended:
    model: Embedder
    identity: str
    """A hash of the weights, and of the code and options that surround them."""
    training: dict[str, Any] = field(default_factory=dict)
    """How the weights were trained, where that is known."""


def load_model(job: Job) -> Embedder:
    try:
        return _ready(job.model(), job)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"The model {job.model.label} does not load. {describe(error)}") from error


def defend(base: Embedder, defense: Choice, job: Job) -> Defended:
    # Each defense gets a copy, so one that changes the model in place cannot reach another's cells.
    model = base.clone()
    if not defense.recipe:
        with torch.random.fork_rng():
            torch.manual_seed(job.settings.seed)  # for a defense that builds something random, once
            model = _ready(defense(model), job)
        return Defended(model, digest([model.fingerprint(), defense.identity()]))
    training = load_checkpoint(defense.recipe.get("checkpoint") or trained_weights(base, defense, job), model)
    return Defended(model, model.fingerprint(), training)


def trained_weights(base: Embedder, defense: Choice, job: Job) -> Path:
    """The cached checkpoint of a defense, trained now if there is none."""
    data, seed, recipe = job.train_data, job.settings.seed, Recipe(**defense.recipe)
    assert data is not None  # planning has checked
    shaped_by = {
        "model": base.fingerprint(),
        "defense": defense.identity(),
        "recipe": defense.all_options,
        "data": [list(data.dataset.classes), data.templates, sorted(data.keys.values())],
        "seed": seed,
        "code": source_digest(fit),
    }
    path = cache_dir() / "trained" / f"{digest(shaped_by)}.safetensors"
    if path.exists():
        try:
            load_checkpoint(path, base.clone())
        except UsageError:
            progress.say(f"The cached weights of {defense.label} are damaged.")
        else:
            return path

    path.parent.mkdir(parents=True, exist_ok=True)  # before the work, in case it cannot be made
    steps = count_steps(recipe, data.dataset)
    progress.say(f"Training {defense.label} on {data.choice.label} for {steps} steps.")
    about = {
        "model": job.model.label,
        "defense": defense.name,
        "options": defense.all_options,
        "dataset": data.choice.label,
        "images": len(data.samples),
        "steps": steps,
        "seed": seed,
    }
    save_checkpoint(path, fit(base, defense, recipe, data.dataset, seed), about)
    return path


def _ready(model: object, job: Job) -> Embedder:
    if not isinstance(model, Embedder):
        raise TypeError(f"It must return a robench.models.Embedder, not {type(model).__name__}.")
    return model.to(job.device).eval().requires_grad_(False)

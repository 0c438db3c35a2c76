"""Apply a defense to a model, training it first if it has to be."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from robench import progress
from robench.errors import CellError, UsageError, as_bad_input
from robench.files import cache_dir, digest
from robench.grid.choices import Choice
from robench.grid.plan import Job
from robench.models import Embedder
from robench.search.seeds import seeded
from robench.sources import source_digest
from robench.training.checkpoints import load_checkpoint, save_checkpoint
from robench.training.contract import Recipe
from robench.training.loop import count_steps, fit


@dataclass(frozen=True)
class Defended:
    """A model with a defense, or before any."""

    model: Embedder
    base: str
    """A hash of the model before the defense: its weights, and the code and options that made it."""
    base_logit_scale: float
    identity: str | None = None
    """A hash like `base`, after the defense."""
    training: dict[str, Any] = field(default_factory=dict)
    """How the weights were trained, where that is known."""


def load_model(job: Job) -> Defended:
    with as_bad_input(f"The model {job.model.label} does not load."):
        model = _ready(job.model(), job)
    return Defended(model, _base(model, job), model.logit_scale)


def defend(plain: Defended, defense: Choice, job: Job) -> Defended:
    # Each defense gets a copy, so one that changes the model in place cannot reach another's cells.
    model, training = plain.model.clone(), {}
    if defense.recipe:
        training = load_checkpoint(defense.recipe.get("checkpoint") or trained_weights(plain, defense, job), model)
    else:
        with seeded(job.settings.seed, job.device):
            try:
                model = _ready(defense(model), job)
            finally:
                if _base(plain.model, job) != plain.base:
                    raise UsageError(
                        f"{defense.label} changed the text tower, which all defenses share. "
                        "Change a copy.deepcopy of model.text, and return model.with_text(it)."
                    )
    # A trained defense is its weights, however they were come by.
    identity = digest([plain.base, model.fingerprint(), None if defense.recipe else defense.identity])
    return Defended(model, plain.base, plain.base_logit_scale, identity, training)


def trained_weights(plain: Defended, defense: Choice, job: Job) -> Path:
    """The cached checkpoint of a defense, trained now if there is none."""
    data, seed, recipe = job.train_data, job.settings.seed, Recipe(**defense.recipe)
    assert data is not None  # planning has checked
    shaped_by = {
        "model": plain.base,
        "defense": defense.identity,
        "recipe": defense.all_options,
        "data": data.fingerprint,
        "seed": seed,
        "code": source_digest(fit),
    }
    path = cache_dir() / "trained" / f"{digest(shaped_by)}.safetensors"
    if path.exists():
        try:
            load_checkpoint(path, plain.model.clone())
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
    save_checkpoint(path, fit(plain.model, defense, recipe, data.dataset, seed), about)
    return path


def _base(model: Embedder, job: Job) -> str:
    return digest([model.fingerprint(), job.model.identity])


def _ready(model: object, job: Job) -> Embedder:
    if not isinstance(model, Embedder):
        raise CellError(f"A model or defense must return an Embedder, not {type(model).__name__}.")
    return model.to(job.device).eval().requires_grad_(False)

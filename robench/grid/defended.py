"""Apply a defense to a model, training it first if it has to be."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from open_clip.constants import IMAGENET_MEAN, IMAGENET_STD

from robench.errors import CellError, UsageError, as_bad_input
from robench.files import digest
from robench.grid.choices import Choice
from robench.grid.plan import Job
from robench.grid.trained import trained_weights, with_checkpoint
from robench.models import Embedder
from robench.models.vit import is_patched
from robench.search.seeds import seeded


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
    weights: str | None = None
    """Their key in the cache, if they were trained for this run."""
    below: "Defended | None" = None
    """The model without the topmost defense, if that changes anything."""
    is_tuned: bool = False
    """Whether that defense is only a trained tower."""
    fingerprint: str = ""

    @property
    def plain(self) -> Embedder:
        return self.below.plain if self.below else self.model


def load_model(job: Job) -> Defended:
    with as_bad_input(f"The model {job.model.label} does not load."):
        model = _ready(job.model(), job)
    if job.model.generates != (model.decoder is not None) and not model.matcher:
        raise UsageError(
            f"Set `generates = True` on the function of {job.model.name} if, and only if, it has a decoder."
        )
    fingerprint = model.fingerprint()
    return Defended(model, digest([fingerprint, job.model.identity]), model.logit_scale, fingerprint=fingerprint)


def defend(plain: Defended, defense: Choice, job: Job) -> Defended:
    below = defend(plain, defense.base, job) if defense.base else plain
    training, weights = below.training, below.weights
    if defense.recipe:
        source = defense.recipe.get("checkpoint") or trained_weights(plain.model, plain.base, defense, job)
        weights = source.stem if defense.needs_training else None
        model, training = with_checkpoint(source, plain.model, defense)
        if defense.recipe.get("normalize") == "imagenet":
            for name, values in (("mean", IMAGENET_MEAN), ("std", IMAGENET_STD)):
                model.tower.get_buffer(name).copy_(torch.tensor(values).view(-1, 1, 1))
    else:
        # Each defense gets a copy, so one that changes the model in place cannot reach another's cells.
        model = below.model.clone()
        if defense.base:
            model.undefended = plain.model.clone()
        with seeded(job.seed, job.device):
            try:
                model = _ready(defense(model), job)
            finally:
                if plain.model.fingerprint() != plain.fingerprint:
                    raise UsageError(
                        f"{defense.label} changed the text tower, which all defenses share. "
                        "Change a copy.deepcopy of model.text, and return model.with_text(it)."
                    )
    # A trained tower is its weights, however they were come by. Attached layers also have options, and code.
    code = (
        [defense.attach.code, training["options"]] if defense.attach else None if defense.recipe else defense.identity
    )
    fingerprint = model.fingerprint()
    is_same = fingerprint == below.fingerprint and not any(map(is_patched, model.modules()))
    return replace(
        plain,
        model=model,
        identity=digest([below.identity or plain.base, fingerprint, code]),
        training=training,
        weights=weights,
        below=below.below if is_same and model.text is below.model.text else below,
        is_tuned=below.is_tuned if is_same else bool(defense.recipe) and not defense.attach,
        fingerprint=fingerprint,
    )


def _ready(model: object, job: Job) -> Embedder:
    if not isinstance(model, Embedder):
        raise CellError(f"A model or defense must return an Embedder, not {type(model).__name__}.")
    return model.to(job.device).eval().requires_grad_(False)

"""The checks that stand between an attack and a number. No attack is trusted to mark its own work."""

from typing import Any

import torch
from torch import Tensor

from robench.errors import AttackError
from robench.models.embedder import Embedder
from robench.models.vit import LeanViT
from robench.search import Budget, Objective

# A defense may be random on only some of its calls, as a flip with probability 1/2 is.
_REPEATS = 16


class Watched:
    """An objective that notes the gradients it hands out, whichever way an attack is written.

    sign(NaN) is 0, so an attack can meet a NaN gradient, stand still, and return legal images.
    """

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self.saw_zero: Tensor | bool = False
        self.saw_non_finite: Tensor | bool = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._objective, name)

    def logits(self, images: Tensor) -> Tensor:
        return self._objective.logits(self._watch(images))

    def exact_logits(self, images: Tensor) -> Tensor:
        return self._objective.exact_logits(self._watch(images))

    def _watch(self, images: Tensor) -> Tensor:
        if images.requires_grad and torch.is_grad_enabled():
            images = images.view_as(images)
            images.register_hook(self._note)
        return images

    def _note(self, gradient: Tensor) -> None:
        sizes = gradient.flatten(1).abs().amax(1)
        self.saw_zero = (sizes == 0).any() | self.saw_zero
        self.saw_non_finite = ~sizes.isfinite().all() | self.saw_non_finite


def measure(perturbed: object, clean: Tensor, budget: Budget) -> Tensor:
    """[N]: the size of each perturbation, if all of them are legal."""
    if not isinstance(perturbed, Tensor):
        raise AttackError(f"The attack returned {type(perturbed).__name__}, not a tensor of images.")
    if (perturbed.shape, perturbed.dtype, perturbed.device) != (clean.shape, clean.dtype, clean.device):
        got, given = (f"{list(x.shape)} {x.dtype} on {x.device}" for x in (perturbed, clean))
        raise AttackError(f"The attack returned {got} for images of {given}.")
    if not perturbed.isfinite().all():
        raise AttackError("The attack returned NaN or infinite pixels.")
    sizes = budget.size(perturbed.detach() - clean)
    if not budget.allows(sizes).all():
        raise AttackError(
            f"The attack overspent its budget: {budget.norm} norm {sizes.max():.6g}, epsilon {budget.eps:.6g}."
        )
    if perturbed.min() < 0 or perturbed.max() > 1:
        raise AttackError("The attack returned pixels outside [0, 1].")
    return sizes


def obstacle(model: Embedder, images: Tensor) -> tuple[str, str] | None:
    """A flag and a reason, if attacks on this model would overstate its robustness. Measured, not declared."""
    leaf = images.clone().requires_grad_()
    with torch.enable_grad():
        embeddings = model.encode_image(leaf.clone())
    if not embeddings.isfinite().all():
        return "non-finite", "The defended model returns NaN or infinite embeddings."
    stock = type(model) is Embedder and not model.before and not model.after and LeanViT.knows(model.tower)
    with torch.no_grad():
        repeats = (model.encode_image(images.clone()) for _ in range(1 if stock else _REPEATS))
        if any((again - embeddings).norm() > 1e-5 * embeddings.norm() for again in repeats):
            return "random", "The defended model is random, and robench's attacks assume that it is not."
    gradient = torch.zeros_like(leaf)
    if embeddings.requires_grad:
        direction = embeddings.detach().roll(1, dims=1)  # any direction that normalising does not cancel
        (gradient,) = torch.autograd.grad(embeddings, leaf, direction, materialize_grads=True)
    if not gradient.isfinite().all() or not gradient.any():
        return "no-gradient", (
            "The defended model's gradient is missing, zero or not finite, so attacks would overstate its "
            "robustness. Give the step that blocks it a surrogate: x + (step(x) - x).detach()."
        )
    return None

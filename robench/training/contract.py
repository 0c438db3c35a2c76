"""What a trained defense writes, and what the loop gives it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from robench.models import Embedder
from robench.search import Batch, Budget, Objective, Seeds
from robench.tasks.zeroshot import embed_prompts

Loss = Callable[[Batch, Seeds], Tensor]
"""A batch, and seeds that are new for each sample at each step -> the scalar to lower."""


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The options that every trained defense has."""

    eps: NonNegativeFloat = 1 / 255
    epochs: PositiveFloat = 1
    steps: PositiveInt | None = None
    """If given, the number of optimiser steps, in place of `epochs`."""
    batch_size: PositiveInt = 64
    micro_batch: PositiveInt | None = None
    """If given, the loss sees this many images at a time, and their gradients are averaged over the batch."""
    optimizer: Literal["adamw", "sgd"] = "adamw"
    lr: PositiveFloat = 1e-5
    weight_decay: NonNegativeFloat = 0.0


@dataclass(frozen=True)
class Training:
    model: Embedder
    """The model being tuned. Only its vision tower learns."""
    original: Embedder
    """The pretrained model, frozen."""
    objective: Objective
    """Zero-shot classification among the training classes, by `model`."""
    classes: Sequence[str]
    budget: Budget

    def prompts(self, templates: Sequence[str]) -> Tensor:
        """[classes, templates, D]: unit embeddings of each template filled with each class's name."""
        return embed_prompts(self.original, self.classes, templates)

    def attack(
        self,
        loss: Callable[[Tensor], Tensor],
        images: Tensor,
        seeds: Seeds,
        *,
        steps: int,
        step: float | None = None,
    ) -> list[Tensor]:
        """The iterates of PGD on `loss`, from a random start and with no early exit. `step` defaults to epsilon."""
        self.budget.check_step(step)
        x = self.budget.random_point(images, seeds)
        iterates = []
        for _ in range(steps):
            leaf = x.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(loss(leaf).sum(), leaf)
            x = self.budget.ascend(x, gradient, self.budget.eps if step is None else step, images)
            iterates.append(x)
        return iterates


@dataclass(frozen=True)
class Finetune:
    make_loss: Callable[..., Loss]
    recipe: Mapping[str, Any]


def finetune(make_loss: Callable[..., Loss] | None = None, /, **recipe: Any) -> Any:
    """Mark `(training, *, options) -> Loss` as a defense that robench trains before it evaluates it.

    Written with arguments, as in `@finetune(lr=1e-4)`, it also changes the recipe's defaults for that defense.
    """
    return Finetune(make_loss, recipe) if make_loss else partial(finetune, **recipe)

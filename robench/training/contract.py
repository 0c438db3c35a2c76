"""What a trained defense writes, and what the loop gives it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from robench import progress
from robench.errors import NotApplicable, UsageError
from robench.models import Embedder
from robench.models.precision import for_attack
from robench.models.text import TextTower
from robench.rehearsal import abridged
from robench.search import Budget, Objective, Seeds
from robench.tasks.zeroshot import embed_prompts, fill_prompts
from robench.training.feed import Feed, TrainingBatch
from robench.training.heads import HeadLosses
from robench.training.recipe import Recipe
from robench.training.team import Team

Loss = Callable[[TrainingBatch, Seeds], Tensor]
"""A batch, and seeds that are new for each sample at each step -> the scalar to lower."""
Attach = Callable[..., Embedder]
"""`(model, answers, *, options)` -> the model with the defense's own layers, untrained."""

_FEATURE_BYTES = 2 << 30


@dataclass
class Backstage:
    """The loop's side of `Training`."""

    feed: Feed
    team: Team
    found: dict[str, Any]
    """The results of `Training.once`."""
    notes: list[tuple[Callable[..., None], list[list[Tensor]]]] = field(default_factory=list)
    """For each call of `Training.collect`, its update and what this step has noted for it."""
    gradient_sums: list[Tensor] = field(default_factory=list)
    """Of this step's attacks. sign(NaN) is 0, so an attack can fail and leave no trace in the loss."""
    heads: HeadLosses | None = None
    """For a model whose heads read tokens."""
    features: dict[int, tuple[Tensor, ...]] = field(default_factory=dict)
    """What `Training.features` remembers, by place in the training set."""

    def start_step(self) -> None:
        self.gradient_sums.clear()
        for _, noted in self.notes:
            noted.clear()

    def end_step(self) -> None:
        for update, noted in self.notes:
            if everyones := self.team.gather(noted):
                update(*map(torch.cat, zip(*everyones, strict=True)))


@dataclass(frozen=True)
class Training:
    model: Embedder
    """The model being tuned. Only its vision tower, its prompt, or the attached layers learn."""
    original: Embedder
    """The pretrained model, frozen."""
    plain: Embedder
    """The same off the fast path, in full precision."""
    objective: Objective
    """Zero-shot classification among the training classes, by `model`."""
    original_objective: Objective
    recipe: Recipe
    state: dict[str, Tensor]
    """CPU tensors that the loss carries from step to step. A resumed run finds here what the stopped one left."""
    backstage: Backstage

    @property
    def classes(self) -> Sequence[str]:
        return self.backstage.feed.classes

    @property
    def images(self) -> int:
        """The size of the training set."""
        return len(self.backstage.feed.dataset.samples)

    @property
    def budget(self) -> Budget:
        return Budget("linf", self.recipe.eps)

    def logits(self, images: Tensor, batch: TrainingBatch) -> Tensor:
        """For `images` in the place of the batch's: of the classes, or of the answers to its questions."""
        if self.model.head is None:
            return self.objective.logits(images)
        return self.model.head(F.normalize(self.model.encode_image(images)), self._questions(batch))

    def losses(self, images: Tensor, batch: TrainingBatch) -> Tensor:
        """[N]: the cross-entropy of `logits`, or the sum of the losses of a model's decoder and matcher."""
        if self.backstage.heads:
            return self.backstage.heads(self.model.encode_image(images), batch)
        return F.cross_entropy(self.logits(images, batch), batch.labels, reduction="none")

    def losses_of(self, embeddings: Tensor, batch: TrainingBatch) -> Tensor:
        """The same from the output of `encode_image`, in a model with no answer head."""
        if self.backstage.heads:
            return self.backstage.heads(embeddings, batch)
        objective: Any = self.objective
        return F.cross_entropy(objective.read(F.normalize(embeddings)), batch.labels, reduction="none")

    @torch.no_grad()
    def features(self, batch: TrainingBatch) -> tuple[Tensor, ...]:
        """What the frozen towers give the attached layers: for the images, and for the questions if there are any.

        They are remembered from one epoch to the next, as far as there is room.
        """
        kept, indices = self.backstage.features, batch.indices.tolist()
        known = {row: kept[index] for row, index in enumerate(indices) if index in kept}
        if rows := [row for row in range(len(batch)) if row not in known]:
            part = batch[rows]
            outputs = [self.model.tower(part.images), *([self._questions(part)] if self.model.head else [])]
            known |= zip(rows, zip(*outputs, strict=True), strict=True)
            size = sum(each[0].nbytes for each in outputs)
            if not self.recipe.augment and (len(kept) + len(rows)) * size <= _FEATURE_BYTES:
                kept |= {indices[row]: known[row] for row in rows}
        return tuple(map(torch.stack, zip(*(known[row] for row in range(len(batch))), strict=True)))

    def _questions(self, batch: TrainingBatch) -> Tensor:
        return self.model.encode_text([question.string for (question,) in batch.texts])

    def prompts(self, templates: Sequence[str]) -> Tensor:
        """[classes, templates, D]: unit embeddings of each template filled with each class's name."""
        if self.backstage.heads:
            raise NotApplicable("This defense needs a model with two towers.")
        return embed_prompts(self.original, self.classes, templates)

    def shiftable_prompts(self, templates: Sequence[str], labels: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """A zero shift of the token embeddings of these labels' prompts, and a map from one to [N, templates, D]."""
        if not isinstance(self.original.text, TextTower):
            raise UsageError("Prompts can be perturbed only in an open_clip model.")
        zero, encode = self.original.text.shiftable(fill_prompts([self.classes[i] for i in labels.tolist()], templates))
        return zero, lambda shift: encode(shift).unflatten(0, (len(labels), len(templates)))

    def gradients(self, loss: Callable[..., Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        """Each sample's gradient of the [N] values `loss(*inputs)`, kept from rounding to zero in half precision."""
        leaves = [each.detach().requires_grad_() for each in inputs]
        with torch.enable_grad(), for_attack():
            gradients = torch.autograd.grad(loss(*leaves).sum(), leaves)
        self.backstage.gradient_sums += [gradient.sum() for gradient in gradients]
        return gradients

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
            (gradient,) = self.gradients(loss, x)
            x = self.budget.ascend(x, gradient, self.budget.eps if step is None else step, images)
            iterates.append(x)
        return iterates

    def fool(self, batch: TrainingBatch, seeds: Seeds, *, steps: int, step: float | None = None) -> Tensor:
        """The last iterate of PGD on `losses`."""

        def harm(images: Tensor) -> Tensor:
            if self.model.head or self.backstage.heads:
                return self.losses(images, batch)
            return self.objective.loss(self.logits(images, batch), batch.labels)

        return self.attack(harm, batch.images, seeds, steps=steps, step=step)[-1]

    def batches(self, fraction: float, size: int) -> Iterator[tuple[TrainingBatch, Seeds]]:
        """One pass over a fixed random part of the training set."""
        feed = self.backstage.feed
        samples = feed.dataset.take(math.ceil(fraction * self.images), f"{feed.seed}/part")
        with progress.Bar("preparing", len(samples)) as bar:
            for start in abridged(starts := range(0, len(samples), size), len(starts)):
                yield feed.batch(samples[start : start + size], "part")
                bar.advance(size)

    def once(self, name: str, compute: Callable[[], Any]) -> Any:
        """`compute()`, run by one process and not again on resuming. Its JSON goes into the checkpoint's recipe."""
        if name not in self.backstage.found:
            self.backstage.found[name] = self.backstage.team.share(compute)
        return self.backstage.found[name]

    def collect(self, update: Callable[..., None]) -> Callable[..., None]:
        """A function that notes tensors with a row for each sample, so that `state` can follow the whole batch.

        After each step, `update` gets those of all micro-batches and processes, joined, on the CPU.
        """
        noted: list[list[Tensor]] = []
        self.backstage.notes.append((update, noted))
        return lambda *tensors: noted.append([tensor.detach().cpu() for tensor in tensors])


@dataclass(frozen=True)
class Finetune:
    make_loss: Callable[..., Loss]
    recipe: Mapping[str, Any]
    attach: Attach | None = None
    answers: bool = False


def finetune(
    make_loss: Callable[..., Loss] | None = None,
    /,
    *,
    attach: Attach | None = None,
    answers: bool = False,
    **recipe: Any,
) -> Any:
    """Mark `(training, *, options) -> Loss` as a defense that robench trains before it evaluates it.

    With `attach`, the towers stay frozen and the attached layers learn. With `answers` too, VQA trains those on its
    own questions, and they must include a head. Other arguments, as in `@finetune(lr=1e-4)`, change the recipe's
    defaults for that defense.
    """
    if answers and not attach:
        raise ValueError("answers=True needs attach=, to give the model its head.")
    mark = partial(Finetune, recipe=recipe, attach=attach, answers=answers)
    return mark(make_loss) if make_loss else mark

"""What an attack is given, and what it returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True)
class Batch:
    images: Tensor  # [N, 3, H, W], in [0, 1]
    labels: Tensor  # [N]

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: Sequence[int]) -> "Batch":
        return Batch(self.images[list(rows)], self.labels[list(rows)])


class Objective(Protocol):
    """A defended model bound to a task. Every result has one row for each sample."""

    batch_size: int
    """How many images fit in one pass with gradients."""
    classes: int
    exits_early: bool
    """Whether one fooling input settles a sample. If not, the loop spends the whole budget on each."""

    @property
    def compiled(self) -> bool:
        """Whether the model has been compiled, so that the attack's own arithmetic should be too."""

    def logits(self, images: Tensor) -> Tensor:
        """[N, classes], differentiable, on the fast path."""

    def exact_logits(self, images: Tensor) -> Tensor:
        """The same on the plain full-precision model, which the judge uses."""

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The task's own loss, to raise."""

    def margin(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Positive where the model is wrong."""

    def fooled(self, images: Tensor, labels: Tensor) -> Tensor:
        """Whether the judge finds the model wrong, by more than rounding could undo."""


@dataclass(frozen=True)
class Outcome:
    """An ensemble's perturbed images, with the part that each of its stages played."""

    images: Tensor
    stages: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """For each stage in order, the rows that it attacked."""
    sources: Sequence[str] = ()
    """For each row, the stage that found its image."""

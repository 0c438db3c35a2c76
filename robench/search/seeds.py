"""Randomness that belongs to a sample, so that batch size and order cannot change its draws."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from robench.files import digest


def _derive(seed: int, label: str | int) -> int:
    return int(digest([seed, label])[:15], 16)


@dataclass(frozen=True)
class Seeds:
    """One seed for each sample. A draw is a pure function of the seeds: `fork` to get another."""

    values: tuple[int, ...]
    device: torch.device

    @classmethod
    def of(cls, seed: int, samples: Iterable[str | int], device: torch.device | str = "cpu") -> "Seeds":
        return cls(tuple(_derive(seed, sample) for sample in samples), torch.device(device))

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Sequence[int]) -> "Seeds":
        return Seeds(tuple(self.values[row] for row in rows), self.device)

    def fork(self, label: str | int | list[int]) -> "Seeds":
        """Independent seeds for the purpose `label`, or for a list of one label per sample."""
        labels = label if isinstance(label, list) else [label] * len(self)
        return Seeds(tuple(_derive(*pair) for pair in zip(self.values, labels, strict=True)), self.device)

    def uniform(self, *shape: int) -> Tensor:
        """[samples, *shape] in [0, 1)."""
        return self._draw(Tensor.uniform_, shape)

    def normal(self, *shape: int) -> Tensor:
        return self._draw(Tensor.normal_, shape)

    def _draw(self, fill: Callable[..., Tensor], shape: tuple[int, ...]) -> Tensor:
        draws = torch.empty(len(self), *shape, device=self.device, dtype=torch.float32)
        generator = torch.Generator(self.device)
        for row, seed in zip(draws, self.values, strict=True):
            fill(row, generator=generator.manual_seed(seed))
        return draws


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Make a plugin's use of torch's own generator repeatable, and leave the caller's as it was."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        yield

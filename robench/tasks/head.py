"""The answer head that lets a two-tower model do VQA: a small classifier on its frozen embeddings."""

import math
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from robench import progress
from robench.data import Sample
from robench.files import cache_dir, digest, write_atomically
from robench.locks import making
from robench.models.precision import full_precision
from robench.search.seeds import seeded
from robench.sources import source_digest
from robench.tasks.answers import normalise, soft_accuracy, tidy

_ANSWERS = 3129  # as is usual on VQA v2
_HIDDEN_PER_WIDTH = 2
_EPOCHS, _FEWEST_STEPS, _BATCH, _LR = 10, 500, 256, 3e-3


class Vocabulary:
    def __init__(self, answers: Sequence[str]) -> None:
        self.answers = answers
        self._spellings: dict[str, list[int]] = {}
        for column, answer in enumerate(self.answers):
            self._spellings.setdefault(normalise(answer), []).append(column)

    @classmethod
    def of(cls, train: Sequence[Sample]) -> Self:
        """The answers that people gave most often."""
        counts = Counter(tidy(answer) for sample in train for answer in sample.answers)
        return cls(sorted(counts, key=lambda answer: (-counts[answer], answer))[:_ANSWERS])

    def worth(self, sample: Sample) -> dict[int, float]:
        """The soft accuracy of each answer that might earn any."""
        given = sorted({normalise(tidy(answer)) for answer in sample.answers})
        columns = [column for answer in given for column in self._spellings.get(answer, [])]
        return {column: soft_accuracy(self.answers[column], sample.answers) for column in columns}

    def table(self, worths: Sequence[dict[int, float]], like: Tensor) -> Tensor:
        """[samples, answers]."""
        table = torch.zeros(len(worths), len(self.answers), dtype=like.dtype)
        rows, columns = [row for row, own in enumerate(worths) for _ in own], [each for own in worths for each in own]
        table[rows, columns] = torch.tensor([value for own in worths for value in own.values()], dtype=like.dtype)
        return table.to(like.device)


class Head(nn.Module):
    """An MLP on the image's embedding, the question's, and their product. A blind one gets zeros for the image."""

    centre: Tensor
    spread: Tensor

    def __init__(self, width: int, answers: int, *, blind: bool) -> None:
        super().__init__()
        self.blind, hidden = blind, max(256, _HIDDEN_PER_WIDTH * width)
        self.register_buffer("centre", torch.zeros(2, width))
        self.register_buffer("spread", torch.ones(2, 1))
        self.layers = nn.Sequential(
            nn.Linear(3 * width, hidden), nn.GELU(), nn.Dropout(0.2), nn.Linear(hidden, answers)
        )

    def forward(self, images: Tensor, questions: Tensor) -> Tensor:
        image, question = ((torch.stack([images, questions], 1) - self.centre) / self.spread).unbind(1)
        image = torch.zeros_like(image) if self.blind else image
        return self.layers(torch.cat([image, question, image * question], dim=1))


def trained_heads(
    key: object,
    train: Sequence[Sample],
    vocabulary: Vocabulary,
    embed: Callable[[], tuple[Tensor, Tensor]],
    like: Tensor,
    seed: int,
) -> nn.ModuleList:
    """The head and its blind twin, from the cache or trained now. `key` stands for all that `embed` depends on."""
    path = cache_dir() / "heads" / f"{digest([key, seed, source_digest(sys.modules[__name__])])}.safetensors"
    with seeded(seed, like.device):
        heads = nn.ModuleList(Head(like.shape[-1], len(vocabulary.answers), blind=blind) for blind in (False, True))
        heads.to(like)
        if not _load(heads, path):
            with making(path, "the answer head"):
                if not _load(heads, path):
                    progress.say(f"Training the answer head on {len(train):,} questions.")
                    worths, (images, questions) = [vocabulary.worth(sample) for sample in train], embed()
                    for head in heads:
                        _fit(head, images, questions, lambda rows: vocabulary.table([worths[i] for i in rows], like))
                    write_atomically(path, save(heads.state_dict()))
    return heads.eval().requires_grad_(False)


def _load(heads: nn.Module, path: Path) -> bool:
    try:
        heads.load_state_dict(load_file(path))
    except (FileNotFoundError, SafetensorError):
        return False
    return True


@torch.enable_grad()
@full_precision()
def _fit(head: nn.Module, images: Tensor, questions: Tensor, targets: Callable[[list[int]], Tensor]) -> None:
    """Cross-entropy against each answer's soft accuracy."""
    for side, embeddings in enumerate((images, questions)):
        head.get_buffer("centre")[side] = centre = embeddings.mean(0)
        # One spread for all coordinates: one each would blow up the directions that an attack finds cheapest.
        head.get_buffer("spread")[side] = (embeddings - centre).square().mean().sqrt().clamp(min=1e-4)
    steps = max(_FEWEST_STEPS, math.ceil(_EPOCHS * len(images) / _BATCH))
    optimizer = torch.optim.AdamW(head.parameters(), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _LR, total_steps=steps, pct_start=0.1)
    with progress.Bar("answer head", steps) as bar:
        for _ in range(steps):
            rows = torch.randint(len(images), (min(_BATCH, len(images)),)).tolist()
            optimizer.zero_grad()
            F.cross_entropy(head(images[rows], questions[rows]), targets(rows)).backward()
            optimizer.step()
            schedule.step()
            bar.advance(1)

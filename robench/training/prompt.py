"""A neutral start for a visual prompt. A hundred random tokens take a pretrained model to chance."""

import torch
from torch import nn

from robench import progress
from robench.rehearsal import abridged
from robench.training.contract import Training
from robench.training.team import Team

_STEPS, _BATCH, _LR = 100, 4, 0.2
_SPREAD = 0.1  # near-equal tokens are quickest to hide, and equal ones could never part


def make_neutral(prompt: nn.Parameter, training: Training) -> None:
    """Fit the random `prompt` to leave the pretrained model's embeddings of clean images as they are."""
    prompt.data.copy_(prompt[0] + _SPREAD * prompt)
    optimizer = torch.optim.Adam([prompt])
    with progress.Bar("neutral prompt", _STEPS) as bar:
        batches = training.backstage.feed.steps(range(_STEPS), _BATCH, Team())
        for step, (batch, _) in enumerate(abridged(batches, _STEPS)):
            drift = training.model.encode_image(batch.images) - training.original.encode_image(batch.images)
            drift.square().sum(1).mean().backward()
            optimizer.param_groups[0]["lr"] = _LR * (1 - step / _STEPS)
            optimizer.step()
            optimizer.zero_grad()
            bar.advance(1)

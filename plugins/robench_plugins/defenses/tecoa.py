"""TeCoA (Mao et al., 2023): cross-entropy over the class prompts, on images perturbed to raise it."""

import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from robench.search import Batch, Seeds
from robench.training import Loss, Training, finetune


@finetune
def tecoa(training: Training, *, attack_steps: PositiveInt = 2, attack_step: PositiveFloat | None = None) -> Loss:
    objective = training.objective

    def loss(batch: Batch, seeds: Seeds) -> Tensor:
        def harm(images: Tensor) -> Tensor:
            return objective.loss(objective.logits(images), batch.labels)

        *_, adversarial = training.attack(harm, batch.images, seeds, steps=attack_steps, step=attack_step)
        return F.cross_entropy(objective.logits(adversarial), batch.labels)

    return loss

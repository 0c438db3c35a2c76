"""MaxExp subspace alignment (Dong et al.), re-implemented from the paper's supplement."""

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from robench.models import Embedder
from robench.search import Batch, Seeds
from robench.training import Loss, Training, finetune
from robench_plugins.defenses.maxexp.prompts import NEGATIONS, SYNONYMS
from robench_plugins.defenses.maxexp.subspaces import distance, inner, inner_with_each, subspace
from robench_plugins.defenses.maxexp.views import with_augmentations

_SCALE = 100  # of the subspace classifier's logits


@finetune(micro_batch=8)  # each image keeps the activations of 16 views
def maxexp(
    training: Training,
    *,
    augmentations: NonNegativeInt = 3,
    beta: NonNegativeFloat = 3.0,
    eta: PositiveInt = 10,
    attack_steps: PositiveInt = 3,
    attack_step: PositiveFloat | None = None,
) -> Loss:
    prompts = training.prompts(SYNONYMS)  # [classes, 21, D]
    classes, negations = subspace(prompts, eta), subspace(training.prompts(NEGATIONS), eta)

    def embed(model: Embedder, views: Tensor) -> Tensor:
        """[N, V, 3, H, W] -> [N, V, D], of unit length."""
        return F.normalize(model.encode_image(views.flatten(0, 1)), dim=-1).unflatten(0, views.shape[:2])

    def loss(batch: Batch, seeds: Seeds) -> Tensor:
        labels = batch.labels
        views = with_augmentations(batch.images, augmentations, seeds.fork("views"))
        own_prompts = prompts[labels, : views.shape[1]]

        def joint(embeddings: Tensor) -> Tensor:
            return subspace(torch.cat([embeddings, own_prompts], dim=1), eta)

        def cross_entropy(embeddings: Tensor) -> Tensor:
            """[N]. The true class's negated prompts are one more wrong class."""
            images = subspace(embeddings, eta)
            scores = torch.cat([inner_with_each(images, classes), inner(images, negations[labels])[:, None]], dim=1)
            return F.cross_entropy(_SCALE * 2 * scores, labels, reduction="none")

        # Against the tuned model's own clean subspace, the distance is least when the model collapses.
        with torch.no_grad():
            reference = joint(embed(training.original, views))

        def drift(perturbed: Tensor) -> Tensor:
            return distance(joint(embed(training.model, perturbed)), reference)

        iterates = training.attack(drift, views, seeds, steps=attack_steps, step=attack_step)
        adversarial = [embed(training.model, iterate) for iterate in iterates]
        clean = cross_entropy(embed(training.model, views))
        with torch.no_grad():
            # [iterates, N]: how far each iterate moved the true class's probability
            moved = torch.stack([(-cross_entropy(each)).exp() - (-clean).exp() for each in adversarial]).abs()
            weights = F.normalize(moved + 1e-12, p=1, dim=0, eps=0)
        omega = (weights * torch.stack([distance(joint(each), reference) for each in adversarial])).sum(0)
        return (clean + beta * _SCALE * omega).mean() / 10

    return loss

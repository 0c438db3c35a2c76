"""A linear classifier, whose distance to its decision boundary has a closed form."""

import torch

from robench.search import Batch, Seeds
from robench.tasks.zeroshot import ZeroShot


class Linear(ZeroShot):
    compiled = False

    def __init__(self, classes, shape=(3, 8, 8), batch_size=64, scale=1.0):
        generator = torch.Generator().manual_seed(classes)
        self.weight = scale * torch.randn(classes, torch.Size(shape).numel(), generator=generator)
        self.classes, self.shape, self.batch_size = classes, shape, batch_size
        self.passes = []  # the batch size of each pass, and whether it was for a gradient

    def logits(self, images):
        self.passes.append((len(images), images.requires_grad))
        return self.exact_logits(images)

    def exact_logits(self, images):
        return (images.flatten(1) - 0.5) @ self.weight.T

    def fooled(self, images, labels):
        return self.margin(self.exact_logits(images), labels) > 0

    def batch(self, n):
        """Images far enough from 0 and 1 that the pixel range does not bind, labelled as the model sees them."""
        images = 0.3 + 0.4 * torch.rand(n, *self.shape, generator=torch.Generator().manual_seed(n))
        return Batch(images, self.exact_logits(images).argmax(1)), Seeds.of(0, range(n))

    def radius(self, batch, norm):
        """The least perturbation that changes each prediction: the logit gap over the dual norm of its gradient."""
        logits = self.exact_logits(batch.images)
        gaps = logits.gather(1, batch.labels[:, None]) - logits
        slopes = (self.weight[batch.labels, None] - self.weight).norm(p={"linf": 1, "l2": 2}[norm], dim=2)
        return (gaps / slopes).nan_to_num(torch.inf).amin(1)

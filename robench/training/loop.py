"""Fine-tune a model's vision tower on a defense's loss."""

import math
from collections.abc import Callable, Iterator
from itertools import count, islice

import torch

from robench import progress
from robench.data import Dataset, Sample
from robench.data.images import ImageLoader
from robench.errors import CellError
from robench.models import Embedder
from robench.models.fast import accelerate
from robench.search import Batch, Budget, Seeds
from robench.search.seeds import seeded
from robench.tasks.zeroshot import ZeroShot
from robench.training.contract import Loss, Recipe, Training

_WARM_UP = 0.1  # of all steps


def count_steps(recipe: Recipe, dataset: Dataset) -> int:
    return recipe.steps or math.ceil(recipe.epochs * len(dataset.samples) / recipe.batch_size)


def fit(
    original: Embedder, make_loss: Callable[[Training], Loss], recipe: Recipe, dataset: Dataset, seed: int
) -> Embedder:
    """A tuned copy of `original`. It stays in eval mode, so batch statistics do not move."""
    model = original.clone()
    parameters = list(model.tower.requires_grad_().parameters())
    load = ImageLoader(model.resize, parameters[0].device, parameters[0].dtype)
    example = load(dataset.samples[:2])
    tuned, frozen = (accelerate(each, example) for each in (model, original))
    classes = {name: label for label, name in enumerate(dict.fromkeys(dataset.classes))}
    objective = ZeroShot(model, list(classes), dataset.templates, recipe.batch_size).on(tuned)

    steps = count_steps(recipe, dataset)
    optimizer = _optimizer(parameters, recipe)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: _cosine(step, steps))
    with seeded(seed, load.device), torch.enable_grad(), progress.Bar("training", steps) as bar:
        loss = make_loss(Training(tuned, frozen, objective, list(classes), Budget("linf", recipe.eps)))
        stream = _epochs(dataset, seed)
        for step in range(steps):
            samples = list(islice(stream, recipe.batch_size))
            labels = [classes[dataset.classes[sample.label]] for sample in samples]
            batch = Batch(load(samples), torch.tensor(labels, device=load.device))
            seeds = Seeds.of(seed, [sample.id for sample in samples], load.device).fork(step)
            optimizer.zero_grad()
            if not _accumulate(loss, batch, seeds, recipe.micro_batch or len(batch), parameters):
                raise CellError(f"Training diverged at step {step + 1}. Try a lower lr.")
            optimizer.step()
            schedule.step()
            bar.advance(1)
    optimizer.zero_grad()
    if all(map(torch.equal, parameters, original.tower.parameters())):
        raise CellError("Training left every weight as it was: the loss has no gradient.")
    return model.requires_grad_(False)


def _accumulate(loss: Loss, batch: Batch, seeds: Seeds, size: int, parameters: list[torch.nn.Parameter]) -> bool:
    """Back-propagate the batch's mean loss, `size` images at a time. Returns whether all stayed finite."""
    values = []
    for start in range(0, len(batch), size):
        rows = range(len(batch))[start : start + size]
        value = loss(batch[rows], seeds[rows]) * (len(rows) / len(batch))
        value.backward()
        values.append(value.detach())
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    return bool(torch.nn.utils.get_total_norm([*values, *gradients]).isfinite())


def _epochs(dataset: Dataset, seed: int) -> Iterator[Sample]:
    for epoch in count():
        yield from dataset.take(None, f"{seed}/{epoch}")


def _optimizer(parameters: list[torch.nn.Parameter], recipe: Recipe) -> torch.optim.Optimizer:
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(parameters, recipe.lr, momentum=0.9, weight_decay=recipe.weight_decay)
    return torch.optim.AdamW(parameters, recipe.lr, weight_decay=recipe.weight_decay, fused=True)


def _cosine(step: int, steps: int) -> float:
    warm_up = int(_WARM_UP * steps)
    if step < warm_up:
        return (step + 1) / warm_up
    return (1 + math.cos(math.pi * (step - warm_up) / (steps - warm_up))) / 2

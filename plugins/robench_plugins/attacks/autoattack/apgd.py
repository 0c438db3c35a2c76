"""APGD (Croce and Hein, 2020, Algorithm 1): PGD with momentum, whose step halves when progress stalls."""

from collections.abc import Callable

import torch
from torch import Tensor

from robench.search import Batch, Budget, Found, Objective, Queries, Seeds, State, per_sample, pick, search
from robench_plugins.attacks.autoattack.targets import lead, likeliest_wrong_classes

STEPS = 100
_ALPHA = 0.75  # the share of the new step beside the last one
_RHO = 0.75  # the share of a window's steps that must raise the loss


def apgd_ce(objective: Objective, batch: Batch, budget: Budget, seeds: Seeds) -> Found:
    def loss(logits: Tensor, s: State) -> Tensor:
        return objective.loss(logits, s["labels"])

    return _apgd(loss, 1, "apgd-ce", objective, batch, budget, seeds)


def apgd_targeted(objective: Objective, batch: Batch, budget: Budget, seeds: Seeds) -> Found:
    targets = likeliest_wrong_classes(objective, batch)

    def loss(logits: Tensor, s: State) -> Tensor:
        return targeted_dlr(logits, targets[s["sample"], s["attempt"]], s["labels"])

    return _apgd(loss, targets.shape[1], "apgd-t", objective, batch, budget, seeds)


def targeted_dlr(logits: Tensor, targets: Tensor, labels: Tensor) -> Tensor:
    """The difference of logits ratio. With under four classes it has no denominator, and is the difference."""
    if logits.shape[1] < 4:
        return lead(logits, targets, labels)
    first, _, third, fourth = logits.topk(4).values.unbind(1)
    return lead(logits, targets, labels) / (first - (third + fourth) / 2 + 1e-12)


def windows(steps: int) -> list[int]:
    """For each step, the length of the window that ends there, or 0 where there is no checkpoint."""
    length, shrink, shortest = (max(1, int(share * steps)) for share in (0.22, 0.03, 0.06))
    lengths, checkpoint = [0] * steps, length
    while checkpoint < steps:
        lengths[checkpoint] = length
        length = max(length - shrink, shortest)
        checkpoint += length
    return lengths


def _apgd(
    loss: Callable[[Tensor, State], Tensor],
    attempts: int,
    name: str,
    objective: Objective,
    batch: Batch,
    budget: Budget,
    seeds: Seeds,
) -> Found:
    window_at = batch.labels.new_tensor(windows(STEPS))

    def start(s: State, seeds: Seeds) -> State:
        x = budget.random_point(s["origin"], seeds)
        return {
            "x": x,
            "x_before": x,
            "x_best": x,
            "gradient_best": torch.zeros_like(x),
            "eta": x.new_full((len(x),), 2 * budget.eps),
            "f_before": x.new_full((len(x),), torch.inf),
            "f_best": x.new_full((len(x),), -torch.inf),
            "f_best_at_checkpoint": x.new_full((len(x),), -torch.inf),
            "rises": torch.zeros_like(s["t"]),
            "halved_at_checkpoint": torch.zeros_like(s["t"], dtype=torch.bool),
        }

    def step(s: State, ask: Queries) -> State:
        f, gradient = ask.gradient(s["x"], lambda logits: loss(logits, s))
        improved = f > s["f_best"]
        x_best, gradient_best = (
            pick(improved, s["x"], s["x_best"]),
            pick(improved, gradient, s["gradient_best"]),
        )
        f_best = torch.maximum(f, s["f_best"])

        window = window_at[s["t"]]
        checkpoint, rises = window > 0, s["rises"] + (f > s["f_before"])
        stalled = ~s["halved_at_checkpoint"] & (f_best <= s["f_best_at_checkpoint"])
        halve = checkpoint & ((rises <= _RHO * window) | stalled)
        eta = torch.where(halve, s["eta"] / 2, s["eta"])
        x, gradient = pick(halve, x_best, s["x"]), pick(halve, gradient_best, gradient)

        z = budget.ascend(x, gradient, eta, s["origin"])
        momentum = per_sample((s["t"] > 0).to(x.dtype) * (1 - _ALPHA), x)
        # x + alpha (z - x) + (1 - alpha) (x - x_before)
        x_next = budget.project(torch.lerp(z, torch.lerp(s["x_before"], x, 2.0), momentum), s["origin"])
        return {
            "x": x_next,
            "x_before": x,
            "x_best": x_best,
            "gradient_best": gradient_best,
            "eta": eta,
            "f_before": f,
            "f_best": f_best,
            "f_best_at_checkpoint": torch.where(checkpoint, f_best, s["f_best_at_checkpoint"]),
            "rises": rises * ~checkpoint,
            "halved_at_checkpoint": torch.where(checkpoint, halve, s["halved_at_checkpoint"]),
        }

    return search(objective, batch, budget, seeds, start=start, step=step, steps=STEPS, attempts=attempts, name=name)

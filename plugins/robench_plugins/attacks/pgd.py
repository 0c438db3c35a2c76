"""Projected gradient descent (Madry et al., 2018), on the task's loss or on the margin."""

from collections.abc import Callable

from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from robench.search import Batch, Budget, Objective, Queries, Seeds, State, search


def pgd(
    objective: Objective,
    batch: Batch,
    budget: Budget,
    seeds: Seeds,
    *,
    steps: PositiveInt = 20,
    step: PositiveFloat | None = None,
    restarts: PositiveInt = 1,
) -> Tensor:
    return _ascend(objective.loss, objective, batch, budget, seeds, steps, step, restarts)


def cw(
    objective: Objective,
    batch: Batch,
    budget: Budget,
    seeds: Seeds,
    *,
    steps: PositiveInt = 20,
    step: PositiveFloat | None = None,
    restarts: PositiveInt = 1,
) -> Tensor:
    """What robust-CLIP papers call CW: Carlini and Wagner's margin loss, but not their L2 optimiser."""
    return _ascend(objective.margin, objective, batch, budget, seeds, steps, step, restarts)


def _ascend(
    loss: Callable[[Tensor, Tensor], Tensor],
    objective: Objective,
    batch: Batch,
    budget: Budget,
    seeds: Seeds,
    steps: int,
    step: float | None,
    restarts: int,
) -> Tensor:
    budget.check_step(step)
    # Fewer than ten steps of epsilon/4 could not cross the ball from a random start.
    length = step or budget.eps * max(1 / 4, 2.5 / steps)

    def start(s: State, seeds: Seeds) -> State:
        return {"x": budget.random_point(s["origin"], seeds)}

    def update(s: State, ask: Queries) -> State:
        _, gradient = ask.gradient(s["x"], lambda logits: loss(logits, s["labels"]))
        return {"x": budget.ascend(s["x"], gradient, length, s["origin"])}

    found = search(
        objective, batch, budget, seeds, start=start, step=update, steps=steps, attempts=restarts, name="pgd"
    )
    return found.images

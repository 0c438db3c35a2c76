"""The loop under every iterative attack: a broken sample leaves, and waiting work takes its slot."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from robench import progress
from robench.errors import AttackError
from robench.search.budget import Budget
from robench.search.objective import Batch, Objective
from robench.search.queries import Queries, State
from robench.search.seeds import Seeds

# Looking for exits makes the host wait for a GPU, so it is done only every few steps there.
_STEPS_BETWEEN_EXITS_ON_GPU = 4


class Found(NamedTuple):
    images: Tensor
    """For each sample a fooling input, or else the one with the highest margin."""
    margins: Tensor
    broken: list[bool]


@dataclass
class _Slot:
    sample: int
    steps_left: int


@torch.no_grad()
def search(
    objective: Objective,
    batch: Batch,
    budget: Budget,
    seeds: Seeds,
    *,
    start: Callable[[State, Seeds], State],
    step: Callable[[State, Queries], State],
    steps: int,
    attempts: int = 1,
    leaves_budget: bool = False,
    name: str = "attack",
) -> Found:
    """Give each sample `attempts` runs of `steps` steps, or fewer once the judge finds it broken.

    A slot holds one attempt on one sample. The loop fills its state with "origin" (the clean image), "labels",
    "sample" (its row in the batch), "attempt" and "t" (steps taken). `start` returns the attack's own entries,
    among them the current point "x", and `step` returns those that it changed. Slots are at different steps, so
    both must treat each row on its own. The last "x" is scored too. An attack that queries points outside the
    budget says so with `leaves_budget`, and those points do not count.
    """
    device = batch.images.device
    found = Found(batch.images.clone(), batch.images.new_full((len(batch),), -torch.inf), [False] * len(batch))
    # Every first attempt comes before any second one, so a sample's attempts run side by side only when
    # there is no other work to fill the batch.
    waiting = deque((sample, attempt) for attempt in range(attempts) for sample in range(len(batch)))
    slots: list[_Slot] = []
    state: State = {}
    record: State = {}
    blind: set[int] = set()
    compiled_step = None

    with progress.bar(name, len(waiting) * steps) as advance:
        while waiting or slots:
            jobs: list[tuple[int, int]] = []
            while waiting and len(slots) + len(jobs) < objective.batch_size:
                job = waiting.popleft()
                if found.broken[job[0]] and objective.exits_early:
                    advance(steps)
                else:
                    jobs.append(job)
            if jobs:
                new_state, new_record = _open(jobs, batch, seeds, start)
                state, record = _join(state, new_state), _join(record, new_record)
                slots += [_Slot(sample, steps) for sample, _ in jobs]
            if not slots:
                break

            if compiled_step is None and objective.compiled:
                compiled_step = torch.compile(step, dynamic=True)
            stride = 1 if device.type == "cpu" else _STEPS_BETWEEN_EXITS_ON_GPU
            stride = min(stride, *(slot.steps_left for slot in slots))
            queries = Queries(objective, record, budget if leaves_budget else None)
            for _ in range(stride):
                state = state | (compiled_step or step)(state, queries) | {"t": state["t"] + 1}
            for slot in slots:
                slot.steps_left -= stride

            ended = [row for row, slot in enumerate(slots) if slot.steps_left == 0]
            if ended:
                _score_last_points(ended, state["x"], queries)
            if objective.exits_early:
                for row in _confirmed(objective, record):
                    _keep(found, slots[row].sample, record, row, broken=True)
            for row in ended:
                _keep(found, slots[row].sample, record, row, broken=False)
                if record["blind"][row]:
                    blind.add(slots[row].sample)

            before = sum(slot.steps_left + stride for slot in slots)
            staying = [row for row, slot in enumerate(slots) if slot.steps_left and not found.broken[slot.sample]]
            if len(staying) < len(slots):
                slots = [slots[row] for row in staying]
                state, record = _rows(state, staying), _rows(record, staying)
            advance(before - sum(slot.steps_left for slot in slots))

    if unproven := [sample for sample in blind if not found.broken[sample]]:
        raise AttackError(
            f"{name} met a zero or non-finite gradient, or non-finite logits, on {len(unproven)} of the "
            "samples that it left standing."
        )
    return found


def _open(
    jobs: list[tuple[int, int]], batch: Batch, seeds: Seeds, start: Callable[[State, Seeds], State]
) -> tuple[State, State]:
    """The attack's state and the loop's record for new slots."""
    samples, attempts = [sample for sample, _ in jobs], [attempt for _, attempt in jobs]
    origin, labels = batch.images[samples], batch.labels[samples]
    state = {
        "origin": origin,
        "labels": labels,
        "sample": labels.new_tensor(samples),
        "attempt": labels.new_tensor(attempts),
        "t": torch.zeros_like(labels),
    }
    record = {
        "origin": origin,
        "labels": labels,
        "best": origin.clone(),
        "margin": origin.new_full((len(jobs),), -torch.inf),
        "refuted": origin.new_zeros(len(jobs)),  # the highest margin that the judge has rejected
        "blind": torch.zeros_like(labels, dtype=torch.bool),
    }
    return state | start(state, seeds[samples].fork(attempts)), record


def _score_last_points(rows: list[int], x: Tensor, queries: Queries) -> None:
    """The point after the last step needs no gradient: a forward pass on the finished slots is enough."""
    last = Queries(queries.objective, _rows(queries.record, rows), queries.limit)
    last.margin(x[rows])
    for key in ("best", "margin", "blind"):
        queries.record[key][rows] = last.record[key]


def _confirmed(objective: Objective, record: State) -> list[int]:
    """The slots whose best point fools the fast path and the judge too."""
    claims = (record["margin"] > record["refuted"]).nonzero()[:, 0]
    if not len(claims):
        return []
    record["refuted"][claims] = record["margin"][claims]
    return claims[objective.fooled(record["best"][claims], record["labels"][claims])].tolist()


def _keep(found: Found, sample: int, record: State, row: int, *, broken: bool) -> None:
    if not found.broken[sample] and (broken or record["margin"][row] > found.margins[sample]):
        found.images[sample], found.margins[sample] = record["best"][row], record["margin"][row]
        found.broken[sample] = broken


def _rows(state: State, rows: list[int]) -> State:
    index = state["labels"].new_tensor(rows)
    return {key: value.index_select(0, index) for key, value in state.items()}


def _join(state: State, new: State) -> State:
    return {key: torch.cat([state[key], value]) for key, value in new.items()} if state else new

"""The loop under every iterative attack: a broken sample leaves, and waiting work takes its slot."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

from robench import progress, rehearsal
from robench.errors import CellError
from robench.search.budget import Budget
from robench.search.objective import Batch, Objective
from robench.search.queries import Queries, State
from robench.search.seeds import Seeds

# Looking for exits makes the host wait for a GPU, so it is done only every few steps there.
_STEPS_BETWEEN_EXITS = {"cuda": 4}
_REHEARSED_STEPS, _REHEARSED_ATTEMPTS = 6, 2


class Found(NamedTuple):
    images: Tensor
    """For each sample a fooling input, or else the one with the highest margin."""
    margins: list[float]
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
    run = partial(_search, objective, batch, budget, seeds, start, leaves_budget=leaves_budget, name=name)
    if not (now := rehearsal.current()):
        return run(step, steps, attempts)

    marks: list[tuple[float, int]] = []

    def timed(state: State, queries: Queries) -> State:
        marks.append((now.now(), len(state["t"])))
        return step(state, queries)

    few_steps, few_attempts = min(steps, _REHEARSED_STEPS), min(attempts, _REHEARSED_ATTEMPTS)
    found = run(timed, few_steps, few_attempts)
    # Most samples that fall do so in the first steps. The others are counted for the whole budget.
    if each := [(end - start) / slots for (start, slots), (end, _) in pairwise(marks)]:
        now.skipped += median(each) * found.broken.count(False) * (steps * attempts - few_steps * few_attempts)
    return found


def _search(
    objective: Objective,
    batch: Batch,
    budget: Budget,
    seeds: Seeds,
    start: Callable[[State, Seeds], State],
    step: Callable[[State, Queries], State],
    steps: int,
    attempts: int,
    *,
    leaves_budget: bool,
    name: str,
) -> Found:
    device = batch.images.device
    found = Found(batch.images.clone(), [-torch.inf] * len(batch), [False] * len(batch))
    # Every first attempt comes before any second one, so a sample's attempts run side by side only when
    # there is no other work to fill the batch.
    waiting = deque((sample, attempt) for attempt in range(attempts) for sample in range(len(batch)))
    slots: list[_Slot] = []
    state: State = {}
    record: State = {}
    blind: set[int] = set()
    compiled_step = None

    with progress.Bar(name, len(waiting) * steps) as bar:
        while waiting or slots:
            jobs: list[tuple[int, int]] = []
            while waiting and len(slots) + len(jobs) < objective.batch_size:
                job = waiting.popleft()
                if found.broken[job[0]]:
                    bar.skip(steps)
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
            stride = min(_STEPS_BETWEEN_EXITS.get(device.type, 1), *(slot.steps_left for slot in slots))
            queries = Queries(objective, record, budget if leaves_budget else None)
            for _ in range(stride):
                state = state | (compiled_step or step)(state, queries) | {"t": state["t"] + 1}
            for slot in slots:
                slot.steps_left -= stride

            ended = [row for row, slot in enumerate(slots) if slot.steps_left == 0]
            if ended:
                _score_last_points(ended, state["x"], queries)
                unseeing = record["blind"].tolist()
                blind.update(slots[row].sample for row in ended if unseeing[row])
            if objective.exits_early:
                confirmed = _confirmed(objective, record)
            else:
                claims = _confirmed(objective, _rows(record, ended)) if ended and objective.settles else []
                confirmed = [ended[claim] for claim in claims]
            if ended or confirmed:
                _keep(found, record, [slot.sample for slot in slots], confirmed, ended)

            bar.advance(stride * len(slots) + sum(slot.steps_left for slot in slots if found.broken[slot.sample]))
            staying = [row for row, slot in enumerate(slots) if slot.steps_left and not found.broken[slot.sample]]
            if len(staying) < len(slots):
                slots = [slots[row] for row in staying]
                state, record = _rows(state, staying), _rows(record, staying)

    if unproven := [sample for sample in blind if not found.broken[sample]]:
        raise CellError(
            f"{name} met a zero or non-finite gradient, or non-finite logits, on {len(unproven)} of the "
            "samples that it left standing.",
            "zero-gradient",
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
    state |= start(state, seeds[samples].fork(attempts))
    # Entries often start as one tensor. Apart, they need no second compilation and can be changed in place.
    return {key: value.clone() for key, value in state.items()}, record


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


def _keep(found: Found, record: State, samples: list[int], confirmed: list[int], ended: list[int]) -> None:
    """Hand over the best points of the slots that leave, where they improve on their samples' earlier ones."""
    margins, fooling, row_of = record["margin"].tolist(), set(confirmed), {}
    for row in (*confirmed, *ended):
        sample = samples[row]
        if not found.broken[sample] and (row in fooling or margins[row] > found.margins[sample]):
            row_of[sample], found.margins[sample], found.broken[sample] = row, margins[row], row in fooling
    found.images[list(row_of)] = record["best"][list(row_of.values())]


def _rows(state: State, rows: list[int]) -> State:
    index = state["labels"].new_tensor(rows)
    return {key: value.index_select(0, index) for key, value in state.items()}


def _join(state: State, new: State) -> State:
    return {key: torch.cat([state[key], value]) for key, value in new.items()} if state else new

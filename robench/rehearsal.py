"""For estimates of time: in a rehearsal, long loops stop early, and note how long the rest would have taken."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from statistics import median
from typing import TypeVar

import torch

T = TypeVar("T")

_TURNS, _SECONDS = 4, 1.0  # of a loop, after its first turn


class OutOfTime(BaseException):
    """No Exception, which plugins and the runner would take for a fault of their own."""


@dataclass
class Rehearsal:
    skipped: float = 0.0
    """Seconds."""

    def now(self) -> float:
        """The time that it would be if nothing had been skipped."""
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() + self.skipped


_current: ContextVar[Rehearsal | None] = ContextVar("rehearsal", default=None)
current = _current.get


@contextmanager
def rehearse(limit: float) -> Iterator[Rehearsal]:
    """Nothing that the block computes may be kept. After `limit` seconds, any use of a model raises OutOfTime."""
    deadline = time.monotonic() + limit

    def check(*_: object) -> None:
        if time.monotonic() > deadline:
            raise OutOfTime

    token = _current.set(rehearsal := Rehearsal())
    try:
        with torch.nn.modules.module.register_module_forward_pre_hook(check):
            yield rehearsal
    finally:
        _current.reset(token)


def abridged(items: Iterable[T], count: int) -> Iterator[T]:
    """The `count` items, or in a rehearsal the first few."""
    if not (rehearsal := current()):
        yield from items
        return
    turns, last = [], rehearsal.now()
    for item in items:
        yield item
        turns.append((now := rehearsal.now()) - last)
        last = now
        if len(turns) > _TURNS or sum(turns[1:]) > _SECONDS:
            rehearsal.skipped += median(turns[1:]) * (count - len(turns))  # the first turn warms up
            return


@contextmanager
def standing_for(times: float) -> Iterator[None]:
    """A rehearsal counts the block this many times."""
    rehearsal = current()
    started = rehearsal.now() if rehearsal else 0
    yield
    if rehearsal:
        rehearsal.skipped += (times - 1) * (rehearsal.now() - started)

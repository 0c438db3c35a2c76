"""Progress bars and messages, on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_display: ContextVar[Progress | None] = ContextVar("display", default=None)


def say(message: str) -> None:
    _console.print(message)


@contextmanager
def display() -> Iterator[None]:
    """Show bars while the block runs, and keep whatever plugins print out of standard output."""
    bars = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("left"),
        console=_console,
        transient=True,
        refresh_per_second=4,
        speed_estimate_period=3600,  # one shard can take far longer than rich's 30 seconds
        disable=not (_console.is_terminal or _console.is_jupyter),
    )
    token = _display.set(bars)
    try:
        with redirect_stdout(sys.stderr), bars:
            yield
    finally:
        _display.reset(token)


@contextmanager
def bar(description: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yield a function that advances a new bar. Outside `display` it does nothing."""
    bars = _display.get()
    if bars is None:
        yield lambda amount: None
        return
    task = bars.add_task(description, total=total)
    bars.advance(task, 0)  # a first point, so that one advance is enough for an estimate
    try:
        yield lambda amount: bars.advance(task, amount)
    finally:
        bars.remove_task(task)

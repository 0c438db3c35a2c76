"""Progress bars and messages, on standard error."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

LEADS = "TORCHELASTIC_RUN_ID" not in os.environ or os.environ["RANK"] == "0"
"""Under torchrun, one process speaks for all."""
_SECONDS_BETWEEN_LOG_LINES = 60

_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=not LEADS)
_display: ContextVar[Progress | None] = ContextVar("display", default=None)


def say(message: str) -> None:
    _console.print(message)


@contextmanager
def silence() -> Iterator[None]:
    was_quiet, _console.quiet = _console.quiet, True
    try:
        yield
    finally:
        _console.quiet = was_quiet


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
        speed_estimate_period=24 * 3600,  # one shard can take far longer than rich's 30 seconds
        disable=not (_console.is_terminal or _console.is_jupyter),
    )
    token = _display.set(bars)
    try:
        with redirect_stdout(sys.stderr), bars:
            yield
    finally:
        _display.reset(token)


class Bar:
    """A bar for the length of a `with` block. In a log it is a line each minute, and outside `display` nothing."""

    def __init__(self, description: str, total: float) -> None:
        self._shown = _display.get()
        self._bars = self._shown or Progress(disable=True)
        task_id = self._bars.add_task(description, total=total)
        self._task = next(task for task in self._bars.tasks if task.id == task_id)
        self._logged = time.monotonic()
        self.advance(0)  # a first point, so that one advance is enough for an estimate

    def __enter__(self) -> "Bar":
        return self

    def __exit__(self, *error: object) -> None:
        self._bars.remove_task(self._task.id)

    def advance(self, amount: float) -> None:
        task = self._task
        self._bars.advance(task.id, amount)
        if self._shown and self._shown.disable and time.monotonic() > self._logged + _SECONDS_BETWEEN_LOG_LINES:
            self._logged = time.monotonic()
            say(f"{task.description}: {task.percentage:.0f}%, {timedelta(seconds=task.time_remaining or 0)} left")

    def skip(self, amount: float) -> None:
        """Drop work that need not be done. Counting it as done would make the rest look quick."""
        self._task.total = (self._task.total or 0) - amount

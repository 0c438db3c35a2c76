"""The ways in which a run or a cell can end without a number."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class UsageError(Exception):
    """Bad input. It stops the run, and its message says what to change."""


class CellError(Exception):
    """The cell can have no figure that deserves trust. It fails with this reason, and the other cells go on."""

    def __init__(self, reason: str, *flags: str) -> None:
        super().__init__(reason)
        self.flags = list(flags)


class NotApplicable(CellError):
    """The attack is not defined for this task. The cell is `n/a`, with this reason."""


def describe(error: BaseException) -> str:
    if isinstance(error, UsageError | CellError):
        return str(error)
    return f"{type(error).__name__}: {error}"


@contextmanager
def as_bad_input(context: str) -> Iterator[None]:
    """Whatever goes wrong while loading something that the user named stops the run with one message."""
    try:
        yield
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"{context} {describe(error)}") from error


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    names = sorted(known)
    close = get_close_matches(name, names, n=1)
    return f"Did you mean '{close[0]}'?" if close else f"Known: {', '.join(names) or 'none'}."

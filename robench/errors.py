"""The ways in which a run or a cell can end without a number."""

from collections.abc import Iterable
from difflib import get_close_matches


class UsageError(Exception):
    """Bad input. It stops the run, and its message says what to change."""


class NotApplicable(Exception):
    """The attack is not defined for this task. The cell is `n/a`, with this reason."""


class AttackError(Exception):
    """The attack could not do its job, so its survivors prove nothing. The cell fails."""


def describe(error: BaseException) -> str:
    if isinstance(error, UsageError | NotApplicable | AttackError):
        return str(error)
    return f"{type(error).__name__}: {error}"


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    names = sorted(known)
    close = get_close_matches(name, names, n=1)
    return f"Did you mean '{close[0]}'?" if close else f"Known: {', '.join(names) or 'none'}."

"""The ways in which a run or a cell can end without a number."""

import errno
import re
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
    if full := full_disk(error):
        where = f" for {full.filename}" if full.filename else ""
        return f"The disk has no room{where}. Free some space, and run the same command again."
    return " ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", [])])


def full_disk(error: BaseException | None) -> OSError | None:
    """The error that says so, if any. torch.save hides it behind one of its own."""
    while error and not (isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)):
        error = error.__context__
    return error if isinstance(error, OSError) else None


def is_out_of_memory(error: BaseException) -> bool:
    """Only torch's GPU allocator has an error of its own. Its CPU allocator, CUDA and cuBLAS raise RuntimeError."""
    signs = r"OutOfMemoryError|out of memory|can't allocate memory|ALLOC_FAILED"
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and bool(re.search(signs, repr(error))))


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

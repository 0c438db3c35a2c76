"""File locks that keep processes from doing the same work. The system frees a lock when its holder dies."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from robench import progress


@contextmanager
def try_lock(path: Path) -> Iterator[bool]:
    """Whether this block holds the lock."""
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(path, timeout=0))
        except Timeout:
            is_mine = False
        else:
            is_mine = True
        yield is_mine


def is_locked(path: Path) -> bool:
    if not path.exists():
        return False
    with try_lock(path) as is_mine:
        return not is_mine


def lock_of(file: Path) -> Path:
    return file.with_suffix(".lock")


@contextmanager
def making(file: Path, what: str) -> Iterator[None]:
    """Wait for the sole right to make a file in the cache. Another process may have made it by then."""
    if is_locked(lock_of(file)):
        progress.say(f"Waiting for another process, which is training {what}.")
    with FileLock(lock_of(file)):
        for leftover in file.parent.glob(f".{file.stem}*.partial"):  # of a process that was killed while it wrote
            leftover.unlink()
        yield

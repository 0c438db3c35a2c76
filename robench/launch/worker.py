"""A worker process: its order comes on standard input, and its events go to standard output."""

import gc
import os
import pickle
import signal
import sys
from collections.abc import Sequence
from threading import Thread
from typing import BinaryIO

from robench import progress
from robench.errors import UsageError
from robench.grid.parts import Order
from robench.grid.store import Summary
from robench.startup import importing


class _Relay:
    def __init__(self, stream: BinaryIO) -> None:
        self.stream = stream

    def holds(self, places: Sequence[int]) -> None:
        self.send("holds", places)

    def has(self, place: int, done: int, new: int) -> None:
        self.send("has", place, done, new)

    def concluded(self, place: int, summary: Summary) -> None:
        self.send("concluded", place, summary)

    def send(self, event: str, *values: object) -> None:
        pickle.dump((event, values), self.stream)
        self.stream.flush()


def main(device: str, *ignored_signals: str) -> None:
    for number in ignored_signals:
        signal.signal(int(number), signal.SIG_IGN)
    # Whatever a plugin reads or prints must keep out of these two.
    orders, relay = os.fdopen(os.dup(0), "rb"), _Relay(os.fdopen(os.dup(1), "wb"))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    with importing():
        from robench.grid.plan import make_jobs
        from robench.grid.runner import Runner
        from robench.plugins import Registry

    try:
        order: Order = pickle.load(orders)
    except EOFError:
        return
    Thread(target=_end_with_parent, args=(orders.fileno(),), daemon=True).start()
    try:
        with progress.display():
            registry, here = Registry(order.jobs[0].plugin), {"device": device, "devices": [], "slurm": False}
            jobs = make_jobs((suite.model_copy(update=here) for suite in order.jobs), registry)
            Runner([cell for job in jobs for cell in job.cells()], order, relay).run()
    except UsageError as error:
        relay.send("refused", str(error))


def _end_with_parent(pipe: int) -> None:
    """However the parent ends, its end of the pipe closes."""
    os.read(pipe, 1)
    os._exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
    gc.freeze()  # or Python would spend a second on taking torch apart

"""One worker process for each device. This side only starts them, listens, and replaces one that dies."""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import IO, Any, Self

from robench import progress
from robench.errors import UsageError, as_bad_input
from robench.grid.parts import Order
from robench.grid.tally import Listener

_Events = SimpleQueue[tuple["_Worker", str, tuple[Any, ...]]]


@dataclass(frozen=True)
class Device:
    name: str
    type: str
    visible: str | None = None
    """The worker sees this GPU alone, so that a plugin which says "cuda" gets the right one."""


def find_devices(names: Sequence[str]) -> list[Device]:
    if set(names) == {"cpu"}:
        return [Device(f"cpu {number}", "cpu") for number in range(len(names))]
    numbers = [name.removeprefix("cuda:") for name in names]
    if numbers != ["all"] and not all(number.isdecimal() for number in numbers):
        raise UsageError(f"--devices takes GPUs' numbers such as 0,1, or all, or cpu,cpu. It got {','.join(names)}.")

    import torch

    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    if numbers == ["all"] and not count:
        return find_devices(["cpu"])
    wanted = range(count) if numbers == ["all"] else list(map(int, numbers))
    if max(wanted) >= count:
        raise UsageError(f"--devices names GPU {max(wanted)}, and {count} can be seen. They count from 0.")
    return [Device(f"GPU {n}", "cuda", visible.split(",")[n].strip() if visible else str(n)) for n in wanted]


def threads_each(workers: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0] or max(1, cores // workers))


class Workers:
    """They start at once, so that they import torch while the run is planned."""

    def __init__(self, devices: Sequence[Device], deaf_to: Sequence[int] = ()) -> None:
        self._events: _Events = SimpleQueue()
        # Ctrl-C reaches every process, and is for this one to handle.
        self._start = partial(_Worker, workers=len(devices), deaf_to=(signal.SIGINT, *deaf_to), events=self._events)
        self._workers = list(map(self._start, devices))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for worker in self._workers:
            worker.process.kill()
        for worker in self._workers:
            worker.process.wait()
            with suppress(BrokenPipeError):
                worker.orders.close()

    def carry_out(self, order: Order, listener: Listener) -> str:
        """Returns how the last worker died, if none lived to see all the work done."""
        alive, death, is_done = len(self._workers), "", False
        for number, worker in enumerate(self._workers):
            worker.send(replace(order, worker=number, workers=alive, is_replaceable=True))
        while alive:
            worker, event, values = self._events.get()
            if event == "refused":
                raise UsageError(*values)
            if event == "holds":
                (worker.held,) = values
            elif event != "ended":
                getattr(listener, event)(*values)
            elif (status := values[0]) == 0 and not worker.held:
                alive, is_done = alive - 1, True
            else:
                reason = f"The worker on {worker.device.name} {_how_it_ended(status)}."
                progress.say(reason)
                if worker.held:  # each death fails a cell, so this comes to an end
                    self._workers.append(heir := self._start(worker.device))
                    heir.send(replace(worker.order, lost=(worker.held, reason)))
                else:
                    alive, death = alive - 1, reason
        return "" if is_done else death


class _Worker:
    order: Order

    def __init__(self, device: Device, workers: int, deaf_to: Sequence[int], events: _Events) -> None:
        self.device, self.events, threads = device, events, threads_each(workers)
        self.held: Sequence[int] = []
        own = {"OMP_NUM_THREADS": str(threads), "PYTHONPATH": os.pathsep.join(sys.path), "PYTHONIOENCODING": "utf-8"}
        own |= {"CUDA_VISIBLE_DEVICES": device.visible} if device.visible else {}
        # Not multiprocessing, which would run the caller's script again in each worker.
        command = [sys.executable, "-P", "-u", "-X", "faulthandler", "-m", "robench.launch.worker", device.type]
        command += [str(int(number)) for number in deaf_to]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env=os.environ | own)
        assert self.process.stdin
        self.orders = self.process.stdin
        self._speaker = _in_thread(self._repeat, self.process.stderr)
        _in_thread(self._listen, self.process.stdout)

    def send(self, order: Order) -> None:
        with as_bad_input("An option cannot be sent to the workers."):
            self.order, data = order, pickle.dumps(order)
        with suppress(BrokenPipeError):  # its end is on the way as an event
            self.orders.write(data)
            self.orders.flush()

    def _listen(self, stream: IO[bytes]) -> None:
        try:
            with stream, suppress(EOFError, pickle.UnpicklingError):
                while True:
                    event, values = pickle.load(stream)
                    self.events.put((self, event, values))
        finally:
            status = self.process.wait()
            self._speaker.join(timeout=5)  # its last words come before the news of its death
            self.events.put((self, "ended", (status,)))

    def _repeat(self, stream: IO[bytes]) -> None:
        with stream:
            for line in stream:
                progress.say(f"[{self.device.name}] {line.decode(errors='replace').rstrip()}")


def _in_thread(function: Callable[..., None], *arguments: object) -> Thread:
    thread = Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _how_it_ended(status: int) -> str:
    if status >= 0:
        return f"ended with status {status}"
    hint = ", as happens when memory runs out" * (status == -signal.SIGKILL)
    return f"was killed by signal {-status} ({signal.strsignal(-status)}){hint}"

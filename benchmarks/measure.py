"""What the benchmarks share: a row of results, and the measures in it."""

import argparse
import json
import resource
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from typing import TypeVar

import torch

T = TypeVar("T")

HEADER = ["Job", "Cold", "Warm", "Peer", "Its time", "Ratio", "Result, robench / peer", "Peak memory", "Of the limit"]


@dataclass(frozen=True)
class Row:
    job: str
    cold: float
    """Seconds, the first time in a process."""
    warm: float
    peer: str = ""
    peer_seconds: float | None = None
    result: str = ""
    is_as_strong: bool = True
    memory: float | None = None
    """Bytes."""
    share: float | None = None
    """Of the device's measured rate of matrix multiplication."""
    per_second: float | None = None

    @property
    def ratio(self) -> float | None:
        return self.peer_seconds and self.peer_seconds / self.warm

    def cells(self) -> list[str]:
        def show(value: float | None, form: str) -> str:
            return "" if value is None else form.format(value)

        seconds = [show(each, "{:.3g} s") for each in (self.cold, self.warm, self.peer_seconds)]
        limits = [show(self.memory and self.memory / 1e9, "{:.1f} GB"), show(self.share, "{:.0%}")]
        return [self.job, *seconds[:2], self.peer, seconds[2], show(self.ratio, "{:.2f}x"), self.result, *limits]


def parser(description: str | None, *flags: str) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    for flag in flags:
        made.add_argument(flag, help="as in `robench run`")
    made.add_argument("--json", action="store_true", help="print a line of JSON for each row")
    return made


def print_rows(rows: Iterable[Row], as_json: bool) -> None:
    if not as_json:
        print_header(HEADER)
    for row in rows:
        print(json.dumps(asdict(row)) if as_json else line(row.cells()), flush=True)


def print_header(names: list[str]) -> None:
    print(line(names) + "\n" + "|---" * len(names) + "|", flush=True)


def line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def timed(work: Callable[[], T]) -> tuple[float, T]:
    started = time.perf_counter()
    result = work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started, result


def peak_memory(device: torch.device) -> float:
    """Of this process so far."""
    on_cpu = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else on_cpu


def operations_per_second(device: torch.device, dtype: torch.dtype) -> float:
    size = 8192 if device.type == "cuda" else 2048
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    return 2 * size**3 / min(timed(lambda: matrix @ matrix)[0] for _ in range(5))

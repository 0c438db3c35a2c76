"""A run that only says what it would do."""

import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from robench.grid.settings import Settings
from robench.grid.store import Store
from robench.launch.devices import threads_each
from robench.launch.run import part_of, planned, settled

if TYPE_CHECKING:
    from robench.grid.forecast import Forecast


def dry_run(given: Settings, replay: Path | None, estimate: bool) -> tuple["Forecast", int]:
    """The forecast, with the time to start up, and the number of workers that it counts on."""
    started = time.perf_counter()
    with settled(given, replay) as (given, devices, manifest):
        _, cells = planned(given, manifest)
        import torch

        from robench.grid.estimate import Estimator
        from robench.grid.forecast import forecast

        starting, threads = time.perf_counter() - started, torch.get_num_threads()
        workers = given.array if given.slurm else max(1, len(devices))
        is_elsewhere = cells[0].job.device.type == "cuda" and not torch.cuda.is_available()
        torch.set_num_threads(threads_each(workers) if devices else threads)
        try:
            estimator = Estimator() if estimate and not is_elsewhere else None
            found = forecast(cells, part_of(given), Store(given.out), estimator, workers)
        finally:
            torch.set_num_threads(threads)
    if estimate and is_elsewhere:
        return replace(
            found, problems=["There is no GPU here to measure on: do the dry run on a node with one."]
        ), workers
    return replace(found, seconds=None if found.seconds is None else starting + found.seconds), workers

"""A run as Slurm job arrays, through submitit. Each task is one part of the grid, with one worker."""

import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from threading import current_thread, main_thread
from typing import TYPE_CHECKING, Any

from robench import progress
from robench.errors import UsageError
from robench.grid.parts import Order, Part
from robench.grid.settings import Settings
from robench.grid.tally import Tally
from robench.launch.devices import Device, Workers

if TYPE_CHECKING:
    from robench.grid.plan import Cell

try:
    import submitit
except ImportError:
    raise UsageError("--slurm needs submitit: pip install 'robench[slurm]'") from None

_REQUEUES = 50
_DEFAULTS = {
    "cpu": {"time": "4:00:00", "cpus-per-task": "1"},
    "cuda": {"time": "4:00:00", "cpus-per-task": "4", "gres": "gpu:1", "mem": "32G"},
}
# sbatch refuses two ways of asking for the same thing, so any of these takes the place of the default.
_ALTERNATIVES = {"cpus-per-task": "cpus-per-", "gres": "gpus", "mem": "mem-per-"}
_OURS = {"array", "dependency", "output", "error", "open-mode", "signal", "nodes", "ntasks", "ntasks-per-node"}
_STAGES = {"training": "training", "untrained": "cells", "trained": "the cells that wait for training"}
_MOST_SECONDS_BETWEEN_LOOKS = 30


def cluster_device(settings: Settings) -> str:
    """The type of device that the jobs get: a GPU if the cluster has one."""
    if not shutil.which("sbatch"):
        raise UsageError("--slurm needs sbatch, which is not on the PATH. Under another scheduler, use --shard.")
    if settings.device:
        return settings.device
    partition = sbatch_options(settings.sbatch, "cpu").get("partition")
    found = _slurm("sinfo", "--noheader", "--format=%G", *[f"--partition={partition}"] * bool(partition))
    if found.returncode:
        raise UsageError(f"Slurm does not answer. {found.stderr.strip()}")
    return "cuda" if "gpu" in found.stdout else "cpu"


def sbatch_options(given: Sequence[str], device: str) -> dict[str, str | bool]:
    """From NAME=VALUE, NAME for a switch, and NAME= to drop a default."""
    own: dict[str, str | bool] = {}
    for text in given:
        if not (match := re.fullmatch(r"-{0,2}([a-z][a-z_-]+)(?:=([^\r\n]*))?", text)):
            raise UsageError(f"--sbatch takes one of sbatch's long options, such as partition=gpu. It got {text!r}.")
        own[match[1].replace("_", "-")] = True if match[2] is None else match[2]
    if taken := own.keys() & _OURS:
        raise UsageError(f"robench sets sbatch's '{min(taken)}' itself. --array sets the number of tasks.")
    defaults = {
        name: value
        for name, value in _DEFAULTS.get(device, {}).items()
        if not any(key.startswith(_ALTERNATIVES.get(name, name + "=")) for key in own)
    }
    return {name: value for name, value in {"requeue": True, **defaults, **own}.items() if value}


class Task(submitit.helpers.Checkpointable):
    """Requeued as it is: the store knows what is left."""

    def __call__(self, order: Order, device: str) -> str | None:
        """Returns what was wrong with the input, if anything."""
        os.environ.setdefault("OMP_NUM_THREADS", os.environ.get("SLURM_CPUS_ON_NODE", "1"))
        # Slurm sends its warnings to every process. They are submitit's to answer, and must not read as a crash.
        job = submitit.JobEnvironment()
        try:
            with Workers([Device(job.hostname, device)], deaf_to=(signal.SIGTERM, job._usr_sig())) as workers:
                workers.carry_out(order, Tally({}, progress.Bar("", 0)))
        except UsageError as error:
            return str(error)
        return None


def submit(cells: Sequence["Cell"], order: Order, look: Callable[[], None]) -> str:
    """Wait for the jobs, with a `look` at their progress now and then. Returns why a cell may be left unfinished."""
    settings, device, folder = order.jobs[0], cells[0].job.device.type, order.out.resolve() / "slurm"
    if re.search(r"[%\\\r\n\"']", str(folder)):
        raise UsageError(f"Slurm cannot keep its logs in {folder}: choose an --out without quotes, % or \\.")
    options = sbatch_options(settings.sbatch, device)
    jobs: list[submitit.Job[str | None]] = []

    def array(whole: Part, pieces: int, after: Sequence[submitit.Job[Any]] = ()) -> None:
        count = min(pieces, settings.array) if whole.stage != "training" else pieces
        # To submitit each run of a task is past this `time`, so every requeue counts toward the limit.
        executor = submitit.SlurmExecutor(folder, max_num_timeout=_REQUEUES)
        executor.update_parameters(
            job_name=f"robench-{whole.stage}",
            time=0,
            wckey=None,
            stderr_to_stdout=True,
            # A training that fails has failed its own cells, and must not hold up the others.
            dependency=f"afterany:{_array_id(after[0])}" if after else None,
            srun_args=[f"--cpus-per-task={options['cpus-per-task']}"] if "cpus-per-task" in options else [],
            additional_parameters=options,
        )
        orders = [replace(order, part=replace(whole, number=number, count=count)) for number in range(count)]
        if orders:
            jobs.extend(executor.map_array(Task(), orders, [device] * count))
            progress.say(f"Slurm job {_array_id(jobs[-1])}: {_STAGES[whole.stage]}, as an array of {count}.")

    with _cancelling(jobs):
        try:
            own = {name: value for name, value in os.environ.items() if name.startswith(("SLURM_CONF", "SBATCH_"))}
            with submitit.helpers.clean_env():  # of a job that this process may itself be in
                os.environ.update(own)
                array(Part(stage="training"), len(Part().trainings(cells)))
                training = list(jobs)
                for part, after in ((Part(stage="untrained"), []), (Part(stage="trained"), training)):
                    array(part, sum(map(len, part.portions(cells).values())), after)
        except submitit.core.utils.FailedJobError as error:
            raise UsageError(f"Slurm refused the job: {error}".strip()) from None
        progress.say(f"The logs are in {folder}. Ctrl-C cancels the jobs. They go on if this terminal closes.")
        _wait(jobs, look)
    return f"Its Slurm job ended before it was done: see the logs in {folder}."


def _wait(jobs: Sequence[submitit.Job[str | None]], look: Callable[[], None]) -> None:
    """By squeue, since submitit asks sacct, which a cluster without accounting lacks."""
    arrays, started, unread = set(map(_array_id, jobs)), time.monotonic(), list(jobs)
    while True:
        queue = _slurm("squeue", "--me", "--all", "--noheader", "--format=%F")
        for job in [job for job in unread if job.paths.result_pickle.exists()]:
            unread.remove(job)
            outcome, problem = submitit.core.utils.pickle_load(job.paths.result_pickle)
            if outcome == "success" and problem:
                raise UsageError(problem)
        look()
        if not unread or (queue.returncode == 0 and arrays.isdisjoint(queue.stdout.split())):
            return
        time.sleep(min(_MOST_SECONDS_BETWEEN_LOOKS, 1 + (time.monotonic() - started) / 30))


@contextmanager
def _cancelling(jobs: list[submitit.Job[Any]]) -> Iterator[None]:
    """Whatever stops the block, Ctrl-C and SIGTERM too, cancels the jobs."""
    stops = (signal.SIGINT, signal.SIGTERM) if current_thread() is main_thread() else ()
    before = {number: signal.signal(number, signal.default_int_handler) for number in stops}
    try:
        yield
    except BaseException:
        if jobs:
            _slurm("scancel", *set(map(_array_id, jobs)))
            progress.say("Cancelled the Slurm jobs. Finished work is kept.")
        raise
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _array_id(job: submitit.Job[Any]) -> str:
    return job.job_id.partition("_")[0]


def _slurm(*command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True, check=False)

"""--slurm, against the real Slurm that tools/slurm_loopback.sh starts."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from grids import all_records, calls, flags, held, is_alive, until

import robench
from robench.grid.settings import read_settings
from robench.launch.slurm import sbatch_options

needs_slurm = pytest.mark.skipif("ROBENCH_TEST_SLURM" not in os.environ, reason="ROBENCH_TEST_SLURM is not set")


@pytest.fixture
def submit(monkeypatch, tmp_path):
    """Start `robench run --slurm`. Returns it, and a function that lists its running tasks."""
    monkeypatch.setenv("SLURM_CONF", os.environ["ROBENCH_TEST_SLURM"])
    started = []

    def running():
        lines = slurm("squeue", "--noheader", "--states=R", "--format=%i %k").splitlines()
        return [line.split()[0] for line in lines if line.endswith(" " + tmp_path.name)]

    def start(*arguments):
        command = [
            sys.executable,
            "-m",
            "robench",
            "run",
            "--slurm",
            "--sbatch",
            f"comment={tmp_path.name}",
            *arguments,
        ]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True))
        return started[-1], running

    yield start
    for process in started:
        process.terminate()


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@needs_slurm
def test_an_array_that_is_requeued_gives_the_records_of_one_process(grid, submit, monkeypatch):
    grid |= {"defense": "tecoa:steps=6"}
    robench.run(**grid, out="one")
    whole = len(calls())
    monkeypatch.setenv("ROBENCH_CACHE", str(Path("new cache").absolute()))
    Path("hold").touch()
    run, running = submit(*flags(grid), "--array", "2", "--out", "my runs", "--json")
    workers = until(lambda: len(held()) == 2 and held())
    assert [cell["status"] for cell in robench.status("my runs")] == ["done", "done", "running"]

    # One as pre-emption does it, and the other as the warning before a time limit does.
    tasks = running()
    slurm("scontrol", "requeue", tasks[0])
    slurm("scancel", "--signal=USR2", tasks[1])
    until(lambda: not any(map(is_alive, workers)))
    Path("hold").unlink()
    out, err = run.communicate(timeout=240)
    assert run.returncode == 0 and [cell["status"] for cell in json.loads(out)] == ["done"] * 3, err
    assert len(calls()) == whole + 2 and all_records("my runs") == all_records("one")

    logs = {file.name: file.read_text() for file in Path("my runs/slurm").glob("*.out")}
    assert sorted((log.count("Starting with"), log.count("Training tecoa")) for log in logs.values()) == [
        (1, 1),
        (2, 0),
        (2, 0),
    ]


@needs_slurm
def test_stopping_the_command_cancels_its_jobs(grid, submit):
    Path("hold").touch()
    run, running = submit(*flags(grid | {"defense": "none"}), "--array", "1")
    (worker,) = until(held)
    run.send_signal(signal.SIGTERM)
    assert "Cancelled" in run.communicate(timeout=60)[1] and run.returncode != 0
    until(lambda: not is_alive(worker) and not running())
    assert until(lambda: [cell["status"] for cell in robench.status()] == ["done", "done", "pending"])


@needs_slurm
def test_a_job_that_slurm_refuses_is_bad_input(cli, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", os.environ["ROBENCH_TEST_SLURM"])
    status, _, err = cli("run", "--slurm", "--sbatch", "partition=nowhere")
    assert status == 2 and "invalid partition" in err


def test_an_option_takes_the_place_of_the_default_that_it_would_clash_with():
    assert sbatch_options([], "cuda").keys() == {"requeue", "time", "cpus-per-task", "gres", "mem"}
    given = ["--gpus-per-node=h100:1", "mem_per_cpu=8G", "cpus-per-task=", "exclusive", "time=30"]
    wanted = {"requeue": True, "gpus-per-node": "h100:1", "mem-per-cpu": "8G", "exclusive": True, "time": "30"}
    assert sbatch_options(given, "cuda") == wanted
    for bad in ("comment=a\ntouch x", "array=1-4", "-p gpu"):
        with pytest.raises(robench.UsageError, match="sbatch"):
            sbatch_options([bad], "cuda")


def test_a_time_that_yaml_reads_as_a_number_is_refused():
    Path("grid.yaml").write_text("sbatch: {partition: gpu, exclusive: true, qos: 0, mem: null, time: '4:00:00'}")
    assert read_settings("grid.yaml", {}).sbatch == ["partition=gpu", "exclusive", "qos=0", "mem=", "time=4:00:00"]
    Path("grid.yaml").write_text("sbatch: {time: 4:00:00}")
    with pytest.raises(robench.UsageError, match="in quotes"):
        read_settings("grid.yaml", {})

"""A grid spread over workers and parts gives the records of one process, and survives them."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
import traceback
from collections import Counter
from itertools import chain
from pathlib import Path

import pytest
import torch
from grids import all_records, calls, flags, held, is_alive, until

import robench
from robench.grid.parts import Part
from robench.grid.plan import plan
from robench.grid.settings import read_settings
from robench.launch.devices import find_devices


def test_workers_give_the_records_of_one_process_and_a_dead_one_fails_only_its_cells(grid, cli, monkeypatch):
    robench.run(**grid, out="one")
    whole = Counter(call[1:] for call in calls())
    monkeypatch.setenv("ROBENCH_CACHE", "new cache")

    Path("crash").touch()
    status, out, err = cli("run", *flags(grid | {"defense": "none"}), "--devices", "cpu", "--json")
    cells = json.loads(out)
    assert status == 1 and [cell["status"] for cell in cells] == ["done", "failed", "done"]
    assert "killed by signal 11" in cells[1]["reason"] and cells[1]["robust"] is None
    assert "plugin.py" in err  # where it died
    assert [cell["reason"] for cell in robench.status()] == [cell["reason"] for cell in cells]
    assert "Not run" not in (report := robench.report()) and "| -    | none    |" in report
    first = Counter(call[1:] for call in calls() if call[1] != 4)

    Path("crash").unlink()
    status, _, err = cli("run", *flags(grid), "--devices", "cpu,cpu")
    assert status == 0 and err.count("Training tecoa") == 1
    assert first + Counter(call[1:] for call in calls()) == whole
    assert all_records("runs") == all_records("one")


def test_three_parts_give_the_records_of_one_process(grid, cli):
    robench.run(**grid, out="one")
    whole, parts = calls(), []
    for part in ("2/3", "0/3", "1/3"):
        assert cli("run", *flags(grid), "--shard", part)[:2] == (0, "")
        parts.append(calls())
        assert (part == "1/3") == all(cell["status"] == "done" for cell in robench.status())
    assert sorted(chain(*parts)) == sorted(whole) and {len(part) for part in parts} == {6}
    assert all_records("runs") == all_records("one")


def test_parts_with_folders_of_their_own_are_merged_by_copying(grid):
    for part in (1, 2):
        robench.run(**grid, shard=f"{part}/2", out=f"part{part}")
        shutil.copytree(f"part{part}", "runs", dirs_exist_ok=True)
    calls()
    assert set(robench.run(**grid).status) == {"done"} and calls() == []


@pytest.mark.parametrize("count", [2, 3, 4, 7])
def test_parts_share_out_each_attack_evenly_and_every_defense(count):
    grid = {"defense": "none,tecoa", "attack": "pgd20,aa", "eps": [f"{size}/255" for size in range(1, 8)], "n": 300}
    (job,) = plan(read_settings(None, grid | {"device": "cpu"}))
    cells = list(job.cells())
    parts = [
        [(place, each) for place, own in Part(n, count).portions(cells).items() for each in own] for n in range(count)
    ]
    assert sorted(chain(*parts)) == [(place, number) for place in range(28) for number in range(3)]
    for kind, most in ((("aa",), 1), (("aa", "tecoa"), 2)):
        names = [(cell.attack.name, cell.defense.name)[: len(kind)] for cell in cells]
        shares = [sum(names[place] == kind for place, _ in part) for part in parts]
        assert max(shares) - min(shares) <= most


@pytest.mark.skipif(not hasattr(os, "fork"), reason="a new interpreter for each start would take minutes")
@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_runs_that_share_a_folder_and_are_killed_30_times_lose_at_most_a_shard_each(grid, monkeypatch):
    grid |= {"n": 120}
    started = time.monotonic()
    robench.run(**grid, out="one")
    whole, seconds, chance = len(calls()), time.monotonic() - started, random.Random(0)
    monkeypatch.setenv("ROBENCH_CACHE", "new cache")

    def start():
        if process := os.fork():
            return process
        try:
            os._exit(int(set(robench.run(**grid).status) != {"done"}))
        finally:
            traceback.print_exc()
            os._exit(2)

    def shards():
        return len(list(Path("runs").glob("shards/*/[!.]*.json")))

    for _ in range(30):
        before, both = shards(), [start(), start()]
        if chance.random() < 0.6 and before < whole:  # or it would never get beyond its start
            until(lambda: shards() > before, 20)  # noqa: B023
        time.sleep(chance.uniform(0, seconds / 20))
        for process in both:
            os.kill(process, signal.SIGKILL)
        for process in both:
            os.waitpid(process, 0)
        assert len(calls()) - (shards() - before) <= len(both)
    assert shards() > 0 and "running" not in {cell["status"] for cell in robench.status()}
    before = shards()
    assert [os.waitpid(process, 0)[1] for process in [start(), start()]] == [0, 0]
    assert len(calls()) == whole - before and shards() == whole
    assert all_records("runs") == all_records("one")


@pytest.mark.parametrize(("number", "more"), [(signal.SIGINT, []), (signal.SIGTERM, ["--devices", "cpu"])])
def test_a_signal_stops_a_run_even_if_the_attack_swallows_it(number, more, grid, cli):
    grid |= {"defense": "none"}
    Path("hold").touch()
    command = [sys.executable, "-m", "robench", "run", *flags(grid), *more]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run:
        try:
            (worker,) = until(held)
            assert [cell["status"] for cell in robench.status()] == ["done", "done", "running"]
            assert "2 done, 0 failed, 1 running, 0 pending" in cli("status")[1]
        finally:
            run.send_signal(number)
        assert "Finished work is kept" in (err := run.communicate(timeout=60)[1]) and "Traceback" not in err
    assert run.returncode == -number
    until(lambda: not is_alive(worker))
    assert [(cell["status"], cell["done"]) for cell in robench.status()] == [("done", 40), ("done", 40), ("pending", 0)]
    Path("hold").unlink()
    calls()
    robench.run(**grid)
    assert {steps for _, steps, *_ in calls()} == {5}


def test_bad_input_that_only_a_worker_meets_stops_the_run(cli):
    Path("weights.pt").write_text("no weights")
    status, out, err = cli("run", "--defense", "tecoa:checkpoint=weights.pt", "--devices", "cpu")
    assert (status, out) == (2, "") and "weights.pt" in err.splitlines()[-1] and "Traceback" not in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--devices 0,cpu", "GPUs' numbers"),
        ("--devices 99", "GPU 99"),
        ("--device 0,1", "--devices"),
        ("--devices cpu --device cpu", "not both"),
        ("--shard 4/3", "2/8"),
        ("--shard 1/0", "2/8"),
        ("--shard 1", "2/8"),
        ("--slurm --shard 1/2", "not both"),
        ("--sbatch time=10", "need --slurm"),
    ],
)
def test_a_launch_that_cannot_be_is_refused(arguments, message, cli):
    status, _, err = cli("run", *arguments.split())
    assert status == 2 and message in err and not Path("runs").exists()


def test_gpus_are_counted_among_the_visible_ones(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,GPU-ab,7")
    assert [device.visible for device in find_devices(["all"])] == ["4", "GPU-ab", "7"]
    assert [device.visible for device in find_devices(["2", "cuda:0"])] == ["7", "4"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_two_workers_on_a_gpu_agree_with_one_process(grid):
    one, two = robench.run(**grid, out="one"), robench.run(**grid, devices="0,0")
    assert set(two.status) == {"done"} and all(paths == ["fast-fp16"] for paths in two.paths)
    assert (one.robust - two.robust).abs().max() <= 1 / 40


def test_workers_that_die_before_any_work_fail_the_cells_and_are_not_started_again(plugin, cli):
    file = plugin("attacks", f"import os\nit = print\nif os.getpid() != {os.getpid()}:\n    os._exit(3)")
    status, out, _ = cli("run", "--plugin", file, "--devices", "cpu", "--json")
    (cell,) = json.loads(out)
    assert status == 1 and cell["status"] == "failed" and "ended with status 3" in cell["reason"]

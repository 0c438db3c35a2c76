"""The runner through the command line: two workers against one, estimates, a grid of 5,000 cells, and SIGKILL.

python benchmarks/launch.py [workers] [estimates] [large] [kills]
"""

import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, suppress
from pathlib import Path
from typing import Any

from robench.grid.store import Store

COMMAND = [sys.executable, "-m", "robench"]
GRID = "--defense none,tecoa,pmg,fare --attack pgd20,cw,aa -n 256"
ESTIMATED = [
    "",
    "--attack aa",
    "--defense maxexp --attack aa",
    "--defense none,tecoa,pmg,fare,maxexp --attack pgd20,cw -n 1000",
    "--defense ttc --attack pgd20 -n 50",
    "--defense tecoa --attack aa-fast --eps 2/255,16/255 -n 256 --devices cpu,cpu",
    "--suite demo-retrieval --attack pgd20,bert-attack,sga",
    "--suite demo-vqa --defense none,geodefend --attack apgd",
]
UNITS = {"s": 1, "min": 60, "h": 3600}


def robench(arguments: str, cache: str = "cache") -> tuple[float, str]:
    """Its seconds, and its standard error."""
    started, own = time.perf_counter(), {"OMP_NUM_THREADS": "1", "ROBENCH_CACHE": cache}
    done = subprocess.run([*COMMAND, *arguments.split()], env=os.environ | own, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - started, done.stderr


def records(out: str) -> list[dict[str, Any]]:
    store = Store(Path(out))
    return [
        {record.id: record for name in summary["shards"] for record in store.shard(name).records}
        for summary in store.summaries()
    ]


def workers() -> None:
    """Each trains its own defenses."""
    one, _ = robench(f"run {GRID} --out one", "cache-one")
    before = sum(os.times()[2:4])
    two, _ = robench(f"run {GRID} --out two --devices cpu,cpu", "cache-two")
    print(f"The two kept {(sum(os.times()[2:4]) - before) / two:.2f} cores busy.")
    print(f"{GRID}: one worker {one:.0f} s, two {two:.0f} s, {one / two:.2f}x.")
    print(f"Same records: {records('one') == records('two')}")


def estimates() -> None:
    for number, grid in enumerate(ESTIMATED):
        spent, said = robench(f"run {grid} --out {number} --dry-run", f"dry-{number}")
        found = re.search(r"Estimate: ([\d.]+) (\w+)", said)
        assert found, said
        estimate = float(found[1]) * UNITS[found[2]]
        seconds, _ = robench(f"run {grid} --out {number}", f"cache-{number}")
        figures = f"dry run {spent:.0f} s, estimate {estimate:.0f} s, run {seconds:.0f} s, {estimate / seconds:.2f}x"
        print(f"{grid or 'the demo'}: {figures}")


def large() -> None:
    attacks = " ".join(f"--attack pgd20:steps={steps}" for steps in range(1, 6))
    grid = f"run --defense none,tecoa {attacks} --eps {','.join(f'{size / 1000}' for size in range(1, 51))}"
    grid += f" --seed {','.join(map(str, range(10)))} -n 4 --examples 0"
    reports = ("status", "report", "report --format html", "compare tecoa none", "board add board")
    for arguments in (f"{grid} --dry-run", f"{grid} --devices cpu,cpu", f"{grid} --dry-run", *reports):
        print(f"5,000 cells, {arguments.replace(grid, 'run')}: {robench(arguments)[0]:.1f} s")


def kills() -> None:
    """Two workers. A third of the time the parent alone is killed, a third one worker, and else all of them."""
    grid = "run --defense none,tecoa --attack pgd20,aa-fast -n 1000 --batch-size 16 --devices cpu,cpu"
    robench(f"{grid} --out calm", "cache-calm")
    chance, own = random.Random(0), {"OMP_NUM_THREADS": "1", "ROBENCH_CACHE": "cache-killed"}
    for _ in range(30):
        command = [*COMMAND, *grid.split(), "--out", "killed"]
        quiet = subprocess.DEVNULL
        run = subprocess.Popen(command, env=os.environ | own, stdout=quiet, stderr=quiet, start_new_session=True)
        time.sleep(chance.uniform(4, 11))
        children = subprocess.run(["pgrep", "-P", str(run.pid)], capture_output=True, text=True).stdout.split()
        with suppress(ProcessLookupError):
            os.kill(chance.choice([run.pid, -run.pid, int(children[0]) if children else run.pid]), signal.SIGKILL)
            time.sleep(0.5)
            os.killpg(run.pid, signal.SIGKILL)
        run.wait()
    stored = len(list(Path("killed").glob("shards/*/[!.]*.json")))
    robench(f"{grid} --out killed", "cache-killed")
    calm, killed = (len(list(Path(out).glob("shards/*/[!.]*.json"))) for out in ("calm", "killed"))
    print(f"30 kills, with {stored} shards stored by the last. In the end {killed} shards, and {calm} undisturbed.")
    print(f"Same records: {records('calm') == records('killed')}")


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (workers, estimates, large, kills)}
    for name in sys.argv[1:] or jobs:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            jobs[name]()

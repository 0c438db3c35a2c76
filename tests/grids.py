"""A small grid whose attack logs its calls, and can be made to misbehave by files in the working folder."""

import json
import time
from pathlib import Path

from robench.grid.store import Store

ATTACK = """
import os, signal, time
from robench_plugins.attacks.pgd import pgd

def it(objective, batch, budget, seeds, *, steps: int = 3):
    with open("calls.log", "a") as log:
        log.write(f"{os.getpid()} {steps} {objective.batch_size} {len(batch)}\\n")
    if steps == 4 and Path("crash").exists():
        os.kill(os.getpid(), signal.SIGSEGV)
    while steps == 5 and Path("hold").exists():
        Path(f"held.{os.getpid()}").touch()
        try:
            time.sleep(0.05)
        except BaseException:
            return batch.images
    return pgd(objective, batch, budget, seeds, steps=steps)
"""
GRID = {"defense": ["none", "tecoa:steps=6"], "attack": ["it", "it:steps=4", "it:steps=5"], "n": 40, "batch_size": 4}


def flags(settings):
    listed = {name: value if isinstance(value, list) else [value] for name, value in settings.items()}
    names = {name: "-n" if name == "n" else "--" + name.replace("_", "-") for name in settings}
    return [str(part) for name, values in listed.items() for value in values for part in (names[name], value)]


def calls():
    """The process, steps, batch size and samples of each call of the attack since the last look."""
    log = Path("calls.log")
    lines = log.read_text().splitlines() if log.exists() else []
    log.unlink(missing_ok=True)
    return [tuple(map(int, line.split())) for line in lines]


def all_records(out):
    """By cell, in the order of the report. A record's `example` is a hash of the attacked images."""
    found = []
    for summary in Store(Path(out)).summaries():
        shards = [json.loads(Path(out, name).read_text()) for name in summary["shards"]]
        records = {record["id"]: record for shard in shards for record in shard["records"]}
        assert len(records) == summary["cell"]["n"]
        found.append((summary["cell"]["labels"], records))
    return found


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


def held():
    """The processes that wait inside the attack."""
    return [int(file.suffix[1:]) for file in Path().glob("held.*")]


def is_alive(process):
    """A killed process reads as a zombie once its first thread has gone, and holds its locks until its last has."""
    try:
        threads = list(Path(f"/proc/{process}/task").iterdir())
        return len(threads) > 1 or Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False

"""Too little memory, a full disk and damaged files: each fails only what it touches, and the same command mends it."""

import errno
import json
import os
from pathlib import Path

import pytest
import torch
from grids import all_records, calls, flags
from safetensors.torch import load_file

import robench
from robench.grid import subject
from robench.grid.plan import plan
from robench.grid.settings import read_settings
from robench.training import resume

NEEDY = """
def it(model, *, room: int = 1000, error: str = "torch.OutOfMemoryError('CUDA out of memory')"):
    def step(images):
        if len(images) > room:
            raise eval(error)
        return images * 0.9
    return model.with_input(step)
"""


@pytest.mark.parametrize("error", ["torch.OutOfMemoryError()", "MemoryError()", "torch.empty(2**60)"])
def test_a_batch_that_does_not_fit_is_halved_and_the_draws_stay(error, plugin, records, capsys):
    settings = {"plugin": plugin("defenses", NEEDY), "attack": "pgd20:steps=3", "n": 70, "precision": "fp64"}
    robench.run(defense="it", out="roomy", **settings)
    assert robench.run(defense={"it": {"room": 20, "error": error}}, **settings).status[0] == "done"
    assert "batches of 16" in (err := capsys.readouterr().err) and "batches of 8" not in err
    roomy, tight = records("roomy"), records()
    for name, record in roomy.items():
        assert tight[name] | {"example": None} == record | {"example": None}
        if record["example"]:
            ours, theirs = (
                load_file(f"{out}/{each[name]['example']}") for out, each in (("runs", tight), ("roomy", roomy))
            )
            torch.testing.assert_close(ours[record["key"]], theirs[record["key"]], atol=1e-12, rtol=0)


def test_a_cell_that_never_fits_fails_and_leaves_the_next_its_batch_size(grid, plugin):
    greedy = plugin("attacks", "def it(*given):\n    raise torch.OutOfMemoryError('full')", "greedy.py")
    greedy.write_text(greedy.read_text().replace("Entry('it'", "Entry('greedy'"))
    cells = robench.run(attack="greedy,it", plugin=[grid["plugin"], greedy], n=8, batch_size=8)
    assert list(cells.status) == ["failed", "done"] and "Smaller batches did not help" in cells.reason[0]
    assert [size for _, _, size, _ in calls()] == [8]


def test_training_halves_its_micro_batch_but_never_splits_a_loss_that_takes_whole_batches(plugin):
    source = """
    from robench.training import finetune
    @finetune()
    def it(training, *, room: int = 99):
        def loss(batch, seeds):
            if len(batch) > room:
                raise torch.OutOfMemoryError("full")
            return training.losses(training.fool(batch, seeds, steps=1), batch).mean()
        return loss
    """
    file = plugin("defenses", source)
    Path("whole.yaml").write_text("training: {micro_batch: null}")
    roomy, tight = (load_file(robench.train(f"it:steps=2,precision=fp64,room={n}", plugin=file)) for n in (99, 10))
    torch.testing.assert_close(tight, roomy)
    (cell,) = robench.run(defense="it:steps=2,room=10", plugin=file, suite="demo,whole.yaml", n=2).itertuples()
    assert cell.status == "failed" and "micro_batch" in cell.reason


def test_the_first_batch_size_is_the_largest_whose_activations_fit(model, monkeypatch):
    (job,) = plan(read_settings(None, {"device": "cpu"}))
    sizes = []
    for room in (1, 2**22, 2**23, 2**40):
        monkeypatch.setattr(subject, "room_for_activations", lambda device, room=room: room)
        sizes.append(subject.fitting_batch_size(model, job))
    assert sizes[0] == 1 < sizes[1] and sizes[2] == 2 * sizes[1] and sizes[3] == 256


@pytest.fixture
def disk(monkeypatch):
    """Writes fail while `full` says so of the file's path."""

    class Disk:
        full = staticmethod(lambda path: False)

    def fsync(descriptor, fsync=os.fsync):
        if Disk.full(str(Path(f"/proc/self/fd/{descriptor}").readlink())):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    return Disk


def test_a_disk_that_fills_up_fails_the_cells_that_need_it_and_wastes_no_more_work(grid, disk, cli):
    grid |= {"defense": "none"}
    robench.run(**grid, out="whole")
    robench.run(**grid | {"attack": "it:steps=5"})
    calls()
    disk.full = lambda path: len(list(Path("runs").glob("shards/*/*.json"))) >= 3 + 4
    status, out, err = cli("run", *flags(grid), "--json")
    cells = json.loads(out)
    assert status == 1 and [cell["status"] for cell in cells] == ["done", "failed", "done"]
    assert "The disk has no room for runs/" in cells[1]["reason"] and "Traceback" not in err
    assert len(calls()) == 4 and not list(Path("runs").rglob("*.partial"))
    status, _, err = cli("run", *flags(grid))
    assert status == 2 and "no room" in err and calls() == []

    disk.full = lambda path: False
    robench.run(**grid)
    assert len(calls()) == 2 and all_records("runs") == all_records("whole")


def test_a_full_cache_fails_the_cells_of_the_defense_that_is_being_trained(disk, monkeypatch):
    monkeypatch.setenv("ROBENCH_CACHE", "cache")
    monkeypatch.setattr(resume, "_SECONDS_BETWEEN_SAVES", 0)
    settings = {"defense": ["tecoa:steps=2", "none"], "attack": "pgd20,cw", "n": 4}
    disk.full = lambda path: "/cache/" in path
    cells = robench.run(**settings)
    assert list(cells.status) == ["failed", "failed", "done", "done"] and "no room for cache/trained" in cells.reason[0]
    disk.full = lambda path: False
    assert set(robench.run(**settings).status) == {"done"}


@pytest.mark.parametrize("kind", ["shards/*", "cells", "notes", "manifests", "examples"])
@pytest.mark.parametrize("content", [b"", b'{"format": 2}', b"\0\xff"], ids=["empty", "hollow", "binary"])
def test_any_damaged_file_is_mended_by_the_same_command(kind, content, grid, cli):
    arguments = flags(grid | {"defense": "none", "attack": "it", "n": 20})
    cli("run", *arguments)
    before, _ = all_records("runs"), calls()
    min(Path("runs").glob(f"{kind}/*.*")).write_bytes(content)
    assert cli("status")[0] == 0 and cli("report")[0] == 2 * (kind == "cells")
    assert cli("run", *arguments, "--dry-run", "--no-estimate")[0] == 0
    assert cli("run", *arguments)[0] == 0 and len(calls()) == (kind in ("shards/*", "examples"))
    assert all_records("runs") == before
    assert "damaged" not in cli("run", *arguments)[2] and "1 done" in cli("status")[1]


def test_a_failure_before_the_weights_are_known_still_keeps_a_defense_out_of_the_ranking():
    robench.run(defense=["none", "tecoa:steps=2"], attack="pgd20,cw", n=4)
    for file in Path("runs/cells").iterdir():
        if (summary := json.loads(file.read_text()))["cell"]["attack"] == "cw":
            summary["cell"] |= {"status": "failed", "reason": "It died.", "clean": None, "robust": None, "metrics": {}}
            summary["cell"]["fingerprints"] |= {"model": None, "defense": None}
            file.write_text(json.dumps(summary))
    report = robench.report()
    assert report.count("Ranking") == 1 and report.count("| -    |") == 2 and "code in brackets" not in report

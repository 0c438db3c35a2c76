"""What a run would do, how far it has come, and how it is repeated."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from grids import all_records, calls

import robench
from robench import rehearsal
from robench.search import Budget, Seeds
from robench_plugins.attacks.pgd import pgd


def missing(**settings):
    return list(robench.run(**settings, dry_run=True, estimate=False).missing)


def test_a_dry_run_tells_what_a_run_then_computes(grid):
    grid |= {"attack": ["it"], "n": 50}
    assert missing(**grid) == [50, 50] and not Path("runs").exists()
    robench.run(**grid)
    calls()
    grid |= {"attack": ["it", "it:steps=4"], "n": 100}
    assert missing(**grid) == [50, 100, 50, 100]
    assert missing(**grid, shard="1/2") != missing(**grid, shard="2/2")
    assert sum(missing(**grid, shard="1/2") + missing(**grid, shard="2/2")) == 300
    before = set(Path("runs").glob("shards/*/*"))
    robench.run(**grid)
    new = [json.loads(file.read_text()) for file in set(Path("runs").glob("shards/*/*")) - before]
    assert sum(len(shard["records"]) for shard in new) == 300
    assert missing(**grid) == missing(**grid | {"n": 7}) == [0] * 4


@pytest.mark.parametrize("change", ["weights", "attack", "image", "precision"])
def test_a_dry_run_and_status_see_what_makes_results_stale(change, grid, folders, tecoa):
    shutil.copy(tecoa, "weights.safetensors")
    settings = {"model": "demo", "dataset": folders(), "attack": "it", "plugin": grid["plugin"]}
    settings["defense"] = "tecoa:checkpoint=weights.safetensors"
    robench.run(**settings)
    if change == "weights":
        robench.train("tecoa:steps=1", out="weights.safetensors")
    elif change == "attack":
        grid["plugin"].write_text(grid["plugin"].read_text() + "\nEDITED = True\n")
    elif change == "image":
        shutil.copy("clothes/coat/0.png", "clothes/bag/0.png")
    else:
        settings["precision"] = "fp64"
    assert missing(**settings) == [1 if change == "image" else 12]
    (idle,) = [
        part for part in ("1/2", "2/2") if robench.run(**settings, shard=part, dry_run=True, estimate=False).empty
    ]
    assert robench.run(**settings, shard=idle).empty  # it asks for the cell, which is the other part's
    assert [cell["status"] for cell in robench.status()] == ["pending"]


def test_an_estimate_keeps_nothing_and_ranks_the_attacks(monkeypatch, cli):
    monkeypatch.setenv("ROBENCH_CACHE", "cache")
    status, out, err = cli("run", "--defense", "tecoa", "--attack", "pgd20,aa", "-n", 16, "--dry-run")
    assert status == 0 and out.count("16 missing  about") == 2 and "Estimate:" in err and "Step" not in err
    assert not list(Path().iterdir())


def test_a_rehearsal_counts_the_steps_that_it_skips(robust, monkeypatch):
    objective, batch = robust
    ticks = []

    def counted(images, logits=objective.logits):
        ticks.append(len(images) * images.requires_grad)
        return logits(images)

    monkeypatch.setattr(objective, "logits", counted)
    monkeypatch.setattr(rehearsal.time, "perf_counter", lambda: float(sum(ticks)))
    attack = lambda: pgd(objective, batch, Budget("linf", 8 / 255), Seeds.of(0, range(len(batch))), steps=60)  # noqa: E731
    with rehearsal.rehearse(60) as now:
        attack()
        for _ in rehearsal.abridged(range(100), 100):
            ticks.append(3)
        estimate, spent = now.now() - 300, sum(ticks)
    ticks.clear()
    attack()
    assert spent < sum(ticks) / 5 and sum(ticks) <= estimate < 1.2 * sum(ticks)


def test_a_cell_that_cannot_be_measured_has_no_estimate(plugin, cli):
    file = plugin("attacks", "def it(*given):\n    raise KeyError('oops')")
    status, out, err = cli("run", "--attack", "it,pgd20", "--plugin", file, "-n", 4, "--dry-run", "--json")
    assert status == 0 and [cell["estimate"] is None for cell in json.loads(out)] == [True, False]
    assert "oops" in err and "Estimate:" not in err


def test_status_and_report_tell_of_unfinished_cells(grid, cli):
    robench.run(**grid | {"attack": ["it", "gbda:steps=1"], "defense": "none", "n": 8, "words": 1})
    robench.run(**grid | {"defense": "none", "attack": "it"}, shard="1/3")
    states = {cell["attack"]: (cell["status"], cell["done"], cell["n"]) for cell in robench.status()}
    assert states == {"it": ("pending", 16, 40), "gbda": ("done", 8, 8)}
    assert "16 of 40 samples done" in cli("status")[1] and "not finished" in cli("report")[2]
    assert cli("status", "nowhere")[0] == 2
    script = "import sys, robench; robench.status(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_results_of_earlier_releases_have_a_status():
    for folder in Path(__file__).with_name("stored").glob("format-*"):
        assert {cell["status"] for cell in robench.status(folder)} == {"done"}


def test_a_run_is_repeated_from_its_manifest_alone(grid, folders, monkeypatch, tmp_path, capsys):
    folders()
    Path("suite.yaml").write_text("training: {steps: 3}\noptions: {it: {steps: 2}}\ntemplate: 'a {}'")
    Path("grid.yaml").write_text("model: demo\ndataset: [clothes, demo]\nsuite: suite.yaml\neps: [0.01, 4/255]")
    first = robench.run("grid.yaml", defense="tecoa", attack="it", plugin=grid["plugin"], seed="1,0", n=6)
    (manifest,) = Path("runs/manifests").iterdir()
    Path("elsewhere").mkdir()
    manifest.rename("elsewhere/record.json")
    for file in ("suite.yaml", "grid.yaml"):
        Path(file).unlink()
    monkeypatch.chdir("elsewhere")
    capsys.readouterr()
    again = robench.run(replay="record.json")
    assert all_records("runs") == all_records("../runs") and "may differ" not in capsys.readouterr().err
    assert again.drop(columns="seconds").equals(first.drop(columns="seconds"))

    with pytest.raises(robench.UsageError, match="takes 'n' from its record"):
        robench.run(replay="runs", n=3)
    grid["plugin"].write_text(grid["plugin"].read_text() + "\nEDITED = True\n")
    robench.run(replay="runs", dry_run=True, estimate=False)
    assert "the code of it" in capsys.readouterr().err
    for image in (tmp_path / "clothes").glob("[bs]*/*"):
        shutil.copy(tmp_path / "clothes/coat/0.png", image)
    with pytest.raises(robench.UsageError, match="changed: the data of clothes"):
        robench.run(replay="runs")
    monkeypatch.setenv("ROBENCH_CACHE", str(tmp_path / "a stranger's"))
    with pytest.raises(robench.UsageError, match="If you trust that"):
        robench.run(replay="runs")
    for wrong in ("nothing.json", ".", grid["plugin"], next(Path("runs/cells").iterdir())):
        with pytest.raises(robench.UsageError, match="manifests/"):
            robench.run(replay=wrong)

"""Files that earlier releases stored."""

import json

import pytest
from made_up import STORED

import robench
from robench.checkpoints import load_checkpoint
from robench.grid.store import Store


def test_results_and_checkpoints_of_format_1_open(model):
    store = Store(STORED / "format-1")
    (summary,) = store.summaries()
    identity = json.loads((store.root / summary["shards"][0]).read_text())["identity"]
    ((_, shard),) = store.shards(store.folder(identity))
    assert sum(record.robust for record in shard.records) / 10 == summary["cell"]["robust"] > 0

    before = model.fingerprint()
    assert load_checkpoint(store.root / "tecoa.safetensors", model) == summary["cell"]["training"]
    assert model.fingerprint() != before
    assert load_checkpoint(store.root / "fare-vpt.safetensors", model)["options"]["tune"] == "vpt"
    assert model.tower.token_prompt.shape == (100, 48)


def test_results_of_format_1_gain_the_fields_of_format_2_and_lose_none():
    (file,) = (STORED / "format-1" / "cells").iterdir()
    stored, (opened,) = json.loads(file.read_text())["cell"], json.loads(robench.report(file.parents[1], format="json"))
    assert opened.keys() == set(robench.run(n=2).columns)
    assert opened["metrics"].pop("drop") == stored["clean"] - stored["robust"]
    assert opened.items() >= stored.items()


def test_results_of_format_2_open():
    store = Store(STORED / "format-2")
    for summary in store.summaries():
        identity = json.loads((store.root / summary["shards"][0]).read_text())["identity"]
        ((_, shard),) = store.shards(store.folder(identity))
        texts = {text["attacked"] for record in shard.records for text in record.texts if text["words"]}
        assert texts == {text["attacked"] for text in store.texts(summary)} != set()
    report = robench.report(store.root)
    assert all(part in report for part in ("text-to-image recall at 10", "question only", "Transfer of sga"))


def test_entries_of_format_1_open():
    file = STORED / "entry-1.json"
    stored, opened = json.loads(file.read_text()), json.loads(robench.report(file, format="json"))
    assert opened[0].keys() == set(robench.run(n=2).columns)
    for before, after in zip(stored["cells"], opened, strict=True):
        assert (after["robust"], after["flags"]) == (before["robust"], stored["shared"]["flags"])
    both = map(min, stored["cells"][0]["shares"], stored["cells"][1]["shares"])
    assert opened[0]["worst_case"] == list(both).count("1") / 500


@pytest.mark.parametrize("format", ["markdown", "latex", "html", "csv"])
@pytest.mark.parametrize("version", ["format-1", "format-2"])
def test_every_shape_opens_them(version, format):
    cells = json.loads(robench.report(STORED / version, format="json"))
    for table in ("overview", "attacks", "datasets", "severity")[: 1 if format == "html" else None]:
        report = robench.report(STORED / version, format=format, table=table)
        figures = (repr(cell["robust"]) if format == "csv" else f"{100 * cell['robust']:.1f}" for cell in cells)
        assert all(figure in report for figure in figures)


@pytest.mark.parametrize("format", ["markdown", "latex"])
def test_demo_tables_say_that_they_are_the_demo(format):
    for table in ("overview", "attacks", "protocol"):
        assert "This is the demo" in robench.report(STORED / "format-1", format=format, table=table)

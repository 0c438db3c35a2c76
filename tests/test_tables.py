"""Tables, from cells and from files stored by earlier releases."""

import html
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import robench
from robench.checkpoints import load_checkpoint
from robench.grid.store import Store
from robench.tables import render
from robench.tables.layout import lay_out

STORED = Path(__file__).with_name("stored")
AWKWARD = [r"a_b % & # $x$ {c} \d ^ ~ | <script>", "[1] *bold* _it_ `x` &amp; --y", "1. ε café 猫", "# two\nlines"]


def cell(defense, dataset, clean=0.5, robust=0.25, **changes):
    (stored,) = json.loads(robench.report(STORED / "format-1", format="json"))
    stored["labels"] |= {"defense": defense, "dataset": dataset}
    return stored | {"clean": clean, "robust": robust, "n": 10, "training": {}} | changes


def test_defenses_are_rows_and_datasets_are_columns_with_their_mean():
    cells = [
        cell("a", "x", 0.9, 0.1),
        cell("a", "y", 0.6, 0.4, n=500),
        cell("b", "x", 1, 0),
        cell("b", "y", 0, 0, n=500),
    ]
    (table,) = lay_out(cells)
    assert table.header == ["Defense", "x (n=10)", "y (n=500)", "Mean"]
    assert table.rows == [
        ["a", "90.0 / 10.0", "60.0 / 40.0", "75.0 / 25.0"],
        ["b", "100.0 / 0.0", "0.0 / 0.0", "50.0 / 0.0"],
    ]


def test_a_row_with_a_gap_has_no_mean():
    failed, skipped = ({"status": status, "reason": "Why."} for status in ("failed", "n/a"))
    cells = [cell(name, "x") for name in "abc"] + [cell("b", "y", **failed), cell("c", "y", **skipped)]
    (table,) = lay_out(cells)
    assert [row[2:] for row in table.rows] == [["-", "-"], ["failed", "-"], ["n/a", "-"]]
    assert "b on y (n=10): failed. Why." in table.notes


@pytest.mark.parametrize("change", [{"eps": 0.5}, {"norm": "l2"}, {"seed": 1}, {"model": "other"}, {"attack": "other"}])
def test_protocols_are_never_mixed_in_a_table(change):
    first = cell("a", "x")
    second = cell("b", "x", **change, fingerprints=first["fingerprints"] | change)
    assert len({table.title for table in lay_out([first, second])}) == 2


def test_other_weights_or_images_under_one_name_are_told_apart():
    prints = [{"defense": "1111", "dataset": "3333"}, {"defense": "2222", "dataset": "4444"}]
    (table,) = lay_out([cell("a", "x", fingerprints=each | {"model": "m", "attack": "a"}) for each in prints])
    assert [row[0] for row in table.rows] == ["a [1111]", "a [2222]"]
    assert table.header[1:3] == ["x (n=10) [3333]", "x (n=10) [4444]"]


def test_a_flag_follows_its_cell_into_the_table_and_the_mean():
    (table,) = lay_out([cell("a", "x", flags=["zero-gradient"])])
    assert table.rows == [["a", "50.0 / 25.0 (!)", "50.0 / 25.0 (!)"]]
    assert "all-zero gradient" in table.notes[0]


@pytest.mark.parametrize("format", ["markdown", "latex"])
def test_demo_tables_say_that_they_are_the_demo(format):
    assert "This is the demo" in robench.report(STORED / "format-1", format=format)


def test_report_joins_folders_and_writes_a_file(cli, folders):
    robench.run(n=4, out="first")
    robench.run(model="demo", dataset=folders(), out="second")
    assert cli("report", "first", "second", "--format", "latex", "--out", "paper/table.tex")[:2] == (0, "")
    assert r"Defense & demo (n=4) & clothes (n=12) & Mean \\" in Path("paper/table.tex").read_text()


@pytest.mark.parametrize("name", AWKWARD)
def test_names_stay_text_in_markdown(name):
    text = render([cell(name, name, status="failed", reason=name)], "markdown")
    page, flat = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(text), " ".join(name.split())
    shown = [html.unescape(found) for found in re.findall(r"<(?:td|th|li)\b[^>]*>([^<]*)</", page)]
    assert shown[:7] == [
        "Defense",
        f"{flat} (n=10)",
        "Mean",
        flat,
        "failed",
        "-",
        f"{flat} on {flat} (n=10): failed. {flat}",
    ]


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex and pdftotext")
def test_latex_compiles_and_names_stay_text():
    cells = [cell(name, f"set{index}") for name in AWKWARD for index in range(15)]
    Path("table.tex").write_text(render(cells, "latex"))
    Path("paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}\input{table}\end{document}"
    )
    log = subprocess.run(
        ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper"], capture_output=True, text=True
    )
    assert log.returncode == 0 and "Overfull" not in log.stdout, log.stdout
    text = subprocess.run(["pdftotext", "-raw", "paper.pdf", "-"], capture_output=True, text=True).stdout
    for piece in ("% & # $x$ {c}", "<script>", "[1] *bold*", "--y", "[U+732B]"):
        assert piece.replace(" ", "") in text.replace(" ", "")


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


def test_edited_texts_and_all_metrics_stay_text():
    cells = json.loads(robench.report(STORED / "format-2", format="json", texts=True))
    cells[0]["texts"][0] |= {"clean": "a | b <script>", "attacked": r"100% \end{table} 狗"}
    assert r"| a \| b \<script\>" in render(cells, "markdown", texts=True)
    assert r"100\% \textbackslash{}end\{table\} {[}U+72D7]" in render(cells, "latex", texts=True)
    assert r"\begin{tabular}{llllcccc}" in render(cells, "latex")

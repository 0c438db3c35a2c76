"""Users' text stays text in markdown, LaTeX and CSV, and the LaTeX fits a page."""

import csv
import html
import io
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from made_up import DATASETS, NAMES, STORED, cell, failed, paper
from markdown_it import MarkdownIt

import robench
from robench.tables import render
from robench.tables.sources import read_cells
from robench.tables.view import View

needs_tex = pytest.mark.skipif(
    not (os.environ.get("CI_TOOLS") or (shutil.which("pdflatex") and shutil.which("pdftotext"))),
    reason="needs pdflatex and pdftotext",
)


def shown(text, tags):
    page = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(text)
    return [html.unescape(found) for found in re.findall(rf"<(?:{tags})\b[^>]*>([^<]*)</", page)]


@pytest.mark.parametrize("name", NAMES)
def test_names_stay_text_in_markdown(name):
    flat = " ".join(name.split())
    text = render([failed(name, name) | {"reason": name}], "markdown")
    assert shown(text, "td|th|li")[:5] == ["Defense", f"{flat} (n=4)", flat, "failed", f"{flat}: failed. {flat}"]
    (paragraph,) = shown(render([cell(name, name, name)], "markdown", View(table="protocol")), "p")
    assert paragraph.count(flat) == 3


def test_markdown_marks_the_best_and_the_second():
    text = render(paper(datasets=["x"]), "markdown", View(table="attacks", attack="aa"))
    assert len(shown(text, "strong")) == len(shown(text, "em")) + 1 == 4  # the title, two columns and the legend


def compiled(fragments, options=""):
    """The text of the PDF, and the height in points of each of its words."""
    Path("table.tex").write_text("\n".join(fragments))
    page = (
        r"\setlength{\textwidth}{6.875in}\setlength{\textheight}{8.875in}"
        if options
        else r"\setlength{\textwidth}{5.5in}"
    )
    Path("paper.tex").write_text(
        rf"\documentclass[{options}]{{article}}\usepackage{{booktabs,graphicx}}{page}\setlength{{\oddsidemargin}}{{0pt}}"
        r"\begin{document}\input{table}\end{document}"
    )
    log = subprocess.run(
        ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper"], capture_output=True, text=True
    )
    assert log.returncode == 0 and not re.search("Overfull|too large|Missing character", log.stdout), log.stdout
    text, boxes = (
        subprocess.check_output(["pdftotext", mode, "paper.pdf", "-"], text=True) for mode in ("-raw", "-bbox")
    )
    words = re.findall(r'yMin="([\d.]+)" xMax="[\d.]+" yMax="([\d.]+)">([^<]*)', boxes)
    return text, [(word, float(bottom) - float(top)) for top, bottom, word in words]


@needs_tex
@pytest.mark.parametrize("options", ["", "twocolumn"])
def test_fifteen_datasets_fit_the_page_and_stay_legible(options):
    cells = paper()
    fragments = [render(cells, "latex", View(table=table)) for table in ("overview", "datasets", "attacks", "protocol")]
    text, words = compiled(fragments, options)
    assert all(name in text for name in DATASETS) and all(f"{100 * each['robust']:.1f}" in text for each in cells)
    assert all(part in fragments[1] for part in (r"\toprule", r"\textbf{", r"\underline{"))
    # A 10 pt word is 8.9 pt high, so these are of 6 pt or more.
    assert min(height for word, height in words if word == "maxexp" and height > 0) > 0.6 * 8.8


@needs_tex
def test_names_stay_text_in_latex():
    cells = [
        each for name in NAMES for each in (cell(name, name, name), failed(name, name, "other") | {"reason": name})
    ]
    shapes = ("overview", "datasets", "attacks", "severity", "protocol")
    text, _ = compiled([render(cells, "latex", View(table=table)) for table in shapes])
    for piece in ("% & # $x$ {c} \\d", "| <script>", "[1] *bold*", "--y", "ε", "[U+732B]", "=1+1"):
        assert piece.replace(" ", "") in "".join(text.split())


@needs_tex
def test_a_long_table_goes_on_over_pages():
    cells = [cell(f"defense{index}") for index in range(120)]
    text, _ = compiled([render(cells, "latex", View(table="attacks"))])
    assert "continued" in text and set(re.findall(r"defense\d+", text)) == {each["defense"] for each in cells}


def test_edited_texts_and_all_metrics_stay_text():
    cells = read_cells([STORED / "format-2"], texts=True)
    cells[0]["texts"][0] |= {"clean": "a | b <script>", "attacked": r"=100% \end{table} 狗"}
    assert r"| a \| b \<script\>" in render(cells, "markdown", texts=True)
    assert r"100\% \textbackslash{}end\{table\} {[}U+72D7]" in render(cells, "latex", texts=True)
    assert "a | b <script>,'=100%" in render(cells, "csv", texts=True)
    assert r"\begin{tabular}{llllcccc}" in render(cells, "latex")


@pytest.mark.parametrize("table", ["overview", "severity"])
@pytest.mark.parametrize("name", ["=1+1", "+1", "-1+1", "@SUM(A1)", "\t=1", "\r=1", ' ="a,b"\n=2'])
def test_a_name_is_no_formula_in_csv(name, table):
    cells = [cell("none", robust=[1, 1, 0, 0]), cell(name, name, name, [0] * 4), cell(name, name, "p", reason=name)]
    cells.append(cell(name, robust=[0] * 4))
    rows = list(csv.DictReader(io.StringIO(render(cells, "csv", View(table=table)))))
    assert "'" + " ".join(name.split()) in {row["defense"] for row in rows}
    for key, value in (pair for row in rows for pair in row.items()):
        assert not value.lstrip().startswith(("=", "+", "-", "@")) or (key, value) == ("gain", "-0.5")


def test_csv_has_the_figures_of_json_and_none_for_a_failure():
    cells = [cell("a"), failed("b")]
    (done, crashed), (full, _) = csv.DictReader(io.StringIO(render(cells, "csv"))), json.loads(render(cells, "json"))
    assert [float(done[name]) for name in ("robust", "robust_low", "robust_high")] == [0.25, *full["robust_interval"]]
    assert (crashed["status"], crashed["robust"], crashed["robust_low"]) == ("failed", "", "")


def test_reports_need_neither_torch_nor_the_plugins(plugin):
    """In a process where importing those fails, and whose output has a code page with no ε."""
    file = plugin("defenses", "def it(model):\n    return model.with_input(lambda x: x * 0.9)")
    robench.run(defense="none,it", eps="4/255,8/255", n=10, plugin=file)
    file.unlink()
    script = """
import sys
sys.modules.update(dict.fromkeys(["torch", "torchvision", "open_clip", "robench_plugins", "robench.demo"]))
from robench.cli import main
for line in sys.argv[1:]:
    sys.argv = ["robench", *line.split()]
    try:
        main()
    except SystemExit as stop:
        assert not stop.code, line
"""
    commands = [f"report --format {format}" for format in ("markdown", "latex", "html", "csv", "json")]
    commands += ["report --table severity", "compare none it", "plot --kind gallery --defense it", "board add board"]
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = subprocess.run([sys.executable, "-c", script, *commands], capture_output=True, env=environment)
    assert done.returncode == 0 and "| ε=4/255" in done.stdout.decode(), done.stderr
    assert Path("plots/gallery.pdf").exists() and "| it " in Path("board/README.md").read_text("utf-8")

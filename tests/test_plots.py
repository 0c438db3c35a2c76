"""Plots show the tables' figures, and never a figure that is absent."""

from pathlib import Path

import numpy as np
import pytest
from made_up import NAMES, cell, failed, ones
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image

import robench
from robench.plots import plots, save_plots
from robench.tables.dimensions import located
from robench.tables.sources import read_cells


def drawn(cells, kind):
    ((_, (plot,)),) = plots(located(cells), [kind])
    plot.draw(figure := Figure(layout="constrained"))
    return figure


def texts(figure):
    return [each.get_text().strip() for each in figure.findobj(Text)]


def test_curves_start_at_the_clean_figure_and_break_at_a_failure():
    cells = [cell("a", robust=ones(k, 10), clean=ones(9, 10), eps=eps / 255) for eps, k in ((8, 1), (1, 7), (4, 3))]
    cells[2] = failed("a", robust=ones(0, 10), eps=4 / 255)
    figure = drawn(cells, "eps")
    (line,) = figure.axes[0].lines
    assert np.multiply(line.get_xdata(), 255) == pytest.approx([0, 1, 4, 8])
    assert line.get_ydata() == pytest.approx([90, 70, np.nan, 10], nan_ok=True)
    assert "Points are absent for a (failed)." in texts(figure)


GRID = [
    cell("a", "x", "p", [1, 1, 0, 0], [1, 1, 1, 0]),
    cell("a", "x", "q", [0, 1, 1, 0], [1, 1, 1, 0], flags=["random"]),
    cell("b", "x", "p"),
    failed("b", "x", "q"),
]


def test_bars_and_the_heat_map_name_a_failure():
    bars, heat = drawn(GRID, "bars"), drawn(GRID, "heatmap")
    wanted = pytest.approx([75, 50, 50, 25, 100, 25, np.nan, np.nan], nan_ok=True)
    assert [bar.get_height() for bar in bars.axes[0].patches] == wanted
    assert heat.axes[0].collections[0].get_array().filled(np.nan).ravel().tolist() == wanted
    assert texts(bars).count("failed") == texts(heat).count("failed") == 2
    assert texts(bars).count("!") == 2 and "50.0!" in texts(heat)


def test_the_tradeoff_has_the_worst_case_and_only_those_that_have_one():
    figure = drawn(GRID, "tradeoff")
    points = {tuple(line.get_xydata()[0]) for line in figure.axes[0].lines if line.get_marker() == "o"}
    assert points == {(75, 25)} and "Points are absent for b (failed)." in " ".join(texts(figure))
    assert drawn([*GRID[::2], failed("a", "x", "q"), GRID[3]], "tradeoff").axes[0].get_ylabel().endswith(", p")


@pytest.mark.filterwarnings("ignore:Glyph")
def test_names_stay_text_and_stay_in_the_folder():
    names = [*NAMES, "_hidden", "$a_$", "../../up"]
    cells = [cell(name, model=model) for name in names for model in ("../a", "a/..")]
    files = save_plots(located(cells), ["bars"], Path("out"), "svg")
    assert len(files) == 2 and sorted(Path().rglob("*.svg")) == sorted(Path("out").iterdir()) == sorted(files)
    assert set(texts(drawn(cells[::2], "bars"))) >= set(names)


def test_the_gallery_shows_the_judged_images_and_the_edits():
    robench.run(suite="demo-vqa", attack="co-attack", n=6)
    (stored,) = cells = read_cells([Path("runs")])
    figure = drawn(cells, "gallery")
    clean, _, attacked = (axes.images[0].get_array() for axes in figure.axes[:3])
    assert 0 < np.abs(attacked - clean).max() <= 8 / 255 + 1e-6
    first = stored["exhibits"][0]
    assert first["verdicts"]["clean"] != first["verdicts"]["attacked"]
    assert set(texts(figure)) >= {*first["texts"]["attacked"].split(), *first["verdicts"].values()}

    Path("runs", first["images"]["attacked"]).write_bytes(b"")
    with pytest.raises(robench.UsageError, match="damaged"):
        drawn(cells, "gallery")


def test_no_image_is_kept_if_none_is_wanted():
    robench.run(suite="demo-retrieval", attack="pgd20,textbugger", n=3, examples=0)
    assert not list(Path("runs").rglob("*.safetensors")) and "not saved" in texts(
        drawn(read_cells([Path("runs")]), "gallery")
    )


def test_files(cli):
    robench.run(defense="none,tecoa", attack="pgd20:steps=3", eps="4/255,8/255", n=10)
    status, out, _ = cli("plot", "--eps", "8/255", "--defense", "none")
    assert status == 0 and [line.split("\t")[0] for line in out.splitlines()] == ["plots/bars.pdf", "plots/gallery.pdf"]
    assert (pdf := Path("plots/bars.pdf").read_bytes()).startswith(b"%PDF") and b"/Type3" not in pdf
    for file in ("a.svg", "b.svg", "a.png"):
        assert cli("plot", "--kind", "eps", "--out", file)[0] == 0
    assert Path("a.svg").read_bytes() == Path("b.svg").read_bytes() and Image.open("a.png").width > 1000
    for arguments, message in (
        ("--kind bars --out one.pdf", "cannot hold 2"),
        ("--kind eps --eps 8/255", "several budgets"),
        ("--kind bar", "Did you mean 'bars'"),
        ("--format jpg", "Unknown format"),
    ):
        status, _, err = cli("plot", *arguments.split())
        assert status == 2 and message in err

"""The look that all plots share, and their files."""

import io
import textwrap
from collections.abc import Callable, Sequence
from itertools import cycle
from math import ceil
from typing import Any, NamedTuple

import matplotlib as mpl
from matplotlib.artist import Artist
from matplotlib.figure import Figure

FORMATS = ("pdf", "svg", "png")
WIDTH = 5.5
"""Inches: the text of a one-column paper."""
_SETTINGS: Any = {
    "font.size": 8,
    "axes.titlesize": 8,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "grid.color": "0.9",
    "grid.linewidth": 0.6,
    "lines.linewidth": 1.2,
    "lines.markersize": 4,
    "figure.constrained_layout.use": True,
    "savefig.dpi": 300,
    "text.parse_math": False,  # a name may hold $
    "text.usetex": False,
    "pdf.fonttype": 42,  # conferences refuse Type 3
    "svg.hashsalt": "robench",
}
_UNDATED: dict[str, Any] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}
# Okabe and Ito's colours, which colour-blind readers can tell apart, and three of Tol's. Markers serve in grey print.
_COLOURS = (
    "#555555",
    "#0072B2",
    "#D55E00",
    "#009E73",
    "#CC79A7",
    "#E69F00",
    "#56B4E9",
    "#332288",
    "#999933",
    "#882255",
)
_MARKERS = "os^DvPX<>h*"


class Plot(NamedTuple):
    caption: str
    scope: Sequence[str]
    """What is fixed in it, to name its file by."""
    cells: int
    draw: Callable[[Figure], None]

    def render(self, format: str) -> bytes:
        out = io.BytesIO()
        with mpl.rc_context(_SETTINGS):
            self.draw(figure := Figure())
            figure.savefig(out, format=format, metadata=_UNDATED[format])
        return out.getvalue()


class Pen(NamedTuple):
    color: str
    marker: str


def pens(names: Sequence[str]) -> dict[str, Pen]:
    return {name: Pen(*pen) for name, *pen in zip(names, cycle(_COLOURS), cycle(_MARKERS), strict=False)}


def add_legend(figure: Figure, entries: dict[str, Artist]) -> None:
    """Above the axes, which keep their height."""
    longest = max(map(len, entries))
    columns = max(1, min(len(entries), int(figure.get_figwidth() / (0.062 * longest + 0.45))))
    rows = ceil(len(entries) / columns)
    figure.set_size_inches(max(figure.get_figwidth(), 0.065 * longest + 0.5), figure.get_figheight() + 0.17 * rows)
    blank = [" "] * len(entries)
    legend = figure.legend(
        list(entries.values()),
        blank,
        loc="outside upper center",
        ncols=ceil(len(entries) / rows),
        columnspacing=1.2,
        handlelength=1.4,
        handletextpad=0.5,
    )
    for text, name in zip(legend.get_texts(), entries, strict=True):
        text.set_text(name)  # as a label, one that starts with _ would be left out


def add_footnote(figure: Figure, lines: Sequence[str]) -> None:
    if text := textwrap.fill(" ".join(dict.fromkeys(lines)), int(figure.get_figwidth() * 20)):
        figure.set_figheight(figure.get_figheight() + 0.11 * (1 + text.count("\n")))
        figure.supxlabel(text, fontsize=6, color="0.3", x=0.01, ha="left")

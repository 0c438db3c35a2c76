"""Samples that attacks broke: the image before and after, the perturbation, the edited text, and the verdicts."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.offsetbox import AnchoredOffsetbox, HPacker, TextArea, VPacker
from safetensors import safe_open

from robench.errors import UsageError
from robench.grid.store import Store
from robench.plots.canvas import WIDTH, Plot
from robench.tables.cells import Cell
from robench.tables.dimensions import by

Exhibit = dict[str, Any]
_ROWS, _LETTERS, _LINES = 6, 52, 2
_RANKS = " The ranks are of the image's best caption, and then of the image for each of its captions."
_CHANGED = {"clean": "#0072B2", "attacked": "#D55E00"}


def galleries(cells: list[Cell]) -> Iterator[Plot]:
    """One for each model, defense and metric, in which its attacks and datasets take turns."""
    for scope, own in by((cell for cell in cells if cell.get("exhibits")), "model", "defense", "metric").items():
        rows = _choose(own)
        caption = (
            f"Samples that attacks broke on {scope[0]} with {scope[1]}, from the first three of each cell. "
            "Perturbations are scaled to fill the range of the pixels."
        )
        caption += _RANKS * (own[0]["task"] == "retrieval")
        yield Plot(caption, scope, len(own), partial(_draw, rows))


def _choose(cells: Sequence[Cell]) -> list[tuple[Cell, Exhibit]]:
    """Each next row is of the attack, then the dataset, and then the sample, that was shown least."""
    left, rows = [(cell, exhibit) for cell in cells for exhibit in cell["exhibits"]], list[tuple[Cell, Exhibit]]()
    shown = Counter[object]()

    def traits(row: tuple[Cell, Exhibit]) -> list[object]:
        return [row[0]["at"]["attack"], row[0]["at"]["dataset"], row[1]["key"]]

    while left and len(rows) < _ROWS:
        rows.append(left.pop(min(range(len(left)), key=lambda at: [shown[each] for each in traits(left[at])])))
        shown.update(traits(rows[-1]))
    return rows


def _draw(rows: Sequence[tuple[Cell, Exhibit]], figure: Figure) -> None:
    figure.set_size_inches(WIDTH, 0.86 * len(rows) + 0.2)
    grid = figure.subplots(len(rows), 4, squeeze=False, width_ratios=[1, 1, 1, 3.6])
    for (cell, exhibit), (*pictures, words) in zip(rows, grid, strict=True):
        clean, attacked = (_image(exhibit, kind) for kind in ("clean", "attacked"))
        change = None if clean is None or attacked is None else attacked - clean
        scaled = 0.5 + change / (2 * np.abs(change).max()) if change is not None and change.any() else None
        for axes, image in zip(pictures, (clean, scaled, attacked if "image" in cell["edits"] else clean), strict=True):
            if image is not None:
                axes.imshow(image.clip(0, 1), interpolation="none")
            else:
                word = "not saved" if clean is None or (attacked is None and "image" in cell["edits"]) else "none"
                axes.text(0.5, 0.5, word, ha="center", va="center", color="0.5", fontsize=6.5)
        _describe(words, cell, exhibit)
    for axes in grid.flat:
        axes.set_axis_off()
    for axes, name in zip(grid[0], ("Clean", "Perturbation", "Attacked"), strict=False):
        axes.set_title(name)


def _image(exhibit: Exhibit, kind: str) -> Any:
    """[H, W, 3], or None if it was not saved."""
    if not (name := exhibit["images"][kind]):
        return None
    if not Store(exhibit["folder"]).is_whole(name):
        raise UsageError(f"{exhibit['folder'] / name} is missing or damaged. Repeat the run that wrote it.")
    with safe_open(exhibit["folder"] / name, "numpy") as file:
        return file.get_tensor(exhibit["key"]).transpose(1, 2, 0).astype(float)


def _describe(axes: Axes, cell: Cell, exhibit: Exhibit) -> None:
    heading = f"{cell['labels']['dataset']}: {cell['at']['attack']}, {cell['at']['budget']}"
    lines: list[Any] = [
        TextArea(textwrap.shorten(heading, _LETTERS, placeholder="…"), textprops={"size": 6.5, "weight": "bold"})
    ]
    if texts := exhibit["texts"]:
        words = {kind: texts[kind].split() for kind in _CHANGED}
        same = SequenceMatcher(None, words["clean"], words["attacked"], autojunk=False).get_matching_blocks()
        for side, kind in enumerate(_CHANGED if texts["clean"] != texts["attacked"] else ["clean"]):
            kept = {block[side] + at for block in same for at in range(block.size)}
            lines += _paragraph(
                [(word, "0.2" if at in kept else _CHANGED[kind]) for at, word in enumerate(words[kind])]
            )
    before, after = (textwrap.shorten(exhibit["verdicts"][kind], _LETTERS - 2, placeholder="…") for kind in _CHANGED)
    verdict = [(before, _CHANGED["clean"]), ("→", "0.2"), (after, _CHANGED["attacked"])]
    box = VPacker(children=lines + _paragraph(verdict), sep=1.5, align="left")
    axes.add_artist(AnchoredOffsetbox("center left", child=box, frameon=False, pad=0)).set_in_layout(False)


def _paragraph(words: Sequence[tuple[str, str]]) -> list[HPacker]:
    """Coloured words as a few lines. A long text starts at the line before its first coloured word."""
    lines: list[list[tuple[str, str]]] = [[]]
    for word in words:
        if lines[-1] and sum(len(text) + 1 for text, _ in lines[-1]) + len(word[0]) > _LETTERS:
            lines.append([])
        lines[-1].append(word)
    first = next((at for at, line in enumerate(lines) if any(colour != "0.2" for _, colour in line)), 0)
    start = max(0, first - _LINES + 1)
    shown = lines[start:][:_LINES]
    shown[0][:0] = [("…", "0.2")] * bool(start)
    shown[-1] += [("…", "0.2")] * (start + _LINES < len(lines))
    return [
        HPacker(
            children=[TextArea(text, textprops={"size": 6.5, "color": colour}) for text, colour in line],
            sep=2,
            align="baseline",
        )
        for line in shown
        if line
    ]

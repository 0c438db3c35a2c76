"""A table as GitHub's markdown, padded so that it reads in a terminal too."""

import re

from robench.tables.table import Prose, Table, pieces_of

# An underscore inside a word is not markup, and names are full of them.
_MARKUP = re.compile(r"[\\`*\[\]<>|~$&]|(?<![^\W_])_|_(?![^\W_])")
_EMPHASIS = {"best": "**", "second": "*"}


def markdown(table: Table | Prose) -> str:
    title = f"**{escape(table.title)}**"
    if isinstance(table, Prose):
        return f"{title}\n\n{escape(table.text)}\n"
    lines = [[escape(text) for text in line] for line in (table.header, *table.rows, *table.footer)]
    widths = [max(4, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * (width - 1) + ("-" if place < table.names else ":") for place, width in enumerate(widths)])
    pads = [str.ljust if place < table.names else str.rjust for place in range(len(widths))]
    grid = [
        "| " + " | ".join(pad(text, width) for pad, text, width in zip(pads, line, widths, strict=True)) + " |"
        for line in lines
    ]
    notes = [f"- {escape(note)}" for note in table.notes]
    return "\n".join([title, "", *grid, "", *notes, *[""] * bool(notes)])


def escape(text: str) -> str:
    parts = []
    for style, piece in pieces_of(text):
        wrap = _EMPHASIS.get(style, "")
        # Small print is figures of robench's own. An interval in brackets is no link, as a space follows it.
        parts += [wrap, piece if style == "small" else _MARKUP.sub(r"\\\g<0>", piece), wrap]
    flat = " ".join("".join(parts).split())
    return re.sub(r"^(\d+(?=[.)] )|(?=#|[+-](?!\d).))", r"\1\\", flat)  # it would start a list or a heading

r"""A table as a fragment to \input. It needs booktabs and graphicx, and compiles with pdflatex."""

import re
from collections.abc import Iterator, Sequence
from math import ceil

from robench.files import digest
from robench.tables.table import MISSING, Prose, Style, Styled, Table, pieces_of
from robench.tables.tex import escape

# Widths are in digits of a 10 pt font. A column of a two-column paper holds 47, and a page 80 to 100.
_COLUMN, _PAGE, _GAP = 52, 118, 1.5
_MOST_LINES = 44
_MOST_LEVEL_HEADINGS = 8
_NORM = (r"$\ell_\infty$ ", r"$\ell_\infty$ budget $\varepsilon=$~")
_SMALL: tuple[Style, ...] = ("small", "sub", "size")


def latex(table: Table | Prose) -> str:
    if isinstance(table, Prose):
        return f"\\paragraph{{{escape(table.title)}.}}\n{_words(table.text)}\n"
    bands, is_rotated = _bands(table)
    count = ceil(len(table.rows) / max(8, _MOST_LINES // len(bands) - 4 - len(table.notes) // len(bands))) or 1
    size = ceil(len(table.rows) / count)
    pages = [table.rows[page * size :][:size] for page in range(count)]
    return "\n".join(_float(table, rows, bands, is_rotated, page) for page, rows in enumerate(pages))


def _float(table: Table, rows: list[list[str]], bands: list[list[int]], is_rotated: bool, page: int) -> str:
    widths = _widths(table, is_rotated)
    kind = "table*" if sum(widths[at] for at in bands[0]) > _COLUMN else "table"
    lines = [
        rf"\begin{{{kind}}}[tp]",
        r"\centering",
        rf"\caption{{{_words(table.title)}{', continued' * bool(page)}.}}",
        *[rf"\label{{tab:{digest([table.title, table.header])[:8]}}}"] * (not page),
        r"\smallskip",
        *[r"\setlength{\tabcolsep}{4pt}"] * (sum(widths) > 1.5 * _COLUMN),
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",  # shrink, never enlarge
        rf"\begin{{tabular}}{{{'l' * table.names}{'c' * (len(bands[0]) - table.names)}}}",
        r"\toprule",
    ]
    for band in bands:
        lines += [r"\midrule[\heavyrulewidth]"] * (band is not bands[0])
        lines += [*_header([table.header[at] for at in band], table.names, is_rotated), r"\midrule"]
        lines += _body([[row[at] for at in band] for row in rows], table)
        lines += [r"\midrule"] * bool(table.footer) + [
            _footer([row[at] for at in band], table.names) for row in table.footer
        ]
    notes = " ".join(map(_words, table.notes))
    lines += [r"\bottomrule", r"\end{tabular}}"]
    lines += [r"\par\smallskip", r"\begin{minipage}{\linewidth}\scriptsize\sloppy", notes, r"\end{minipage}"] * bool(
        notes
    )
    return "\n".join([*lines, rf"\end{{{kind}}}", ""])


def _bands(table: Table) -> tuple[list[list[int]], bool]:
    """A table that is too wide to stay legible gets slanted headings, or else is folded into bands of columns."""
    names, figures = list(range(table.names)), list(range(table.names, len(table.header)))
    if sum(_widths(table, False)) <= _PAGE or len(figures) < 2:
        return [names + figures], False
    if len(figures) > _MOST_LEVEL_HEADINGS and sum(_widths(table, True)) <= _PAGE:
        return [names + figures], True
    widths = _widths(table, False)
    room = max(_PAGE / 2, _PAGE - sum(widths[: table.names]))
    size = ceil(len(figures) / ceil(sum(widths[table.names :]) / room))
    size += size % 2 * ("unaware" in table.header)  # which belongs beside the column before it
    return [names + figures[start : start + size] for start in range(0, len(figures), size)], False


def _widths(table: Table, is_rotated: bool) -> list[float]:
    def width(text: str) -> float:
        return sum(
            len(piece) * (0.5 if style == "mark" else 0.6 if style in _SMALL else 0.9)
            for style, piece in pieces_of(text)
        )

    heads = [
        0 if is_rotated and at >= table.names else max(map(width, _tiers(text))) for at, text in enumerate(table.header)
    ]
    columns = zip(heads, *([width(text) for text in row] for row in table.rows), strict=True)
    return [_GAP + max(column) for column in columns]


def _tiers(heading: str) -> list[str]:
    """Its name, its second line, and its number of samples."""
    pieces = pieces_of(heading)
    name = Styled(*(piece for piece in pieces if piece[0] not in ("sub", "size")))
    sub, size = ("".join(text for style, text in pieces if style == tier) for tier in ("sub", "size"))
    return [name, Styled(("small", sub.removeprefix(", "))), Styled(("small", size.strip(" ()n=")))]


def _header(headings: Sequence[str], names: int, is_rotated: bool) -> Iterator[str]:
    first, second, sizes = map(list, zip(*map(_tiers, headings), strict=True))
    texts = [
        rf"\rotatebox{{90}}{{{_text(text)}}}" if is_rotated and at >= names else _text(text)
        for at, text in enumerate(first)
    ]
    yield " & ".join(texts) + r" \\"
    if any(second):
        yield _line(second)
    if any(sizes):
        yield r"{\scriptsize $n$}" + _line(sizes)


def _body(rows: list[list[str]], table: Table) -> Iterator[str]:
    for before, row in zip([None, *rows], rows, strict=False):
        goes_on = table.has_blocks and before and before[0] == row[0]
        if table.has_blocks and before and not goes_on:
            yield r"\midrule"
        yield _line(["", *row[1:]] if goes_on else row)


def _footer(row: list[str], names: int) -> str:
    return rf"\multicolumn{{{names}}}{{l}}{{{_words(''.join(row[:names]))}}} & {_line(row[names:])}"


def _line(texts: Sequence[str]) -> str:
    return " & ".join(map(_text, texts)) + r" \\"


def _text(text: str) -> str:
    if re.fullmatch(r"-\d+\.\d", text):
        return f"$-${text[1:]}"
    return "--" if text == MISSING else _words(text, hangs=isinstance(text, Styled) and text.value is not None)


def _words(text: str, hangs: bool = False) -> str:
    """Where marks `hang`, those at the end take no room, so that the figures of a column line up."""
    parts: list[str] = []
    for style, piece in pieces_of(text):
        if style == "mark":
            comma = "," * (bool(parts) and parts[-1].startswith(r"\textsuperscript"))
            parts.append(rf"\textsuperscript{{{comma}{escape(piece.strip(' ()'))}}}")
        elif style in _SMALL and piece[:1] != ",":
            small = escape(piece.strip().replace("± ", "±"))
            small = re.sub(r"^(\(?)-(?=\d)", r"\1$-$", small)
            parts.append(r"\," * piece.startswith(" ") + rf"{{\scriptsize {small}}}")
        else:
            parts.append({"best": r"\textbf{%s}", "second": r"\underline{%s}"}.get(style, "%s") % escape(piece))
    end = len(parts)
    while hangs and pieces_of(text)[end - 1][0] == "mark":
        end -= 1
    words = re.sub(r"\bL-infinity( epsilon)? ", lambda found: _NORM[bool(found[1])], "".join(parts[:end]).strip())
    return words + (rf"\rlap{{{''.join(parts[end:])}}}" if parts[end:] else "")

"""What the writers take: tables of text, some of it styled."""

from dataclasses import dataclass, field
from typing import Literal, Self

Style = Literal["plain", "best", "second", "mark", "small", "sub", "size"]
"""`mark` points to a note. In a header, `sub` is a second line, and `size` the number of samples."""
Piece = tuple[Style, str]

MISSING = "-"


class Styled(str):
    """Text in pieces. Wherever styles mean nothing, it is their plain text."""

    pieces: tuple[Piece, ...]
    value: float | None
    """What it sorts by."""

    def __new__(cls, *parts: str | Piece, value: float | None = None) -> Self:
        pieces = tuple(piece for part in parts for piece in (pieces_of(part) if isinstance(part, str) else [part]))
        self = super().__new__(cls, "".join(text for _, text in pieces))
        self.pieces, self.value = tuple(piece for piece in pieces if piece[1]), value
        return self


def pieces_of(text: str) -> tuple[Piece, ...]:
    return text.pieces if isinstance(text, Styled) else (("plain", text),)


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str]
    names: int = 1
    """How many columns, from the left, hold text and not figures."""
    footer: list[list[str]] = field(default_factory=list)
    """Rows that describe the columns, and stay below the others."""
    has_blocks: bool = False
    """Whether the rows come in runs that share their first entry."""


@dataclass(frozen=True)
class Prose:
    title: str
    text: str


def percent(value: float) -> str:
    return f"{100 * value:.1f}"

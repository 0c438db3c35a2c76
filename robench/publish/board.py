"""A leaderboard: a folder of entries, and the tables that are generated from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from robench.errors import UsageError
from robench.files import write_atomically
from robench.tables import tables, write
from robench.tables.cells import Cell, grouped
from robench.tables.entries import entry_name, entry_text, read_entry, without_paths
from robench.tables.markdown import escape
from robench.tables.quoted import quoted_table
from robench.tables.sources import ENTRIES, entry_files, read_cells
from robench.tables.table import Prose, Table
from robench.tables.view import View
from robench.units import show_budget, show_cell
from robench.yamlfile import read_yaml

_SETTINGS, _QUOTED = "board.yaml", "quoted.yaml"
_GENERATED = "Generated from the entries by `robench board build`. Do not edit."
_USUAL = [{"table": "attacks", "sort": True}, {"table": "protocol"}]


@dataclass(frozen=True)
class Board:
    folder: Path
    title: str
    about: str
    views: Sequence[View]

    @classmethod
    def at(cls, folder: Path) -> Self:
        file = folder / _SETTINGS
        given = read_yaml(file) if file.exists() else {}
        shapes = given.get("tables", _USUAL) if isinstance(given, dict) else None
        if not (isinstance(shapes, list) and all(isinstance(each, dict) for each in shapes)) or (
            given.keys() - {"title", "about", "tables"}
        ):
            raise UsageError(f"{file} may hold a title, an about, and tables: a list of `robench report`'s options.")
        title, about = str(given.get("title", folder.resolve().name)), str(given.get("about", ""))
        return cls(folder, title, about, [View.of(each, str(file)) for each in shapes])

    def parts(self, cells: Sequence[Cell]) -> list[Table | Prose]:
        found = [part for view in self.views for part in tables(cells, view)]
        found += [quoted_table(self.folder / _QUOTED)] if (self.folder / _QUOTED).exists() else []
        return sorted(found, key=lambda part: isinstance(part, Prose))

    def generated(self, cells: Sequence[Cell]) -> dict[Path, str]:
        parts = self.parts(cells)
        opening = [f"<!-- {_GENERATED} -->", f"# {escape(self.title)}", *[escape(self.about)] * bool(self.about)]
        return {
            self.folder / "README.md": "\n\n".join([*opening, write(parts, "markdown")]),
            self.folder / "tables.tex": f"% {_GENERATED}\n{write(parts, 'latex')}",
        }

    def build(self, check: bool = False) -> list[Path]:
        """Returns the files that were not as the entries give them. With `check`, they are left so."""
        if not is_board(self.folder):
            raise UsageError(f"{self.folder} is no leaderboard: it has no {ENTRIES} folder.")
        stale = {file: text for file, text in self.generated(read_cells([self.folder])).items() if _text(file) != text}
        if not check:
            self._check_ours()
            for file, text in stale.items():
                write_atomically(file, text.encode())
        return list(stale)

    def add(self, cells: Sequence[Cell]) -> list[Path]:
        """A cell takes the place of an earlier one of the same names, budget and seed. Returns the changed files."""
        if (self.folder / "cells").is_dir() or self.folder.resolve().name == ENTRIES:
            raise UsageError(f"{self.folder} holds a run or entries. Name the leaderboard's folder, and then the runs.")
        self._check_ours()
        entries = {file: read_entry(file) for file in entry_files(self.folder)}
        _check_samples([cell for own in entries.values() for cell in own], cells)
        named = grouped(cells, lambda cell: self.folder / ENTRIES / entry_name(cell))
        new = {file: without_paths(own) for file, own in named.items()}
        for file, own in new.items():
            kept = {_place(cell): cell for cell in entries.get(file, [])}
            for cell in own:
                if cell["status"] != "done" and kept.get(_place(cell), cell)["status"] == "done":
                    raise UsageError(f"{show_cell(cell)} has no figure, and would replace one. Run it again.")
            entries[file] = list((kept | {_place(cell): cell for cell in own}).values())
        texts = {file: entry_text(entries[file]) for file in new}
        changed = [file for file, text in texts.items() if _text(file) != text]
        for file in changed:
            write_atomically(file, texts[file].encode())
        return changed + self.build()

    def _check_ours(self) -> None:
        for file in (self.folder / "README.md", self.folder / "tables.tex"):
            if file.exists() and _GENERATED not in (_text(file) or ""):
                raise UsageError(f"{file} was not generated, and would be lost. Move it, or name another folder.")


def is_board(path: Path) -> bool:
    return (path / ENTRIES).is_dir()


def _place(cell: Cell) -> tuple[object, ...]:
    return *cell["labels"].values(), cell["metric"], show_budget(cell), cell["threat"], cell["seed"]


def _check_samples(entered: Sequence[Cell], new: Sequence[Cell]) -> None:
    """A dataset's samples are those of its first cell on the board, under every attack, so that a worst case exists."""
    runs = grouped((*entered, *new), lambda cell: (cell["labels"]["dataset"], cell["metric"], cell["seed"]))
    for first, *others in runs.values():
        for cell in others:
            if cell["n"] != first["n"]:
                raise UsageError(f"{show_cell(cell)} has n={cell['n']}, where the board has {first['n']}. Use that -n.")
            if cell["fingerprints"]["dataset"] != first["fingerprints"]["dataset"]:
                raise UsageError(
                    f"{show_cell(cell)} met other images, class names or prompts than the board's entries."
                )


def _text(file: Path) -> str | None:
    return file.read_text("utf-8-sig", "replace") if file.exists() else None

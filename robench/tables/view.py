"""What the user asked a report for: which cells, under what names, in what shape."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from math import isclose
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from robench.errors import UsageError, suggest
from robench.tables.cells import CLEAN, WORST, Cell, grouped
from robench.tables.dimensions import KINDS, located, values, varying_options
from robench.tables.layout import Intervals, Layout
from robench.tables.pivot import MEAN, Pivot, pivots
from robench.tables.sources import UNDEFENDED
from robench.units import parse_number, show_number

_SHAPES = {
    "overview": (["defense"], ["dataset"]),
    "datasets": (["attack", "defense"], ["dataset"]),
    "attacks": (["defense"], ["attack"]),
    "severity": (["attack", "budget"], ["defense"]),
    "ablation": ([], ["attack"]),
}


def _texts(value: object) -> list[str]:
    return [str(each).strip() for each in (value if isinstance(value, list | tuple) else [value])]


def _names(value: object) -> list[str]:
    return [part.strip() for each in _texts(value) for part in each.split(",")]


def _pairs(value: object) -> object:
    if isinstance(value, Mapping):
        return value
    return dict.fromkeys(_texts(value))


Texts = Annotated[list[str], BeforeValidator(_texts)]
Names = Annotated[list[str], BeforeValidator(_names)]


class Selection(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    model: Texts = []
    defense: Texts = []
    attack: Texts = []
    dataset: Texts = []
    eps: Names = []
    words: Names = []
    seed: Names = []
    rename: Annotated[dict[str, str | None], BeforeValidator(_pairs)] = {}

    @classmethod
    def of(cls, given: Mapping[str, Any], source: str = "The report") -> Self:
        for key in given:
            if key not in cls.model_fields:
                raise UsageError(f"{source}: unknown key '{key}'. {suggest(str(key), cls.model_fields)}")
        try:
            return cls(**{key: value for key, value in given.items() if value not in (None, [], ())})
        except ValidationError as error:
            problem = error.errors()[0]
            raise UsageError(
                f"{source}: {problem['loc'][0]} cannot be {problem['input']!r}. {problem['msg']}."
            ) from None

    def select(self, cells: Sequence[Cell]) -> list[Cell]:
        """Those that were asked for, in the order that they were named in, under their new names."""
        names = self._new_names(cells)
        for key in ("seed", "words", "eps", *reversed(KINDS)):
            cells = _matching(cells, key, getattr(self, key))
        return [
            cell | {"labels": {kind: names.get(label, label) for kind, label in cell["labels"].items()}}
            for cell in cells
        ]

    def _new_names(self, cells: Sequence[Cell]) -> dict[str, str]:
        labels, names = {label for cell in cells for label in cell["labels"].values()}, dict[str, str]()
        for old, new in (pair for item in self.rename.items() for pair in _split(*item, labels)):
            if not (old and new):
                raise UsageError("Write --rename as OLD=NEW, such as tecoa=TeCoA.")
            if old not in labels:
                raise UsageError(f"These results have no '{old}' to rename. {suggest(old, labels)}")
            if new in (CLEAN, WORST, MEAN, *names.values()) or (new != old and new in labels):
                raise UsageError(f"'{old}' cannot be renamed to '{new}', which is taken.")
            names[old] = new
        return names


class View(Selection):
    table: Literal["overview", "datasets", "attacks", "severity", "ablation", "protocol"] | None = None
    rows: Names = []
    columns: Names = []
    baseline: str | None = None
    intervals: Intervals = "auto"
    sort: bool = False

    @property
    def is_overview(self) -> bool:
        return self.table in (None, "overview") and not (self.rows or self.columns)

    def layouts(self, cells: Sequence[Cell]) -> Iterator[Layout]:
        """Of cells that are selected and `located`."""
        baseline = self._baseline(cells)
        for pivot in self._pivots(list(cells)):
            if self.baseline and "defense" not in pivot.axes:
                raise UsageError("A baseline needs the defenses as rows or as columns.")
            if self.sort and not any(name.startswith(("model", "defense")) for name in pivot.down):
                raise UsageError("--sort needs the defenses or the models as rows.")
            yield Layout(
                pivot, baseline if "defense" in pivot.axes else None, self.intervals, self.sort, self.is_overview
            )

    def _pivots(self, cells: list[Cell]) -> Iterator[Pivot]:
        rows, columns = self._axes()
        if rows:
            yield from pivots(cells, rows, columns, worst=self.table != "severity")
            return
        variants = [(own, varying_options(own, "defense")) for own in grouped(cells, lambda c: c["defense"]).values()]
        if not any(options for _, options in variants):
            raise UsageError("An ablation needs one defense that was run with several settings, as maxexp:beta=1.")
        for own, options in variants:
            yield from pivots(own, [f"defense.{name}" for name in options], columns) if options else ()

    def _axes(self) -> tuple[list[str], list[str]]:
        given = [*self.rows, *self.columns]
        if len(set(given)) < len(given):
            raise UsageError("Name each dimension once, in the rows or in the columns.")
        usual = _SHAPES[self.table or ("attacks" if given else "overview")]
        spare = [name for name in ("defense", "attack", "dataset", "budget", "model", "seed") if name not in given]
        rows, columns = (
            own or [name for name in default if name not in given] or (spare[:1] if default else [])
            for own, default in zip((self.rows, self.columns), usual, strict=True)
        )
        if not columns or set(rows) & set(columns):
            raise UsageError("Name both the rows and the columns.")
        return rows, columns

    def _baseline(self, cells: Sequence[Cell]) -> str | None:
        wanted, names = self.baseline or (UNDEFENDED if self.table == "severity" else None), values(cells, "defense")
        found = [wanted] if wanted in names else values((c for c in cells if c["defense"] == wanted), "defense")
        if self.baseline and len(found) != 1:
            raise UsageError(f"The baseline must be one of the table's defenses. {suggest(self.baseline, names)}")
        return found[0] if found else None


def _split(text: str, new: str | None, labels: Collection[str]) -> Iterator[tuple[str, str]]:
    """Names may hold commas and = of their own, so a list of OLD=NEW is read by the names that the results have."""
    if new is not None:
        yield text, new
        return
    known = "|".join(map(re.escape, sorted(labels, key=len, reverse=True)))
    for item in re.split(f", ?(?=(?:{known})=)", text):
        found = re.fullmatch(f"({known})=(.*)", item, re.DOTALL)
        yield (found[1], found[2]) if found else item.rpartition("=")[::2]


def arranged(cells: Sequence[Cell], selection: Selection) -> list[Cell]:
    return located(selection.select(cells))


def _matching(cells: Sequence[Cell], key: str, wanted: Sequence[str]) -> list[Cell]:
    if not wanted:
        return list(cells)
    # An attack on text has no epsilon to be chosen by, nor one on images any words.
    modality = {"eps": "image", "words": "text"}.get(key)
    free = [cell for cell in cells if modality and modality not in cell["edits"]]
    groups = grouped(
        (cell for cell in cells if not modality or modality in cell["edits"]), lambda cell: _shown(cell, key)
    )
    found: dict[str, None] = {}
    for text in wanted:
        for name in [text] if text in groups else _names(text):
            own = [label for label, (cell, *_) in groups.items() if _is(cell, key, name)]
            if name not in groups and not own:
                raise UsageError(f"These results have no {key} '{name}'. {suggest(name, groups)}")
            found |= dict.fromkeys([name] * (name in groups) + own)
    return [cell for label in found for cell in groups[label]] + free


def _shown(cell: Cell, key: str) -> str:
    return cell["labels"][key] if key in KINDS else show_number(cell["eps"]) if key == "eps" else str(cell[key])


def _is(cell: Cell, key: str, name: str) -> bool:
    """A bare name takes in all its variants."""
    return isclose(cell["eps"], parse_number(name), rel_tol=1e-9) if key == "eps" else cell[key] == name

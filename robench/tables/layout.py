"""A pivot as a table: its figures with their intervals and marks, its title, and its legend."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from robench.tables import notes
from robench.tables.cells import CLEAN, WORST, grouped, origin
from robench.tables.dimensions import by, main_draws, values
from robench.tables.pivot import MEAN, Label, Pivot, Spot, Standing
from robench.tables.scores import Difference, Score, difference
from robench.tables.table import MISSING, Piece, Styled, Table, percent
from robench.units import show_budget

Intervals = Literal["auto", "each", "widest"]
_UNCLEAR: Piece = ("mark", "†")
_NO_GAIN: Piece = ("mark", "‡")
_MOST_COLUMNS_WITH_INTERVALS = 6
_UNAWARE = (
    "Unaware is the robust figure when the attack is made on the model without the defense, as some papers report. "
    "It is no worst case."
)


class Merit(NamedTuple):
    """What rows sort by."""

    is_sound: bool
    """Whether it is whole, and has no flag."""
    is_whole: bool
    value: float
    """The row's lowest figure."""


@dataclass(frozen=True)
class Layout:
    pivot: Pivot
    baseline: str | None = None
    intervals: Intervals = "auto"
    sort: bool = False
    is_overview: bool = False
    """Its notes also say how each figure came about, which a paper leaves to the protocol."""

    def table(self) -> Table:
        pivot = self.pivot
        header = [heading(name) for name in pivot.down]
        header += [text for column in pivot.columns for text in self._beside(self._column(column), "unaware")]
        body = [[*self._names(pivot.down, row), *self._figures(row)] for row in self.rows]
        own = [
            *[_UNAWARE] * self._has_unaware,
            *self._legend(),
            *self._doubts(),
            *notes.of_pivot(pivot, self.is_overview),
        ]
        has_blocks = len(pivot.down) > 1 and not pivot.down[0].startswith("defense.")
        return Table(title(pivot), header, body, own, len(pivot.down), self._footer(), has_blocks)

    @cached_property
    def rows(self) -> list[Label]:
        if not self.sort:
            return self.pivot.rows
        fixed = [at for at, name in enumerate(self.pivot.down) if not name.startswith(("model", "defense"))]
        blocks = grouped(self.pivot.rows, lambda row: tuple(row[at] for at in fixed)).values()
        return [row for block in blocks for row in sorted(block, key=self.merit, reverse=True)]

    def merit(self, row: Label) -> Merit:
        """By its means where there are any. A column that no row has a figure in counts against none."""
        pivot = self.pivot
        columns = [column for column in pivot.columns if MEAN in column] or self._main_columns
        scores = [score for column in columns if (score := pivot.scores[row, column]).status != "n/a"]
        known = [score.value for score in scores if score.value is not None]
        is_whole = len(known) == len(scores) > 0
        return Merit(is_whole and not any(score.flags for score in scores), is_whole, round(min(known, default=-1), 9))

    @cached_property
    def _main_columns(self) -> list[Label]:
        pivot, draws = self.pivot, main_draws(self.pivot.cells).values()
        filled = {column for (_, column), score in pivot.scores.items() if score.value is not None}
        at = pivot.across.index("dataset") if "dataset" in pivot.across else None
        return [column for column in filled if at is None or column[at] in draws]

    @cached_property
    def standings(self) -> dict[Spot, Standing]:
        return self.pivot.standings(self.pivot.scores)

    @cached_property
    def gains(self) -> dict[Spot, Difference]:
        pivot, found = self.pivot, {}
        for spot, score in pivot.scores.items() if self.baseline else ():
            other = pivot.scores.get(pivot.spot(pivot.at(spot) | {"defense": self.baseline or ""}))
            if other and other is not score and score.status == other.status == "done":
                found[spot] = difference(score, other)
        return found

    @cached_property
    def _clean_standings(self) -> dict[Spot, Standing]:
        cleans = {spot: score.clean for spot, score in self.pivot.scores.items()} if self.pivot.has_pairs else {}
        return self.pivot.standings(cleans)

    @cached_property
    def _has_unaware(self) -> bool:
        return self.pivot.has_pairs and any("unaware" in cell["metrics"] for cell in self.pivot.cells)

    @cached_property
    def _has_seeds(self) -> bool:
        return any(score.deviation is not None for score in self.pivot.scores.values())

    @cached_property
    def _has_brackets(self) -> bool:
        is_crowded = self._has_seeds or self.gains or len(self.pivot.columns) > _MOST_COLUMNS_WITH_INTERVALS
        return self.intervals == "each" or (self.intervals == "auto" and not is_crowded)

    def _beside(self, text: str, unaware: str) -> list[str]:
        return [text, unaware] if self._has_unaware else [text]

    def _names(self, dimensions: Label, label: Label) -> list[str]:
        return [
            self._defenses[value] if name == "defense" else value for name, value in zip(dimensions, label, strict=True)
        ]

    def _column(self, label: Label) -> str:
        names = zip(self.pivot.across, self._names(self.pivot.across, label), strict=True)
        # An option's value means nothing without its name.
        parts = [
            f"{heading(name)}={part}" if ("." in name or name == "seed") and part not in (CLEAN, WORST) else part
            for name, part in names
        ]
        first, *more = [part for part in dict.fromkeys(parts) if part]
        return Styled(first, *(("sub", f", {part}") for part in more))

    @cached_property
    def _defenses(self) -> dict[str, str]:
        """Each name with the marks of its origin."""
        names: dict[str, str] = {}
        for (name,), own in by(self.pivot.cells, "defense").items():
            marks = [notes.ORIGIN_MARKS[kind] for kind in origin(own[0]) if not self.is_overview]
            names[name] = Styled(name, *marks, *[notes.TRAINED_ON] * (name in self._never_zero_shot))
        return names

    @cached_property
    def _never_zero_shot(self) -> set[str]:
        """The defenses whose name takes the mark that all their figures would."""
        if self.is_overview or "defense" not in self.pivot.axes:
            return set()
        done = by((cell for cell in self.pivot.cells if cell["status"] == "done"), "defense")
        return {name for (name,), own in done.items() if all(map(notes.was_trained_on, own))}

    def _figures(self, row: Label) -> Iterator[str]:
        for column in self.pivot.columns:
            unaware = self.pivot.scores[row, column].unaware
            yield from self._beside(self._entry((row, column)), MISSING if unaware is None else percent(unaware))

    def _entry(self, spot: Spot) -> str:
        score, is_mean = self.pivot.scores[spot], self.pivot.at(spot).get("dataset") == MEAN
        if score.value is None:
            return MISSING if is_mean or score.status == "missing" else score.status
        parts = [*_figure(score.clean, self._clean_standings.get(spot)), " / "] if self.pivot.has_pairs else []
        parts += _figure(score, self.standings.get(spot))
        parts += [_brackets(score)] * self._has_brackets
        if gain := self.gains.get(spot):
            parts += [("small", f" ({100 * gain.gap:+z.1f})"), *[_NO_GAIN] * (not gain.is_significant)]
        parts += [notes.FLAGGED] * bool(score.flags)
        if not is_mean and score.cells[0]["at"]["defense"] not in self._never_zero_shot:
            parts += [notes.TRAINED_ON] * any(map(notes.was_trained_on, score.cells))
        return Styled(*parts, value=score.value)

    def _footer(self) -> list[list[str]]:
        if self._has_brackets:
            return []
        widest = [_or_missing(self._reach(column)) for column in self.pivot.columns]
        line = [text for each in widest for text in self._beside(each, "")]
        return [["95% interval", *[""] * (len(self.pivot.down) - 1), *line]] * any(each != MISSING for each in widest)

    def _reach(self, column: Label) -> float | None:
        scores = (self.pivot.scores[row, column] for row in self.pivot.rows)
        gaps = [abs(bound - _or(score.value, 0)) for score in scores for bound in score.interval or ()]
        return max(gaps, default=None)

    def _legend(self) -> Iterator[str]:
        pivot, parts = self.pivot, list[str | Piece]()
        figure, standings = "robust figure" if pivot.has_pairs else "figure", self.standings | self._clean_standings
        if self._has_seeds:
            parts.append("Mean ± standard deviation over seeds. ")
        if not any(score.interval for score in pivot.scores.values()):
            parts.append("These figures have no interval. " * any(each.value for each in pivot.scores.values()))
        elif self._has_brackets:
            parts.append(f"Brackets give the {figure}'s 95% interval. ")
        else:
            parts.append(f"No {figure}'s 95% interval reaches further from it than the last row says. ")
        if self.gains:
            parts.append(f"Parentheses give the gain over {self.baseline}. ")
        if standings:
            parts += [("best", "Best"), " and ", ("second", "second best"), " are marked"]
            parts.append(" among unflagged figures. " if any(each.flags for each in pivot.scores.values()) else ". ")
        if any(score.status == "missing" for score in pivot.scores.values()):
            parts.append(f"A dash was not run{', and leaves no mean' * ('dataset' in pivot.axes)}. ")
        if any(parts):
            yield Styled(*parts[:-1], str(parts[-1]).rstrip())

    def _doubts(self) -> Iterator[str]:
        done = (cell for cell in self.pivot.cells if cell["status"] == "done")
        how = "is not significant by a paired test at 5%" + " in every seed" * self._has_seeds
        how += (
            "." if all(cell.get("shares") and cell.get("clean_shares") for cell in done) else ", or cannot be tested."
        )
        if not all(each.is_clear for each in (*self.standings.values(), *self._clean_standings.values())):
            yield notes.note(_UNCLEAR, f"The lead over the next best {how}")
        if not all(gain.is_significant for gain in self.gains.values()):
            yield notes.note(_NO_GAIN, f"The gain or loss {how}")


def title(pivot: Pivot, what: str | None = None) -> str:
    first, axes = pivot.measured[0], pivot.axes
    datasets, seeds = notes.averaged(pivot), values(pivot.measured, "seed")
    count = len({cell["labels"]["dataset"] for cell in pivot.measured})
    shown = {"model": "of", "defense": "with", "attack": "under"}
    words = [what or ("Clean / robust" if pivot.has_pairs else "Clean and robust"), f"{first['metric']} (%)"]
    words += [
        f"{word} {first['at'][kind]}" for kind, word in shown.items() if kind not in axes and first["at"][kind] != WORST
    ]
    if "dataset" not in axes and count == 1:
        words.append(f"on {datasets[0] if len(datasets) == 1 else first['labels']['dataset']}")
    parts = [" ".join(words), *[f"mean of {count} datasets"] * ("dataset" not in axes and count > 1)]
    parts += [show_budget(first)] * ("budget" not in axes)
    parts += [f"seed{'s' * (len(seeds) > 1)} {notes.listed(sorted(seeds, key=int))}"] * ("seed" not in axes)
    return ", ".join(parts)


def heading(dimension: str) -> str:
    return dimension.partition(".")[2] or dimension.capitalize()


def with_interval(score: Score) -> str:
    """A figure that competes with no other."""
    if score.value is None:
        return MISSING if score.status == "missing" else score.status
    return Styled(percent(score.value), _brackets(score), *[notes.FLAGGED] * bool(score.flags), value=score.value)


def _brackets(score: Score) -> Piece:
    return "small", f" [{', '.join(map(percent, score.interval))}]" if score.interval else ""


def _figure(score: Score, standing: Standing | None) -> list[str | Piece]:
    styles: Mapping[int | None, Literal["best", "second", "plain"]] = {1: "best", 2: "second", None: "plain"}
    parts: list[str | Piece] = [(styles[standing.place if standing else None], percent(_or(score.value, 0)))]
    parts += [_UNCLEAR] if standing and not standing.is_clear else []
    return parts + ([("small", f" ± {percent(score.deviation)}")] if score.deviation is not None else [])


def _or(value: float | None, default: float) -> float:
    return default if value is None else value


def _or_missing(reach: float | None) -> str:
    return MISSING if reach is None else Styled(("small", f"±{percent(reach)}"))

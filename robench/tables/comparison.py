"""Two defenses, sample by sample."""

from collections.abc import Iterator, Sequence

from robench.errors import UsageError, suggest
from robench.tables import notes, stats
from robench.tables.cells import Cell
from robench.tables.dimensions import values
from robench.tables.layout import title, with_interval
from robench.tables.pivot import Label, Pivot, pivots
from robench.tables.records import Record
from robench.tables.scores import Score, difference
from robench.tables.table import MISSING, Table

_LEGEND = (
    "Wins and losses count the samples on which the first scores higher and lower. p is two-sided, by the exact "
    "McNemar test, or by the paired t-test for graded scores. The verdict is at 5%, after Holm's adjustment for the "
    "rows of this table."
)


class Comparison:
    """For one model and metric."""

    def __init__(self, pivot: Pivot, names: tuple[str, str]) -> None:
        self.pivot, self.names = pivot, names
        rows = [row for row in pivot.rows if any(score.cells for score in self._scores(row))]
        self.rows, self.records = rows, list(map(self._record, rows))
        self.has_common_ground = any(all(score.cells for score in self._scores(row)) for row in rows)
        tested = [record for record in self.records if record["p"] is not None]
        for record, p in zip(tested, stats.holm([record["p"] for record in tested]), strict=True):
            leader = names[0] if record["difference"] > 0 else names[1]
            record |= {"adjusted_p": p, "verdict": f"{leader} leads" if p < stats.ALPHA else "not significant"}

    def table(self) -> Table:
        header = ["Attack", "Budget", "Dataset", *self.names, "Difference", "Wins / losses", "p", "Adjusted", "Verdict"]
        rows = [
            [*row, *map(with_interval, self._scores(row)), *_outcome(record)]
            for row, record in zip(self.rows, self.records, strict=True)
        ]
        own = [
            _LEGEND + " Over several seeds, p is the highest of theirs." * (len(values(self.pivot.cells, "seed")) > 1)
        ]
        own += notes.of_pivot(self.pivot, is_overview=False, is_marked=False)
        return Table(title(self.pivot, f"{self.names[0]} against {self.names[1]}:"), header, rows, own, 3, [], True)

    def _scores(self, row: Label) -> list[Score]:
        return [self.pivot.scores.get((row, (name,)), Score([])) for name in self.names]

    def _record(self, row: Label) -> Record:
        first, second = scores = self._scores(row)
        at, cell = dict(zip(self.pivot.down, row, strict=True)), self.pivot.cells[0]
        record: Record = {"model": cell["at"]["model"], "metric": cell["metric"], **at}
        record |= {"seeds": values(self.pivot.cells, "seed"), "first": self.names[0], "second": self.names[1]}
        record |= {
            "first_value": first.value,
            "second_value": second.value,
            "flags": sorted({*first.flags, *second.flags}),
        }
        record |= dict.fromkeys(("difference", "wins", "losses", "test", "p", "adjusted_p"))
        if absent := [
            f"{name}: {each.status}" for name, each in zip(self.names, scores, strict=True) if each.value is None
        ]:
            return record | {"verdict": "; ".join(absent)}
        gap, paired = difference(first, second)
        return record | {"difference": gap, **(paired._asdict() if paired else {}), "verdict": "cannot be tested"}


def comparisons(cells: Sequence[Cell], first: str, second: str) -> Iterator[Comparison]:
    """Of `located` cells."""
    names = _find(cells, first), _find(cells, second)
    if names[0] == names[1]:
        raise UsageError("Name two different defenses.")
    chosen = [cell for cell in cells if cell["at"]["defense"] in names]
    found = [Comparison(pivot, names) for pivot in pivots(chosen, ["attack", "budget", "dataset"], ["defense"])]
    shared = [each for each in found if each.has_common_ground]
    if not shared:
        raise UsageError(
            f"{names[0]} and {names[1]} have no result on the same samples. Run both with the same model, dataset, "
            "-n and --seed."
        )
    yield from shared


def _find(cells: Sequence[Cell], name: str) -> str:
    names = values(cells, "defense")
    found = (
        [name]
        if name in names
        else values((c for c in cells if name in (c["defense"], c["labels"]["defense"])), "defense")
    )
    if len(found) != 1:
        hint = f"Name one of: {', '.join(found)}." if found else suggest(name, names)
        raise UsageError(f"These results have {'several defenses' if found else 'no defense'} called '{name}'. {hint}")
    return found[0]


def _outcome(record: Record) -> list[str]:
    gap = MISSING if record["difference"] is None else f"{100 * record['difference']:+z.1f}"
    if record["p"] is None:
        return [gap, MISSING, MISSING, MISSING, MISSING if record["difference"] is None else record["verdict"]]
    ps = [f"{record[name]:.2g}" if record[name] > 1e-300 else "<1e-300" for name in ("p", "adjusted_p")]
    return [gap, f"{record['wins']} / {record['losses']}", *ps, record["verdict"]]

"""What a run would do: each cell's stored and missing samples, and the time that the missing ones would take."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from robench.grid import summary
from robench.grid.estimate import Estimator
from robench.grid.parts import Part
from robench.grid.plan import Cell
from robench.grid.signature import signature
from robench.grid.store import Store


@dataclass(frozen=True)
class Forecast:
    cells: list[dict[str, Any]]
    seconds: float | None
    """From the start of the first cell to the end of the last, if every cell has an estimate."""
    problems: list[str]
    """Why some cells have none."""


def forecast(cells: Sequence[Cell], part: Part, store: Store, estimator: Estimator | None, workers: int) -> Forecast:
    rows, missing = {}, {}
    for place, numbers in part.portions(cells).items():
        cell = cells[place]
        stored = _stored_keys(cell, store)
        portions = [[cell.data.keys[sample] for sample in cell.portions[number]] for number in numbers]
        missing[place] = [count for keys in portions if (count := sum(key not in stored for key in keys))]
        counts = {"cached": sum(map(len, portions)) - sum(missing[place]), "missing": sum(missing[place])}
        rows[place] = summary.describe_cell(cell) | counts | {"estimate": None}
    if not estimator:
        return Forecast(list(rows.values()), None, [])

    costs = estimator.costs({place: (cells[place], counts) for place, counts in missing.items()})
    for place, cost in costs.items():
        rows[place]["estimate"] = cost and round(cost.total, 3)
    known = [cost for cost in costs.values() if cost]
    if len(known) < len(costs):
        return Forecast(list(rows.values()), None, estimator.problems)
    # More workers do not shorten a training, or a portion.
    seconds = max([sum(cost.total for cost in known) / workers, *(cost.longest for cost in known)])
    return Forecast(list(rows.values()), estimator.loading + seconds, [])


def _stored_keys(cell: Cell, store: Store) -> set[str]:
    note = store.note(signature(cell))
    shards = store.shards(note["shards"]) if note else ()
    return {record.key for _, shard in shards if shard for record in shard.records}

"""Work through a run's cells: reuse what is stored, compute what is missing, and fail only what is broken."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import groupby
from typing import Any

import torch

from robench import progress
from robench.data.images import ImageLoader
from robench.errors import NotApplicable, UsageError, describe
from robench.grid import summary
from robench.grid.defended import defend, load_model
from robench.grid.evaluate import Evaluation, Subject
from robench.grid.plan import Cell, Job
from robench.grid.store import Record, Shard, Store
from robench.models import Embedder

Row = dict[str, Any]
Result = tuple[Cell, Row, list[str]]
"""A cell, its summary, and the shard files that the summary was made from."""


def run_jobs(jobs: list[Job], store: Store) -> list[Row]:
    store.check_writable()
    rows = []
    with progress.bar("samples", sum(len(cell.data.samples) for job in jobs for cell in job.cells())) as advance:
        for job in jobs:
            base, loaders = load_model(job), cache(ImageLoader)
            for _, cells in groupby(job.cells(), lambda cell: cell.defense.label):
                for cell, row, shards in _run_defense(list(cells), base, loaders, store, advance):
                    store.put_summary(summary.summary_key(cell), row, shards)
                    progress.say(_status_line(row))
                    rows.append(row)
    return rows


def _run_defense(
    cells: list[Cell],
    base: Embedder,
    loaders: Callable[..., ImageLoader],
    store: Store,
    advance: Callable[[float], None],
) -> Iterator[Result]:
    job = cells[0].job
    try:
        subject = Subject(defend(base, cells[0].defense, job), job)
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        for cell in cells:
            advance(len(cell.data.samples))
            yield (
                cell,
                summary.unfinished(cell, None, "failed", f"The defense failed. {describe(error)}", []),
                [],
            )
        return

    evaluation = None
    for cell in cells:
        done: dict[str, tuple[Record, Shard]] = {}
        try:
            if evaluation is None or evaluation.data is not cell.data:
                load = loaders(subject.model.resize, subject.device, subject.dtype)
                evaluation = Evaluation(subject, cell.data, load)
            row, files = _run_cell(cell, evaluation, store, done, advance)
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            status = "n/a" if isinstance(error, NotApplicable) else "failed"
            hint = " Lower --batch-size." if isinstance(error, torch.OutOfMemoryError) else ""
            row, files = summary.unfinished(cell, subject.defended, status, describe(error) + hint, []), []
        advance(len(cell.data.samples) - len(done))
        yield cell, row, files


def _run_cell(
    cell: Cell,
    evaluation: Evaluation,
    store: Store,
    done: dict[str, tuple[Record, Shard]],
    advance: Callable[[float], None],
) -> tuple[Row, list[str]]:
    """Fill `done` with a record for each of the cell's samples."""
    defended, keys, identity = evaluation.subject.defended, cell.data.keys, evaluation.identity(cell)
    wanted, files = set(keys.values()), []

    def take(file: str, shard: Shard) -> None:
        if new := {record.key: (record, shard) for record in shard.records if record.key in wanted}:
            wanted.difference_update(new)
            done.update(new)
            files.append(file)
            advance(len(new))

    for file, shard in store.shards(identity):
        if evaluation.matches(shard.probe):
            take(file, shard)
    missing = [sample for sample, key in keys.items() if key in wanted]
    if missing and evaluation.obstacle:
        flag, reason = evaluation.obstacle
        return summary.unfinished(cell, defended, "failed", reason, [flag]), []
    for shard in evaluation.shards(cell, missing):
        take(store.add_shard(identity, shard), shard)
    return summary.finished(cell, defended, done), files


def _status_line(row: Row) -> str:
    labels = row["labels"]
    cell = f"{labels['model']}, {labels['defense']}, {labels['attack']}, {labels['dataset']}"
    if row["status"] != "done":
        return f"{cell}: {row['status']}. {row['reason']}"
    return f"{cell}: clean {row['clean']:.1%}, robust {row['robust']:.1%}"

"""What the command line and Python callers share. Heavy imports wait until they are needed."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from robench import progress
from robench.errors import UsageError
from robench.files import write_atomically
from robench.grid.settings import read_settings
from robench.grid.store import Store
from robench.tables import read_cells, render

if TYPE_CHECKING:
    import pandas as pd


def run(grid: str | Path | None = None, *, dry_run: bool = False, **settings: Any) -> "pd.DataFrame":
    """Run model x defense x dataset x attack x epsilon, and return one row for each cell.

    The settings are the flags of `robench run`, with underscores: `run(defense=["none", "tecoa"], attack="aa",
    n=50)`. They override the YAML file `grid`. Bad input raises `UsageError`. A cell that fails has the status
    "failed" and no figures.
    """
    import pandas as pd

    cells = pd.DataFrame(run_cells(grid, dry_run=dry_run, **settings))
    return cells if dry_run else cells.astype(dict.fromkeys(("clean", "robust", "seconds"), float))


def run_cells(grid: str | Path | None = None, *, dry_run: bool = False, **settings: Any) -> list[dict[str, Any]]:
    given = read_settings(grid, settings)
    with progress.display():
        from robench.grid.plan import plan
        from robench.grid.runner import run_jobs
        from robench.grid.summary import describe_cell

        jobs = plan(given)
        if dry_run:
            return [describe_cell(cell) for job in jobs for cell in job.cells()]
        return run_jobs(jobs, Store(given.out))


def train(defense: Any, *, dataset: Any = None, out: str | Path | None = None, **settings: Any) -> Path:
    """Fine-tune one defense on `dataset`, and return its checkpoint: `out`, or else the file in the cache.

    `settings` may name the model, suite, seed, device and plugin files.
    """
    given = read_settings(None, {"defense": defense, "dataset": dataset, "train_dataset": dataset, **settings})
    if out is not None and Path(out).is_dir():
        raise UsageError(f"{out} is a folder. Name the file to write, such as {Path(out, 'weights.safetensors')}.")
    with progress.display():
        from robench.grid.defended import load_model, trained_weights
        from robench.grid.plan import plan

        job, *other_models = plan(given, evaluate=False)
        choice, *other_defenses = job.defenses
        if other_models or other_defenses:
            raise UsageError("Train one defense on one model at a time.")
        if not job.train_data:
            raise UsageError(f"{choice.label} needs no training.")
        cached = trained_weights(load_model(job), choice, job)
    if out is None:
        return cached
    write_atomically(Path(out), cached.read_bytes())
    return Path(out)


def report(*folders: str | Path, format: str = "markdown") -> str:
    """The results stored in `folders` (by default runs/) as markdown, latex or json."""
    return render(read_cells(Path(folder).expanduser() for folder in folders or ["runs"]), format)

"""What the command line and Python callers share. Heavy imports wait until they are needed."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from robench import progress
from robench.errors import UsageError
from robench.files import write_atomically
from robench.grid.settings import read_settings
from robench.grid.status import cell_states
from robench.grid.store import Store
from robench.tables.cells import cell_of
from robench.tables.records import public
from robench.tables.runs import plan_totals

if TYPE_CHECKING:
    import pandas as pd

    from robench.grid.plan import Job


def run(grid: str | Path | None = None, *, dry_run: bool = False, **settings: Any) -> "pd.DataFrame":
    """Run model x defense x dataset x attack x budget, and return one row for each cell.

    The settings are the flags of `robench run`, with underscores: `run(defense=["none", "tecoa"], attack="aa",
    n=50)`. They override the YAML file `grid`. Bad input raises `UsageError`. A cell that fails has the status
    "failed" and no figures.
    """
    import pandas as pd

    cells = run_cells(grid, dry_run=dry_run, **settings)
    if dry_run or not cells:
        return pd.DataFrame(cells)
    return pd.DataFrame(public(cells)).astype(dict.fromkeys(("clean", "robust", "worst_case", "seconds"), float))


def run_cells(
    grid: str | Path | None = None,
    *,
    dry_run: bool = False,
    estimate: bool = True,
    replay: str | Path | None = None,
    **settings: Any,
) -> list[dict[str, Any]]:
    from robench.launch import dry, run

    given, record = read_settings(grid, settings), Path(replay).expanduser().absolute() if replay else None
    with progress.display():
        if not dry_run:
            store, summaries = run.run(given, record)
            return [cell_of(store, summary) for summary in summaries]
        forecast, workers = dry.dry_run(given, record, estimate)
    for problem in forecast.problems:
        progress.say(f"No estimate. {problem}")
    progress.say(plan_totals(forecast.cells, forecast.seconds, workers))
    return forecast.cells


def status(folder: str | Path = "runs") -> list[dict[str, Any]]:
    """Each cell that was asked for in `folder`, with its `status`, the samples that are `done`, and any `reason`."""
    return cell_states(Store(Path(folder).expanduser()))


def train(defense: Any, *, dataset: Any = None, out: str | Path | None = None, **settings: Any) -> Path:
    """Fine-tune one defense on `dataset`, and return its checkpoint: `out`, or else the file in the cache.

    `settings` may name the model, suite, seed, device and plugin files. The metrics and their curves are beside
    the checkpoint. Under torchrun, every process must make the call.
    """
    out = None if out is None else Path(out).expanduser()
    if out and out.is_dir():
        raise UsageError(f"{out} is a folder. Name the file to write, such as {out / 'weights.safetensors'}.")
    with progress.display():
        from robench.grid.defended import load_model
        from robench.grid.trained import trained_weights
        from robench.training.history import history_files
        from robench.training.team import Team

        job = _training_job(defense, dataset, settings)
        plain, team = load_model(job), Team.join(job.device)
        cached = trained_weights(plain.model, plain.base, job.defenses[0], job, team)
        if out and team.leads:
            for source, copy in zip((cached, *history_files(cached)), (out, *history_files(out)), strict=True):
                if source.exists():
                    write_atomically(copy, source.read_bytes())
        team.share(lambda: None)  # so that no process returns before the file is there
    return out or cached


def tune(
    defense: Any,
    *,
    search: Mapping[str, Any] | None = None,
    trials: int = 25,
    fraction: float = 0.1,
    dataset: Any = None,
    **settings: Any,
) -> "pd.DataFrame":
    """Search a trained defense's options, and return a row for each trial, the best first.

    `search` maps options to a range, "1e-6..1e-4", or to a list. Each trial trains on `fraction` of `dataset`, and
    is scored on held-out images of it. `settings` are those of `train`.
    """
    import pandas as pd

    if trials < 1 or not 0 < fraction <= 1:
        raise UsageError("Tuning needs one trial or more, and a fraction above 0 and at most 1.")
    with progress.display():
        from robench.grid.tuning import tune_options

        return pd.DataFrame(tune_options(_training_job(defense, dataset, settings), search or {}, trials, fraction))


def _training_job(defense: Any, dataset: Any, settings: Mapping[str, Any]) -> "Job":
    from robench.grid.plan import plan

    given = read_settings(None, {"defense": defense, "dataset": dataset, "train_dataset": dataset, **settings})
    job, *other_models = plan(given, evaluate=False)
    choice, *other_defenses = job.defenses
    if other_models or other_defenses:
        raise UsageError("Train one defense on one model with one seed at a time.")
    if choice.base or not job.train_data:
        raise UsageError(f"{choice.name if choice.base else choice.label} needs no training.")
    return job


def export(checkpoint: str | Path, out: str | Path, *, model: Any = None, plugin: Any = None) -> Path:
    """Write `model` with the checkpoint's vision tower to the new folder `out`, for open_clip's `local-dir:`.

    The default model is the one that the checkpoint's recipe names, and else ViT-B-32/openai.
    """
    folder = Path(out).expanduser()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} exists already. Name a new folder.")
    with progress.display():
        from robench.checkpoints import load_checkpoint
        from robench.checkpoints.export import export_folder
        from robench.checkpoints.reading import locate, read
        from robench.grid.defended import load_model
        from robench.grid.plan import plan

        model = model or read(locate(checkpoint))[1].get("recipe", {}).get("model", "ViT-B-32/openai")
        job, *other_models = plan(
            read_settings(None, {"model": model, "plugin": plugin, "device": "cpu"}), evaluate=False
        )
        if other_models:
            raise UsageError("Name one model.")
        tuned = load_model(job).model
        export_folder(tuned, load_checkpoint(checkpoint, tuned), folder)
    return folder


def audit(
    folder: str | Path = "runs",
    *,
    n: int = 64,
    plugin: Any = None,
    dataset: Any = None,
    data_root: str | Path | None = None,
    device: str | None = None,
    batch_size: int | None = None,
) -> list[dict[str, Any]]:
    """Look for gradient masking in each finished cell of `folder`, on its first `n` samples.

    Returns each cell's `verdict` and `checks`. A failed check becomes a flag in later reports. `dataset` is where the
    cells' dataset is now, if it has moved.
    """
    flags = {"n": n, "plugin": plugin, "dataset": dataset, "data_root": data_root}
    store, plugins, changes = _revisit(folder, flags | {"device": device, "batch_size": batch_size})
    with progress.display():
        from robench.checks.audit import audit_cells

        return audit_cells(store, changes.pop("n"), plugins, changes)


def verify(
    folder: str | Path = "runs", *, plugin: Any = None, dataset: Any = None, data_root: str | Path | None = None
) -> list[dict[str, Any]]:
    """Score the saved examples of each finished cell again on a CPU, and check its records and its figures.

    Returns each cell's `verdict` and `problems`.
    """
    arguments = _revisit(folder, {"plugin": plugin, "dataset": dataset, "data_root": data_root})
    with progress.display():
        from robench.checks.verify import verify_cells

        return verify_cells(*arguments)


def check_data(dataset: Any = None, **settings: Any) -> list[dict[str, Any]]:
    """Read datasets and decode all their images. Returns each one's counts, `preview`, `notes` and `problems`.

    `settings` may name a suite, whose datasets are then the default, a data_root, a template and plugin files.
    """
    given = read_settings(None, {"dataset": dataset, **settings})
    with progress.display():
        from robench.checks.data import check_datasets

        return check_datasets(given)


def check_plugin(*names: str, defense: Any = None, attack: Any = None, plugin: Any = None) -> list[dict[str, Any]]:
    """Try defenses and attacks against the plugin contract. Returns each one's `verdict` and `checks`.

    With no name, those are all that the `plugin` files offer, or else all that are installed beside robench.
    """
    files = read_settings(None, {"plugin": plugin}).plugin
    with progress.display():
        from robench.checks.contract import check_contracts

        return check_contracts(list(names), defense, attack, files)


def _revisit(folder: str | Path, flags: Mapping[str, Any]) -> tuple[Store, list[Path], dict[str, Any]]:
    """Paths are made absolute, since a cell is rebuilt in the folder of its run."""
    given, store = read_settings(None, flags), Store(Path(folder).expanduser().resolve())
    store.finished()
    changes = {name: getattr(given, name) for name in given.model_fields_set - {"plugin", "dataset"}}
    if given.data_root:
        changes["data_root"] = given.data_root.absolute()
    if given.dataset:
        changes["dataset"] = [
            replace(spec, name=str(Path(spec.name).expanduser().absolute())) for spec in given.dataset
        ]
        if len(given.dataset) > 1:
            raise UsageError("Name one dataset.")
    return store, given.plugin, changes

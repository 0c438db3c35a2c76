"""The settings of one cell as its summary keeps them, and the cell again from those."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from robench import options
from robench.data.images import ImageLoader
from robench.errors import UsageError
from robench.files import cache_dir, digest, write_atomically
from robench.grid.bench import Bench
from robench.grid.defended import defend, load_model
from robench.grid.plan import Cell, make_jobs
from robench.grid.settings import Suite
from robench.grid.store import Record, Shard, Store, Summary
from robench.grid.subject import Subject
from robench.grid.summary import Done, fingerprints
from robench.grid.trained import cached_weights
from robench.plugins import Registry

_SHARED = {"suite", "norm", "class_name", "masked_lm", "sentence_encoder", "n", "template", "seed", "unaware"}
_PRESETS = {"training", "vpt", "options", "data_root", "skip_unreadable"}


def request_of(cell: Cell, bench: Bench) -> dict[str, Any]:
    """With the suites' values filled in, so that it needs none of their files."""
    settings, subject = cell.job.settings, bench.subject
    choices = {"model": cell.job.model, "defense": cell.defense, "attack": cell.attack, "dataset": cell.data.choice}
    own = {
        **{kind: {choice.spec.name: choice.spec.options} for kind, choice in choices.items() if choice.spec},
        "eps": f"{cell.budget.eps!r}/1",  # a bare 1 would be taken for a slip
        "words": str(cell.budget.words),
        "view": cell.data.view,
        "gallery": cell.data.gallery,
        "precision": "fp64" if subject.precision == "fp64" else None,
    }
    return {
        "settings": options.plain({name: getattr(settings, name) for name in sorted(_SHARED | _PRESETS)} | own),
        "plugins": [str(file.resolve()) for file in settings.plugin],
        "folder": str(Path.cwd()),
        "weights": subject.defended.weights,
        "device": subject.device.type,
        "batch_size": subject.batch_size,
        "threads": torch.get_num_threads(),
        "head": bench.task.identity,
    }


def remember_plugins(files: Iterable[Path]) -> None:
    """Results may come from a stranger, so they get to name only code that this user has run."""
    for file in files:
        if not (mark := _mark(str(file.resolve()))).exists():
            write_atomically(mark, b"")


def trusted_plugins(recorded: Sequence[str], given: Sequence[Path]) -> list[Path]:
    """The files that a stored run loaded, where a given one takes the place of that of its name."""
    names = {file.name for file in given}
    for file in (others := [file for file in recorded if Path(file).name not in names]):
        if not (_mark(file).exists() and Path(file).exists()):
            raise UsageError(f"It needs the plugin file {file}. If you trust that, name it with --plugin.")
    return [*given, *map(Path, others)]


class Replay:
    """Rebuilds stored cells. Those that follow each other share their model and their data."""

    def __init__(self, plugins: Sequence[Path], **changes: Any) -> None:
        """`changes` are settings to use in place of the stored ones."""
        self.plugins, self.changes = [file.resolve() for file in plugins], changes
        self._last: tuple[object, Bench] | None = None

    @contextmanager
    def __call__(self, summary: Summary, **changes: Any) -> Iterator[tuple[Cell, Bench, Registry]]:
        """In the folder that the run was made in, if that exists, since options may hold relative paths."""
        if not (request := summary.get("request")):
            raise UsageError("It was stored without its settings, by an earlier release. Repeat the run.")
        values = request["settings"] | self.changes | changes
        with chdir(request["folder"]) if Path(request["folder"]).is_dir() else nullcontext():
            settings, registry = (
                Suite.model_validate(values),
                Registry(trusted_plugins(request["plugins"], self.plugins)),
            )
            (cell,) = make_jobs([settings], registry, weights=_weights(request["weights"]))[0].cells()
            key = [{name: value for name, value in values.items() if name not in ("attack", "eps", "words")}]
            key += [request["folder"], request["plugins"], request["weights"]]
            if not self._last or self._last[0] != key:
                self._last = None  # its memory is free before the next model loads
                subject = Subject(defend(load_model(cell.job), cell.defense, cell.job), cell.job, cell.data.framing)
                load = ImageLoader(subject.model.resize, subject.device, subject.dtype)
                self._last = key, Bench(subject, cell.data, load)
            bench = self._last[1]
            cell = Cell(cell.job, cell.defense, bench.data, cell.attack, cell.budget)
            _check_same(
                summary["cell"]["fingerprints"], fingerprints(cell, bench.subject.defended), ("model", "defense")
            )
            yield cell, bench, registry


def stored_records(store: Store, summary: Summary, cell: Cell) -> Done:
    """The records behind a summary. They must cover the samples of `cell`."""
    if not all(map(store.is_whole, summary["shards"])):
        raise UsageError("Its records are missing or were edited. Repeat the run.")
    done: dict[str, tuple[Record, Shard]] = {}
    for shard in map(store.shard, summary["shards"]):
        # A sample is attacked again where its image was wanted and had not been saved.
        done |= {each.key: (each, shard) for each in shard.records if each.key not in done or each.example}
    if not done.keys() >= set(cell.data.keys.values()):
        raise UsageError("The dataset has changed since the run.")
    return done


def _check_same(then: Mapping[str, str], now: Mapping[str, str | None], kinds: Sequence[str]) -> None:
    for kind in kinds:
        if then[kind] != now[kind]:
            raise UsageError(f"The {kind}'s weights or code have changed since the run.")


def _weights(key: str | None) -> Path | None:
    """Training again, on another device, would give others."""
    if key and not cached_weights(key).exists():
        raise UsageError(f"It needs the weights that the run trained. Copy them to {cached_weights(key)}.")
    return cached_weights(key) if key else None


def _mark(plugin: str) -> Path:
    return cache_dir() / "plugins" / digest(plugin)

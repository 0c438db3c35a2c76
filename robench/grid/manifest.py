"""The record of a run: what `status` expects of it, and all that is needed to repeat it."""

import platform
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from robench import options, progress
from robench.errors import UsageError
from robench.files import digest
from robench.grid import evaluate, summary
from robench.grid.plan import Cell, Job, make_jobs
from robench.grid.request import trusted_plugins
from robench.grid.settings import LAUNCH, Settings, Suite
from robench.grid.signature import question, signature
from robench.grid.status import entry_of
from robench.grid.store import Manifest
from robench.options import Spec
from robench.plugins import Registry

# What a replay may do otherwise. None of it changes what is measured.
_FREE = LAUNCH | {"device", "batch_size", "compile", "data_root", "plugin"}


def manifest_of(jobs: Sequence[Job], cells: Sequence[Cell]) -> tuple[str, Manifest]:
    """Its name, which is the same for the same grid however that is launched, and its content."""
    request = {
        "jobs": [_plain(job.settings) for job in jobs],
        "plugins": [str(file.resolve()) for file in jobs[0].settings.plugin],
        "folder": str(Path.cwd()),
    }
    about = {"started": time.time(), "command": sys.argv, "host": platform.node()}
    return digest(request), request | about | _conditions(jobs) | {"cells": list(map(_entry, cells))}


def jobs_of(manifest: Manifest, given: Settings) -> list[Job]:
    """To be called in the run's folder, if that exists, since its paths may be relative."""
    if fixed := given.model_fields_set - _FREE:
        raise UsageError(f"A replay takes '{min(fixed)}' from its record.")
    changes = {name: getattr(given, name) for name in given.model_fields_set}
    changes["plugin"] = plugins = trusted_plugins(manifest["plugins"], given.plugin)
    try:
        suites = [Suite.model_validate(values).model_copy(update=changes) for values in manifest["jobs"]]
    except ValidationError as error:
        raise UsageError(f"The record is damaged: {error.errors()[0]['msg']}.") from None
    jobs = make_jobs(suites, Registry(plugins))

    now = _conditions(jobs)
    if changed := _differences(manifest["inputs"], now["inputs"]):
        raise UsageError(f"The run cannot be repeated, because these have changed: {', '.join(changed)}.")
    if changed := _differences(manifest["environment"], now["environment"]):
        progress.say(f"The figures may differ from the recorded run's, because these do: {', '.join(changed)}.")
    return jobs


def _plain(settings: Suite) -> dict[str, Any]:
    """With the suites' values filled in, so that it needs none of their files."""
    values = {name: getattr(settings, name) for name in Suite.model_fields if name not in LAUNCH | {"plugin"}}
    if settings.devices or settings.slurm:
        values["device"] = None  # it came from those
    for name, value in values.items():
        if isinstance(value, list):
            values[name] = [{each.name: each.options} if isinstance(each, Spec) else each for each in value]
    return options.plain(values)


def _conditions(jobs: Sequence[Job]) -> dict[str, dict[str, Any]]:
    """The `inputs` must be the same in a replay, and the `environment` had better be."""
    inputs: dict[str, set[str]] = {}
    environment: dict[str, Any] = summary.VERSIONS | {"Python": platform.python_version()}
    environment |= {"robench's code": evaluate.CODE, "the device": jobs[0].device.type}
    for job in jobs:
        for data in filter(None, (*job.data, job.train_data)):
            inputs.setdefault(f"the data of {data.label}", set()).add(data.fingerprint)
        layers = (layer for defense in job.defenses for layer in defense.layers)
        for choice in (job.model, *layers, *(attack for attack, _ in job.attacks)):
            inputs.setdefault(f"the options or files of {choice.label}", set()).add(choice.inputs)
            environment[f"the code of {choice.name}"] = choice.code
    return {"inputs": {name: sorted(codes) for name, codes in inputs.items()}, "environment": environment}


def _entry(cell: Cell) -> dict[str, Any]:
    hashes = {"key": summary.summary_key(cell), "signature": signature(cell), "question": question(cell)}
    return entry_of(summary.describe_cell(cell)) | hashes


def _differences(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [name for name in {**then, **now} if then.get(name) != now.get(name)]

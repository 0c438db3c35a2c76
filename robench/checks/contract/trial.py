"""What the trials of defenses and of attacks share."""

import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from robench import progress
from robench.data.images import ImageLoader
from robench.errors import CellError, UsageError, describe
from robench.grid.bench import Bench
from robench.grid.defended import defend, load_model
from robench.grid.plan import Cell, make_jobs
from robench.grid.settings import complete, overlay, read_settings
from robench.grid.subject import Subject
from robench.plugins import Registry

_FEW_STEPS = {"steps": 4, "batch_size": 16, "validation": 0}
_SAMPLES = 8
Check = Callable[[], str]
"""Returns what it found, or raises what went wrong."""


class NotRun(Exception):
    """The check has nothing to say about this plugin."""


def planned(registry: Registry, **settings: Any) -> Cell:
    given = read_settings(None, {"suite": "demo", "n": _SAMPLES, "device": "cpu", "examples": 0} | settings)
    with progress.silence():
        (suite,) = complete(given, registry)
    brief = suite.model_copy(update={"training": overlay(suite.training, _FEW_STEPS)})
    return next(make_jobs([brief], registry)[0].cells())


def bench_of(cell: Cell) -> Bench:
    subject = Subject(defend(load_model(cell.job), cell.defense, cell.job), cell.job)
    return Bench(subject, cell.data, ImageLoader(subject.model.resize, subject.device, subject.dtype))


def answers(checks: Mapping[str, Check]) -> list[dict[str, str]]:
    """The others rest on the first."""
    lines: list[dict[str, str]] = []
    for name, check in checks.items():
        answer, finding = ("not run", "") if lines and lines[0]["answer"] == "fail" else _answer(check)
        lines.append({"check": name, "answer": answer, "finding": finding})
    return lines


def _answer(check: Check) -> tuple[str, str]:
    try:
        return "pass", check()
    except NotRun as reason:
        return "not run", str(reason)
    except (CellError, UsageError) as error:
        return "fail", str(error)
    except (Exception, SystemExit) as error:
        return "fail", describe(error) + _where(error)


def _where(error: BaseException) -> str:
    """The innermost line that is neither robench's nor torch's."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [each for each in frames if not {"robench", "torch"} & set(Path(each.filename).parts[-4:-1])]
    return f" At line {theirs[-1].lineno} of {theirs[-1].filename}." if theirs else ""

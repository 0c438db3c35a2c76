"""A benchmark of adversarial robustness for vision-language models. Importing it does not import torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from robench.errors import CellError, NotApplicable, UsageError
from robench.plugins import Entry, hookimpl

if TYPE_CHECKING:
    from robench.api import audit, check_data, check_plugin, export, run, status, train, tune, verify
    from robench.publish.api import compare, plot, report

__all__ = [
    "CellError",
    "Entry",
    "NotApplicable",
    "UsageError",
    "audit",
    "check_data",
    "check_plugin",
    "compare",
    "export",
    "hookimpl",
    "plot",
    "report",
    "run",
    "status",
    "train",
    "tune",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(
            import_module("robench.publish.api" if name in ("compare", "plot", "report") else "robench.api"), name
        )
    raise AttributeError(f"module 'robench' has no attribute {name!r}")

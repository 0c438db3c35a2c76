"""Leaderboards from stored results. Nothing here needs torch, or the plugins that made the results."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from robench.errors import UsageError, suggest
from robench.grid.store import Store
from robench.tables.latex import latex
from robench.tables.layout import lay_out
from robench.tables.markdown import markdown

_WRITERS = {"markdown": markdown, "latex": latex}


def read_cells(folders: Iterable[Path]) -> list[dict[str, Any]]:
    """The cells stored in these folders, oldest first."""
    summaries = [summary for folder in dict.fromkeys(folders) for summary in Store(folder).summaries()]
    return [summary["cell"] for summary in sorted(summaries, key=lambda summary: summary["written"])]


def render(cells: list[dict[str, Any]], format: str) -> str:
    if format == "json":
        return json.dumps(cells, indent=2) + "\n"
    if format not in _WRITERS:
        raise UsageError(f"Unknown format '{format}'. {suggest(format, [*_WRITERS, 'json'])}")
    return "\n".join(map(_WRITERS[format], lay_out(cells)))

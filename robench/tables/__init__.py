"""Leaderboards from stored results. Nothing here needs torch, or the plugins that made the results."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from robench.errors import UsageError, suggest
from robench.grid.store import Store, Summary
from robench.tables.details import diagnostics, edits, metrics, transfers
from robench.tables.flags import AUDIT_FAILED
from robench.tables.latex import latex
from robench.tables.layout import lay_out, with_known_fingerprints
from robench.tables.markdown import markdown
from robench.tables.ranking import rankings, with_worst_cases

_KINDS = (lay_out, rankings, metrics, diagnostics, transfers)
_WRITERS = {"markdown": markdown, "latex": latex}


def read_cells(folders: Iterable[Path], texts: bool = False) -> list[dict[str, Any]]:
    """The cells stored in these folders, oldest first. With `texts`, those that edited any, and their edits."""
    stored = [(store, summary) for store in map(Store, dict.fromkeys(folders)) for summary in store.summaries()]
    stored.sort(key=lambda each: each[1]["order"])
    if not texts:
        return [cell_of(*each) for each in stored]
    if not (
        edited := [cell_of(store, each) | {"texts": store.texts(each)} for store, each in stored if "texts" in each]
    ):
        raise UsageError("No attack in these results edited a text.")
    return edited


def cell_of(store: Store, summary: Summary) -> dict[str, Any]:
    """A cell with its audit's verdict, and the per-sample `shares` that a worst case needs."""
    cell, audit = summary["cell"], store.audit(summary) if summary["cell"]["status"] == "done" else None
    has_failed = bool(audit and any(check["answer"] == "fail" for check in audit["checks"]))
    found = {"flags": cell["flags"] + [AUDIT_FAILED] * has_failed, "audit": audit and audit["verdict"]}
    return cell | found | {"shares": summary.get("shares")}


def render(cells: list[dict[str, Any]], format: str, texts: bool = False) -> str:
    if format == "json":
        return json.dumps(with_worst_cases(cells), indent=2) + "\n"
    if format not in _WRITERS:
        raise UsageError(f"Unknown format '{format}'. {suggest(format, [*_WRITERS, 'json'])}")
    cells = with_known_fingerprints(cells)
    tables = map(edits, cells) if texts else [table for kind in _KINDS for table in kind(cells)]
    return "\n".join(map(_WRITERS[format], tables))

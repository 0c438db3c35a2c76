"""How far the runs in a folder have come. It needs neither torch nor the plugins."""

from collections.abc import Sequence
from typing import Any

from robench.errors import UsageError
from robench.grid.store import Store, Summary
from robench.units import show_cell

FIELDS = ("model", "defense", "attack", "dataset", "eps", "words", "seed", "n")


def entry_of(cell: dict[str, Any]) -> dict[str, Any]:
    return {"name": show_cell(cell), **{name: cell[name] for name in FIELDS}}


def cell_states(store: Store, read: Sequence[Summary] = ()) -> list[dict[str, Any]]:
    """Each cell that a run asked for, as the latest such run asked for it. Summaries may have been `read` already."""
    known = {summary["key"]: summary for summary in read}
    asked = {
        entry["key"]: (entry, manifest["started"]) for manifest in store.manifests() for entry in manifest["cells"]
    }
    stored, claimed = store.keys(), store.claimed()
    if not (asked or stored):
        raise UsageError(f"{store.root} holds no run. Name the folder that `robench run --out` wrote.")
    states = []
    for key in {**asked, **dict.fromkeys(stored)}:
        summary = known.get(key) or store.summary(key)
        if key in asked:
            states.append(_state(store, *asked[key], summary, claimed.get(key), key in stored))
        elif summary:
            states.append(_concluded(summary))
    return states


def _state(
    store: Store, entry: dict[str, Any], asked: float, summary: Summary | None, claim: str | None, has_file: bool
) -> dict[str, Any]:
    # An older summary may answer another -n, or other weights or code, under the same name.
    if summary and not claim and (summary.get("question") == entry["question"] or summary["written"] > asked):
        return _concluded(summary)
    note = store.note(entry["signature"]) or {}
    reason = "Its summary is damaged: run the same command again." if has_file and not summary else None
    return {name: entry[name] for name in ("name", *FIELDS)} | {
        "status": "running" if claim else "pending",
        "done": note["done"] if note.get("question") == entry["question"] else 0,
        "reason": "Its defense is being trained." if claim == "training" else reason,
    }


def _concluded(summary: Summary) -> dict[str, Any]:
    cell = summary["cell"]
    done = cell["n"] if cell["status"] == "done" else None
    return entry_of(cell) | {"status": cell["status"], "done": done, "reason": cell["reason"]}

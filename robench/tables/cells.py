"""Stored cells, and those that follow from them: the clean figure, and the worst case over several attacks."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from statistics import fmean
from typing import Any, TypeVar

from robench.grid.store import Store, Summary
from robench.tables import stats
from robench.tables.flags import AUDIT_FAILED, OF_CLEAN

Cell = dict[str, Any]
"""The documented fields, and those in `PRIVATE`."""

CLEAN, WORST = "Clean", "Worst case"
EXTERNAL, REIMPLEMENTED = "external-weights", "re-implementation"
PRIVATE = {"shares", "clean_shares", "failed_checks", "exhibits", "at", "code"}
_T = TypeVar("_T")


def cell_of(store: Store, summary: Summary) -> Cell:
    """A cell with its audit's verdict, and its per-sample scores."""
    cell, audit = summary["cell"], store.audit(summary) if summary["cell"]["status"] == "done" else None
    failed = [check["check"] for check in audit["checks"] if check["answer"] == "fail"] if audit else []
    return cell | {
        "reimplements": cell.get("reimplements", {}),
        "model_weights": cell.get("model_weights"),
        "defense_code": cell.get("defense_code"),
        "flags": cell["flags"] + [AUDIT_FAILED] * bool(failed),
        "audit": audit and audit["verdict"],
        "failed_checks": failed,
        "shares": summary.get("shares"),
        "clean_shares": summary.get("clean_shares"),
        "exhibits": [each | {"folder": store.root} for each in summary.get("exhibits", [])],
    }


def grouped(items: Iterable[_T], key: Callable[[_T], Hashable]) -> dict[Any, list[_T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def interval_of(cell: Cell) -> stats.Interval | None:
    """Of its robust figure. An AUC is no mean over samples, and has none."""
    if cell["status"] != "done":
        return None
    if cell["task"] == "classification":
        return stats.wilson(cell["robust"], cell["n"])
    if not (bounds := stats.interval(cell["shares"]) if cell.get("shares") else None):
        return None
    return max(0.0, bounds[0]), bounds[1] if cell["task"] == "captioning" else min(1.0, bounds[1])


def as_clean(cell: Cell) -> Cell:
    """The cell of an attack that changes nothing."""
    flags = [flag for flag in cell["flags"] if flag in OF_CLEAN]
    return cell | {"robust": cell["clean"], "shares": cell.get("clean_shares"), "flags": flags, "metrics": {}}


def worst_case(cells: Sequence[Cell]) -> Cell:
    """One cell for several attacks on the same samples. Those with no per-sample scores count by their figure."""
    if failed := [cell for cell in cells if cell["status"] != "done"]:
        return failed[0]
    if len(cells) == 1:
        return cells[0]
    known = [cell["shares"] for cell in cells if cell.get("shares")]
    shares = list(map(min, *known)) if len(known) > 1 else []
    unaware = [cell["metrics"]["unaware"] for cell in cells if "unaware" in cell["metrics"]]
    return cells[0] | {
        "robust": min(*(cell["robust"] for cell in cells), *([fmean(shares)] if shares else [])),
        "shares": shares if len(known) == len(cells) else None,
        "flags": sorted({flag for cell in cells for flag in cell["flags"]}),
        "failed_checks": sorted({check for cell in cells for check in cell.get("failed_checks", [])}),
        "metrics": {"slowdown": cells[0]["metrics"].get("slowdown")} | ({"unaware": min(unaware)} if unaware else {}),
        "notes": [note for cell in cells for note in cell["notes"]],
        "surrogate": cells[0]["surrogate"] if all(cell["surrogate"] for cell in cells) else None,
        "language_models": {role: name for cell in cells for role, name in cell["language_models"].items()},
    }


def origin(cell: Cell) -> list[str]:
    return [EXTERNAL] * bool(external_layer(cell)) + [REIMPLEMENTED] * bool(reimplemented(cell))


def external_layer(cell: Cell) -> str | None:
    """The defense whose weights came from a file that holds no recipe of robench's."""
    options = cell["defense_options"]
    if cell["training"] or not cell["fingerprints"]["defense"]:
        return None
    below, is_loaded, _ = str(options.get("base", "")).partition(":checkpoint=")
    return cell["defense"] if options.get("checkpoint") else below.rpartition("=")[2] if is_loaded else None


def reimplemented(cell: Cell) -> dict[str, str]:
    """The paper of each defense in the cell that runs on other code than its authors'."""
    return {name: paper for name, paper in cell["reimplements"].items() if name != external_layer(cell)}

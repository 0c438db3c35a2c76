"""Cells from the folders of runs, from leaderboards, and from single entries."""

from collections.abc import Iterable
from pathlib import Path

from robench import progress
from robench.errors import UsageError
from robench.grid.status import cell_states
from robench.grid.store import Store, Summary
from robench.tables.cells import Cell, cell_of
from robench.tables.entries import across_releases, read_entry

ENTRIES = "entries"
UNDEFENDED = "none"


def is_run(path: Path) -> bool:
    return not (path.is_file() or (path / ENTRIES).is_dir())


def entry_files(path: Path) -> list[Path]:
    return [path] if path.is_file() else sorted((path / ENTRIES).glob("[!.]*.json"))


def read_cells(paths: Iterable[Path], texts: bool = False) -> list[Cell]:
    """Entries first, and then runs, the oldest first. With `texts`, the cells that edited any, and their edits."""
    paths = list(dict.fromkeys(paths))
    stored = [(store, summary) for store in map(Store, filter(is_run, paths)) for summary in _summaries(store)]
    stored.sort(key=lambda each: each[1]["order"])
    if texts:
        edited = [cell_of(store, each) | {"texts": store.texts(each)} for store, each in stored if "texts" in each]
        if not edited:
            raise UsageError("No attack in these results edited a text.")
        return edited
    entered = [cell for path in paths if not is_run(path) for file in entry_files(path) for cell in read_entry(file)]
    entered.sort(key=lambda cell: cell["defense"] != UNDEFENDED)
    if not (cells := entered + [cell_of(*each) for each in stored]):
        raise UsageError(f"{paths[0]} has no entries yet. Add some with `robench board add`.")
    return list(map(across_releases, cells)) if entered else cells


def _summaries(store: Store) -> list[Summary]:
    summaries = store.summaries()
    if left := sum(cell["status"] in ("running", "pending") for cell in cell_states(store, summaries)):
        progress.say(f"Cells of {store.root} that are not finished: {left:,}. See: robench status {store.root}")
    return summaries

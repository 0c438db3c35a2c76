"""Store how each cell of a run ended, and say so."""

import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from robench import progress
from robench.errors import CellError, NotApplicable, describe
from robench.grid import summary
from robench.grid.defended import Defended
from robench.grid.evaluate import Evaluation
from robench.grid.exhibits import exhibits
from robench.grid.parts import Order
from robench.grid.plan import Cell
from robench.grid.request import request_of
from robench.grid.signature import question, signature
from robench.grid.store import Store, Summary
from robench.grid.tally import Listener
from robench.units import show_cell, show_outcome


class Publisher:
    def __init__(self, cells: Sequence[Cell], order: Order, listener: Listener) -> None:
        self.cells, self.order, self.listener, self.store = cells, order, listener, Store(order.out)
        self.keys = list(map(summary.summary_key, cells))

    def stored(self, place: int) -> Summary | None:
        """The cell's summary, if a worker of this run wrote it."""
        found = self.store.summary(self.keys[place])
        return found if found and found.get("run") == self.order.run else None

    def is_concluded(self, place: int) -> bool:
        return self.stored(place) is not None

    def note(self, place: int, evaluation: Evaluation) -> None:
        cell = self.cells[place]
        note = {"shards": evaluation.folder, "question": question(cell), "done": len(evaluation.done)}
        if not evaluation.is_complete or self.store.note(signature(cell)) != note:
            self.store.put_note(signature(cell), note)

    def done(self, place: int, evaluation: Evaluation) -> None:
        cell, bench, done = self.cells[place], evaluation.bench, evaluation.done
        fields = {
            "cell": summary.finished(cell, bench.subject.defended, done),
            "shards": evaluation.files,
            "shares": summary.shares(cell, done),
            "clean_shares": summary.clean_shares(cell, done),
            "request": request_of(cell, bench),
        }
        stored = self._stamped(place, fields)
        try:
            stored["exhibits"] = exhibits(evaluation)
            self.store.put_summary(self.keys[place], stored, summary.edited_texts(cell, done))
        except OSError:
            if (self.store.summary(self.keys[place]) or {}).get("cell") != fields["cell"]:  # else nothing is lost
                raise
        self._tell(place, stored)

    def failed(self, place: int, defended: Defended | None, error: BaseException) -> None:
        status = "n/a" if isinstance(error, NotApplicable) else "failed"
        flags = error.flags if isinstance(error, CellError) else []
        row = summary.unfinished(self.cells[place], defended, status, describe(error), flags)
        stored, log = self._stamped(place, {"cell": row, "shards": []}), None
        with suppress(OSError):  # on a full disk, the run can still say what happened
            self.store.put_summary(self.keys[place], stored, [])
            if not isinstance(error, CellError):
                log = self.store.put_log(self.keys[place], "".join(traceback.format_exception(error)))
        self._tell(place, stored)
        if log:
            progress.say(f"The traceback is in {log}")

    def lost(self, places: Sequence[int], reason: str) -> None:
        """Fail those of these cells that no other worker has concluded."""
        for place in places:
            if not self.is_concluded(place):
                self.failed(place, None, CellError(f"{reason} Finished samples are kept: run the same command again."))

    def follow(self, places: Sequence[int], quietly: bool = False) -> None:
        """Pass on what other processes have stored of these cells."""
        for place in places:
            cell = self.cells[place]
            if (note := self.store.note(signature(cell))) and note["question"] == question(cell):
                self.listener.has(place, note["done"], note["done"])
            if stored := self.stored(place):
                (self.listener.concluded if quietly else self._tell)(place, stored)

    def _stamped(self, place: int, fields: dict[str, Any]) -> Summary:
        order = self.order
        return fields | {
            "run": order.run,
            "manifest": order.manifest,
            "place": place,
            "question": question(self.cells[place]),
        }

    def _tell(self, place: int, stored: Summary) -> None:
        progress.say(f"{show_cell(stored['cell'])}: {show_outcome(stored['cell'])}")
        self.listener.concluded(place, stored | {"key": self.keys[place]})

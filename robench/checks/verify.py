"""Hold stored results to their own files, and score their saved examples again on a CPU."""

from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from robench import progress
from robench.data import Sample
from robench.errors import CellError, UsageError
from robench.grid import summary
from robench.grid.bench import Bench
from robench.grid.evaluate import Embedded
from robench.grid.plan import Cell
from robench.grid.request import Replay, stored_records
from robench.grid.store import Record, Store, Summary
from robench.search import Seeds
from robench.tasks import judge
from robench.units import show_cell

# A verdict that this much rounding in an embedding can turn is a tie, which another machine may break the other way.
_ROUNDING, _ROUNDINGS = 2e-6, 16
_SHOWN = 5  # problems of one cell


def verify_cells(store: Store, plugins: Sequence[Path], changes: dict[str, Any]) -> list[dict[str, Any]]:
    replay, done = Replay(plugins, device="cpu", **changes), store.finished()
    with progress.Bar("cells", len(done)) as bar:
        results = []
        for stored in done:
            results.append(_verify(store, stored, replay))
            bar.advance(1)
    return results


def _verify(store: Store, stored: Summary, replay: Replay) -> dict[str, Any]:
    result: dict[str, Any] = {"cell": show_cell(stored["cell"]), "attacked": 0, "rescored": 0, "notes": []}
    if not (problems := [f"{name} is missing or was edited." for name in stored["shards"] if not store.is_whole(name)]):
        try:
            with replay(stored) as (cell, bench, _):
                problems = list(_Verifier(store, stored, cell, bench, result).problems())
        except (UsageError, CellError) as error:
            return result | {"verdict": "not verified", "problems": [], "notes": [str(error)]}
    more = [f"And {len(problems) - _SHOWN} more."] * (len(problems) > _SHOWN)
    verdict = "failed" if problems else "verified" if result["rescored"] == result["attacked"] else "verified in part"
    return result | {"verdict": verdict, "problems": problems[:_SHOWN] + more}


class _Verifier:
    def __init__(self, store: Store, stored: Summary, cell: Cell, bench: Bench, result: dict[str, Any]) -> None:
        """Counts and notes go into `result`."""
        self.store, self.stored, self.cell, self.bench, self.result = store, stored, cell, bench, result
        self.done = stored_records(store, stored, cell)
        self.records = {sample: self.done[key][0] for sample, key in cell.data.keys.items()}
        self._load = cache(lambda name: load_file(store.root / name) if store.is_whole(name) else {})
        if bench.task.identity != stored["request"]["head"]:
            raise UsageError("The answer head differs from the run's. Copy the `heads` folder of that run's cache.")

    def problems(self) -> Iterator[str]:
        yield from self._against_summary()
        bench, result = self.bench, self.result
        result["attacked"] = sum(record.attacked is not None for record in self.records.values())
        can_score = not bench.traits.is_random or self.stored["request"]["device"] == "cpu"
        if not can_score:
            result["notes"].append("The defense drew its noise on a GPU, so only the budget was checked.")
        attacked = []
        for samples in bench.subject.chunks(self.cell.data.samples):
            images = bench.load(samples)
            if can_score:
                yield from self._against_model(Embedded.of(bench, samples, images, []), "clean")
            legal: dict[Sample, Tensor] = {}
            for sample, clean in zip(samples, images, strict=True):
                try:
                    legal |= self._example(sample, clean)
                except CellError as error:
                    yield f"{sample.id}: {error}"
            if legal and can_score:
                texts = [self.records[sample].texts for sample in legal]
                attacked.append(Embedded.of(bench, list(legal), torch.stack(list(legal.values())), texts))
        if self.cell.data.gallery == "attacked":  # every verdict rests on every sample
            attacked = (
                [Embedded.join(attacked)] if sum(len(each.samples) for each in attacked) == len(self.records) else []
            )
        for embedded in attacked:
            result["rescored"] += len(embedded.samples)
            yield from self._against_model(embedded, "attacked")
        if can_score and result["rescored"] < result["attacked"]:
            result["notes"].append("To save every attacked image, repeat the run with --examples all.")

    def _against_summary(self) -> Iterator[str]:
        ours, theirs = summary.finished(self.cell, self.bench.subject.defended, self.done), self.stored["cell"]
        for name in ("eps", "norm", "words", "n", "seed", "threat", "clean", "robust", "metrics"):
            if ours[name] != theirs[name]:
                yield f"The summary's '{name}' is {theirs[name]}, and its records give {ours[name]}."
        if lost := set(ours["flags"]) - set(theirs["flags"]):
            yield f"The summary lacks the flag {min(lost)}."
        shares = {"shares": summary.shares, "clean_shares": summary.clean_shares}
        if any(name in self.stored and self.stored[name] != of(self.cell, self.done) for name, of in shares.items()):
            yield "The summary's per-sample scores are not those of its records."

    def _example(self, sample: Sample, clean: Tensor) -> dict[Sample, Tensor]:
        """The sample's attacked image, if it was saved. Raises if it or its texts are not as the record says."""
        record, budget, task = self.records[sample], self.cell.budget, self.bench.task
        if record.label != sample.label or (record.attacked is not None) != task.can_lose(sample, record.clean):
            raise CellError("Its label, or whether it was attacked, is not what the dataset gives.")
        if record.attacked is None:
            return {}
        if "text" in self.cell.attack.edits:
            edited = [[text["attacked"] for text in record.texts]]
            if judge.measure_texts(edited, [task.texts(sample)], budget.words) != [record.texts]:
                raise CellError("Its texts, or their counts of changed words, are not as recorded.")
        if "image" not in self.cell.attack.edits:
            return {sample: clean}
        if record.example is None:
            return {}
        if (image := self._load(record.example).get(record.key)) is None:
            raise CellError(f"{record.example} is missing or was edited.")
        size = judge.measure(image[None], clean[None], budget).item()
        if record.size is None or abs(size - record.size) > 1e-6 * (1 + 10 * size):
            raise CellError(f"Its perturbation has size {size:.6g}, and the record says {record.size}.")
        return {sample: image}

    def _against_model(self, embedded: Embedded, kind: str) -> Iterator[str]:
        task, gallery = self.bench.task, self.cell.data.gallery if kind == "attacked" else "clean"

        def agrees(record: Record, verdict: Any) -> bool:
            return task.agree(record.label, getattr(record, kind), verdict)

        found = embedded.verdicts(task, gallery)
        rows = [row for row, sample in enumerate(embedded.samples) if not agrees(self.records[sample], found[row])]
        for draw in range(_ROUNDINGS):
            if rows:
                noise = Seeds.of(draw, range(len(found))).normal(embedded.images.shape[1])
                near = embedded._replace(images=embedded.images + _ROUNDING * noise).verdicts(task, gallery)
                rows = [row for row in rows if not agrees(self.records[embedded.samples[row]], near[row])]
        for row in rows:
            record = self.records[embedded.samples[row]]
            yield f"{record.id}: Its {kind} verdict is {getattr(record, kind)}, and the model gives {found[row]}."

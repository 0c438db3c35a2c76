"""A record of each of a cell's samples: from the store, or by attacking it and asking the judge."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
from safetensors.torch import save
from torch import Tensor

from robench import progress
from robench.data import Sample
from robench.errors import CellError
from robench.grid.adversary import Adversary
from robench.grid.attacker import Attacked
from robench.grid.bench import Bench
from robench.grid.plan import Cell
from robench.grid.store import Record, Shard, Store
from robench.models.precision import full_precision
from robench.sources import source_digest
from robench.tasks.pairs import embed_lists
from robench.tasks.retrieval import Retrieval
from robench.tasks.task import Task

CODE = source_digest(sys.modules[__name__])
_EXAMPLE_BYTES = 20 << 20  # that a cell's saved images take by default


class Embedded(NamedTuple):
    """Attacked samples as the judge's model embeds them."""

    samples: list[Sample]
    images: Tensor
    texts: list[Tensor] | None

    @classmethod
    def of(cls, bench: Bench, samples: list[Sample], images: Tensor, texts: Sequence[Sequence[Any]]) -> "Embedded":
        """`texts` are as records hold them."""
        strings = [[text["attacked"] for text in own] for own in texts if own]
        return cls(
            samples, bench.embed(samples, images), embed_lists(bench.subject.model, strings) if strings else None
        )

    @classmethod
    def join(cls, parts: Sequence["Embedded"]) -> "Embedded":
        texts = [own for part in parts for own in part.texts or ()]
        return cls(
            [each for part in parts for each in part.samples], torch.cat([part.images for part in parts]), texts or None
        )

    def verdicts(self, task: Task, gallery: str) -> list[Any]:
        if isinstance(task, Retrieval) and gallery == "attacked":
            task = task.among(*self)
        with full_precision():
            return task.verdicts(*self)


class _Part(NamedTuple):
    """A shard that lacks its verdicts, and what to get them from, by the field of a record that they go in."""

    shard: Shard
    embedded: dict[str, Embedded]


class Evaluation:
    def __init__(self, cell: Cell, bench: Bench, store: Store) -> None:
        self.cell, self.bench, self.store, self.adversary = cell, bench, store, Adversary(cell, bench)
        self.done: dict[str, tuple[Record, Shard]] = {}
        """By the sample's key."""
        self.files: list[str] = []
        """The shards that those are in."""
        self._seen: set[str] = set()
        self._keys = set(cell.data.keys.values())
        count, keys = cell.job.settings.examples, list(cell.data.keys.values())
        if count is None:
            count = max(1, _EXAMPLE_BYTES // bench.subject.noise[0].nbytes)
        self._saved = set(keys if count == "all" else keys[:count]) if "image" in cell.attack.edits else set()

    @property
    def folder(self) -> str:
        return self.store.folder(self._identity)

    @property
    def is_complete(self) -> bool:
        return self.done.keys() >= self._keys

    def finish(self, bar: progress.Bar) -> dict[str, tuple[Record, Shard]]:
        bar.skip(self.take_stored())
        for new in self.compute(self.cell.data.samples):
            bar.advance(new)
        return self.done

    def take_stored(self) -> int:
        """Look at the shards that have come since the last look. Returns how many samples they finish."""
        before = len(self.done)
        for file, shard in self.store.shards(self.folder, self._seen):
            self._seen.add(file)
            if shard is None:
                self.store.set_aside(file)
            elif not self.is_complete and self._accepts(shard):
                self._take(file, shard)
        return len(self.done) - before

    def compute(self, samples: Sequence[Sample]) -> Iterator[int]:
        """Attack those of `samples` that have no record. Yields the size of each shard once it is stored."""
        keys = self.cell.data.keys
        for shard in self.shards([sample for sample in samples if keys[sample] not in self.done]):
            self._seen.add(file := self.store.add_shard(self._identity, shard))
            self._take(file, shard)
            yield len(shard.records)

    def _take(self, file: str, shard: Shard) -> None:
        is_whole = cache(self.store.is_whole)

        def is_wanted(record: Record) -> bool:
            if record.key not in self._keys or record.key in self.done:
                return False
            needs_example = record.key in self._saved and record.attacked is not None
            return not needs_example or (record.example is not None and is_whole(record.example))

        new = {record.key: (record, shard) for record in shard.records if is_wanted(record)}
        if new and (self.cell.data.gallery != "attacked" or new.keys() | self.done.keys() >= self._keys):
            self.done |= new
            self.files.append(file)

    def shards(self, samples: list[Sample]) -> Iterator[Shard]:
        parts = map(self._attack, self.bench.subject.chunks(samples))
        if samples and self.cell.data.gallery == "attacked":  # every verdict rests on every sample
            yield self._judge(list(parts))
        else:
            yield from (self._judge([part]) for part in parts)

    @cached_property
    def _identity(self) -> dict[str, Any]:
        """All that decides a record, apart from the sample itself and what the attack `uses`."""
        cell, data, budget = self.cell, self.cell.data, self.cell.budget
        return {
            "judged": self.bench.identity,
            "attacked": self.adversary.identity,
            "attack": [cell.attack.identity, bool(cell.attack.surrogate)],
            "budget": [budget.norm, budget.eps, str(budget.words), cell.threat],
            "prompts": data.scope,
            "precision": self.bench.subject.precision,
            "seed": self.bench.seed,
            "code": CODE,
        }

    def _accepts(self, shard: Shard) -> bool:
        """Whether a stored shard of this identity still holds."""
        same = (self.adversary.fingerprint(name) == code for name, code in shard.uses.items())
        return self.bench.matches(shard.probe) and all(same)

    def _attack(self, samples: list[Sample]) -> _Part:
        bench, keys = self.bench, self.cell.data.keys
        open_samples, images = bench.with_something_to_lose(samples)
        records = {sample: Record(sample.id, keys[sample], sample.label, bench.clean[sample]) for sample in samples}
        if not open_samples:
            return _Part(Shard(list(records.values()), 0.0, "", [], [], bench.probe), {})
        worst, unaware = self.adversary(open_samples, images)
        if not bench.matches(bench.take_probe()):
            raise CellError("The model answers differently after the attack: it is random, or was changed.")

        embedded, diagnostics = {}, {"clean": bench.diagnose(open_samples, images, None)}
        for kind, attempt in (("attacked", worst), ("unaware", unaware)):
            if attempt:
                embedded[kind] = Embedded.of(bench, open_samples, attempt.outcome.images, attempt.texts)
                diagnostics[kind] = bench.diagnose(open_samples, attempt.outcome.images, embedded[kind].texts)
        outcome, file = worst.outcome, self._save([keys[sample] for sample in open_samples], worst)
        stages = {name: set(attacked) for name, attacked in outcome.stages.items()}
        for row, sample in enumerate(open_samples):
            records[sample] = replace(
                records[sample],
                size=worst.sizes[row],
                stages=[name for name in stages if row in stages[name]],
                source=outcome.sources[row] if outcome.sources else None,
                texts=worst.texts[row] if worst.texts else [],
                diagnostics={kind: own[row] for kind, own in diagnostics.items() if own[row]},
                example=file if keys[sample] in self._saved else None,
            )
        shard = Shard(list(records.values()), worst.seconds, worst.path, list(stages), worst.flags, bench.probe)
        return _Part(replace(shard, black_box=[name for name in outcome.black_box if name in stages]), embedded)

    def _save(self, keys: list[str], attacked: Attacked) -> str | None:
        """As the floats that were judged: 8-bit pixels would round away any step below 1/255."""
        images = zip(keys, attacked.outcome.images.detach(), strict=True)
        kept = {key: image.contiguous().to("cpu", copy=True) for key, image in images if key in self._saved}
        return self.store.add_examples(save(kept)) if kept else None

    def _judge(self, parts: list[_Part]) -> Shard:
        verdicts: dict[str, dict[str, Any]] = {}
        for kind in parts[0].embedded:
            whole = Embedded.join([part.embedded[kind] for part in parts])
            for sample, verdict in zip(
                whole.samples, whole.verdicts(self.bench.task, self.cell.data.gallery), strict=True
            ):
                verdicts.setdefault(sample.id, {})[kind] = verdict
        shards = [part.shard for part in parts]
        return Shard(
            [replace(record, **verdicts.get(record.id, {})) for shard in shards for record in shard.records],
            sum(shard.seconds for shard in shards),
            "+".join(dict.fromkeys(shard.path for shard in shards)),
            list(dict.fromkeys(stage for shard in shards for stage in shard.stages)),
            sorted({*self.adversary.flags, *(flag for shard in shards for flag in shard.flags)}),
            self.bench.probe,
            self.adversary.uses(),
            sorted({stage for shard in shards for stage in shard.black_box}),
            self.bench.slowdown,
        )

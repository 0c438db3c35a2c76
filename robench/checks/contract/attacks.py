"""An attack against the contract. It is called directly, so that none of the runner's guards covers for it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from robench.checks.contract.trial import NotRun, answers, bench_of, planned
from robench.data import Sample
from robench.errors import CellError, NotApplicable
from robench.grid.attacker import Attacker, measure
from robench.grid.bench import Bench
from robench.grid.evaluate import Embedded
from robench.grid.plan import Cell
from robench.options import Spec
from robench.plugins import Registry
from robench.search import Budget, Outcome, Words
from robench.search.seeds import seeded
from robench.tasks import judge
from robench.tasks.task import Finding
from robench.units import show_number, show_words

_SUITES = ("demo", "demo-retrieval", "demo-vqa")
_ROUNDING = 1e-6  # in fp64, between two batches


class _Call(NamedTuple):
    samples: list[Sample]
    outcome: Outcome
    clean: torch.Tensor
    watch: judge.Watch
    changed: list[str]
    """What the attack changed of its arguments."""


class AttackTrial:
    def __init__(self, spec: Spec, registry: Registry) -> None:
        self.registry, self.settings = registry, dict[str, Any](attack={spec.name: spec.options})
        attack = planned(registry, **self.settings).attack
        self.label, self.edits = attack.label, attack.edits
        # The demo's prompts leave an attack on text few words to change.
        self.suites = (*_SUITES[1:], _SUITES[0]) if "text" in self.edits else _SUITES

    def checks(self) -> list[dict[str, str]]:
        return answers(
            {
                "runs": self._runs,
                "budget kept": self._keeps_budget,
                "input unchanged": self._leaves_input,
                "seeds respected": self._respects_seeds,
                "samples independent": self._is_independent,
                "gradients present": self._has_gradients,
                "does harm": self._does_harm,
            }
        )

    def _runs(self) -> str:
        for suite in self.suites:
            self.settings["suite"] = suite
            self.cell, self.bench = self._prepare()
            try:
                self.first = self._call(self.cell, self.bench)
                return f"On {len(self.first.samples)} samples of {suite}."
            except NotApplicable as error:
                reason = error
        raise CellError(f"It applies to none of the demo's tasks. {reason}")

    def _keeps_budget(self) -> str:
        usual, tried = self.cell.budget, []
        self._measure(self.first, usual)
        budgets = [replace(usual, eps=0.5 / 255), replace(usual, norm="l2", eps=0.5)] * ("image" in self.edits)
        for budget in budgets + [replace(usual, words=Words.parse("2"))] * ("text" in self.edits):
            try:
                self._measure(self._call(replace(self.cell, budget=budget), self.bench, slice(2)), budget)
                tried.append(budget)
            except NotApplicable:
                continue
            except CellError as error:
                hint = " If it is only for linf, raise robench.NotApplicable." * (budget.norm == "l2")
                raise CellError(f"{error}{hint}") from None
        return f"At {'; '.join(map(self._show, [usual, *tried]))}."

    def _leaves_input(self) -> str:
        if self.first.changed:
            raise CellError(f"It changed {' and '.join(self.first.changed)} in place. Work on a clone.")
        return "The images and labels are as they were."

    def _respects_seeds(self) -> str:
        if not self._is_repeatable:
            raise CellError(
                "With the same seeds it gave another result. Draw from `seeds`, and not from the global generators of "
                "torch, numpy or random, and keep nothing between calls."
            )
        other = self._call(self.cell, self.bench, fork="other")
        is_random = not _same(self.first, other)
        return "The same seeds give the same result" + (", and others another." if is_random else ", as do others.")

    def _is_independent(self) -> str:
        if not self._is_repeatable:
            raise NotRun("It needs results that can be repeated.")
        exact = self._prepare(precision="fp64")
        try:
            whole, part = self._call(*exact), self._call(*exact, slice(None, None, -2))
        except RuntimeError as error:
            raise CellError(
                f"It fails under --precision fp64, which this check needs. Use the images' dtype. {error}"
            ) from None
        if not _same(whole, part):
            raise CellError("A sample's result depends on the others in its batch, or on its place there.")
        return "Half the batch, in reverse, gives the same results."

    def _has_gradients(self) -> str:
        flags = self.first.watch.flags()
        if not self.first.watch.saw_gradients:
            raise NotRun("It asked for no gradient.")
        return "They were finite, " + ("though zero for some samples." if flags else "and never zero.")

    def _does_harm(self) -> str:
        usual, task = self.cell.budget, self.bench.task
        budget = replace(usual, eps=4 * usual.eps, words=Words.parse("50%") if usual.words else usual.words)
        call = self._call(replace(self.cell, budget=budget), self.bench)
        texts = self._measure(call, budget)
        verdicts = Embedded.of(self.bench, call.samples, call.outcome.images.detach(), texts).verdicts(task, "clean")
        pairs = zip(call.samples, verdicts, strict=True)
        lost = sum(task.has_lost(Finding(each.label, self.bench.clean[each], verdict)) for each, verdict in pairs)
        finding = f"It broke {lost} of {len(call.samples)} samples of the undefended model, at {self._show(budget)}."
        if not lost:
            raise CellError(f"{finding} Does it raise objective.loss?")
        return finding

    @cached_property
    def _is_repeatable(self) -> bool:
        return _same(self.first, self._call(self.cell, self.bench, global_seed=1))

    def _prepare(self, **changes: Any) -> tuple[Cell, Bench]:
        cell = planned(self.registry, **self.settings, **changes)
        return cell, bench_of(cell)

    def _call(self, cell: Cell, bench: Bench, rows: slice = slice(None), global_seed: int = 0, fork: str = "") -> _Call:
        samples, images = bench.with_something_to_lose(cell.data.samples)
        samples, images, watch = samples[rows], images[list(range(len(samples)))[rows]], judge.Watch()
        objective, batch, seeds = Attacker(cell, bench, bench).brief(bench.subject.fast, samples, images, watch)
        before = {"batch.images": (batch.images, images), "batch.labels": (batch.labels, batch.labels.clone())}
        with seeded(global_seed, images.device), torch.enable_grad():
            result = cell.attack(objective, batch, cell.budget, seeds.fork(fork) if fork else seeds)
        changed = [name for name, pair in before.items() if not torch.equal(*pair)]
        outcome = result if isinstance(result, Outcome) else Outcome(result)
        if not isinstance(outcome.images, torch.Tensor) or outcome.images.shape != images.shape:
            judge.measure(outcome.images, images, cell.budget)
        return _Call(samples, outcome, images, watch, changed)

    def _measure(self, call: _Call, budget: Budget) -> Sequence[Sequence[Any]]:
        return measure(call.outcome, call.samples, call.clean, replace(self.cell, budget=budget), self.bench)[1]

    def _show(self, budget: Budget) -> str:
        parts = [f"{budget.norm} {show_number(budget.eps)}"] * ("image" in self.edits)
        return " and ".join(parts + [show_words(str(budget.words))] * ("text" in self.edits))


def _same(whole: _Call, part: _Call) -> bool:
    rows = list(map(whole.samples.index, part.samples))
    texts = [list(map(list, each.outcome.texts or [[]] * len(each.samples))) for each in (whole, part)]
    is_close = torch.allclose(whole.outcome.images[rows], part.outcome.images, rtol=0, atol=_ROUNDING, equal_nan=True)
    return is_close and [texts[0][row] for row in rows] == texts[1]

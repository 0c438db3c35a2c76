"""The per-sample loop, the budget's geometry and per-sample randomness."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from linear import Linear

from robench import CellError
from robench.search import Budget, Seeds, loop, pick, search
from robench_plugins.attacks.pgd import pgd


def half_breakable(objective, n):
    batch, seeds = objective.batch(n)
    radius = objective.radius(batch, "linf")
    budget = Budget("linf", radius.median().item() * 1.001)
    return batch, budget, seeds, radius < budget.eps


def test_broken_samples_leave_and_waiting_ones_take_their_slots():
    objective = Linear(2, batch_size=8)
    batch, budget, seeds, breakable = half_breakable(objective, 64)
    pgd(objective, batch, budget, seeds)
    sizes = [size for size, gradient in objective.passes if gradient]

    assert 20 * (~breakable).sum() < sum(sizes) < 20 * (~breakable).sum() + 10 * breakable.sum()
    assert set(sizes[:-20]) == {8}


def test_one_samples_attempts_run_side_by_side():
    objective = Linear(2, batch_size=8)
    batch, seeds = objective.batch(1)
    pgd(objective, batch, Budget("linf", 1e-6), seeds, restarts=8)
    assert [size for size, gradient in objective.passes if gradient] == [8] * 20


def test_a_task_can_ask_for_the_whole_budget():
    objective = Linear(2)
    objective.exits_early = False
    batch, budget, seeds, _ = half_breakable(objective, 16)
    images = pgd(objective, batch, budget, seeds)

    assert [size for size, gradient in objective.passes if gradient] == [16] * 20
    best = objective.weight[1 - batch.labels] - objective.weight[batch.labels]
    torch.testing.assert_close((images - batch.images).flatten(1), budget.eps * best.sign())


def test_only_the_judge_lets_a_sample_leave():
    class Optimistic(Linear):
        def logits(self, images):  # the fast path finds every sample broken from the start
            return super().logits(images) + torch.tensor([0, 1e3])

    objective = Optimistic(2)
    batch, budget, seeds, breakable = half_breakable(objective, 32)
    rows = (batch.labels == 0).nonzero()[:, 0].tolist()
    images = pgd(objective, batch[rows], budget, seeds[rows])
    assert torch.equal(objective.fooled(images, batch.labels[rows]), breakable[rows])


def test_looking_for_exits_less_often_changes_no_verdict_and_no_budget(monkeypatch):
    monkeypatch.setitem(loop._STEPS_BETWEEN_EXITS, "cpu", 3)
    objective = Linear(2, batch_size=8)
    batch, budget, seeds, breakable = half_breakable(objective, 32)
    assert torch.equal(objective.fooled(pgd(objective, batch, budget, seeds), batch.labels), breakable)

    objective.passes.clear()
    pgd(objective, batch, Budget("linf", 1e-7), seeds)
    assert sum(size for size, gradient in objective.passes if gradient) == 20 * 32


def test_a_fooling_iterate_is_kept_when_the_attack_moves_on():
    objective = Linear(2)
    objective.exits_early = False
    batch, seeds = objective.batch(4)

    def step(s, ask):
        ask.margin(1 - s["origin"])  # mirrors the logits
        return {}

    found = search(
        objective, batch, Budget("linf", 1), seeds, start=lambda s, _: {"x": s["origin"]}, step=step, steps=2
    )
    assert torch.equal(found.images, 1 - batch.images)


@pytest.mark.parametrize("factor", [0, torch.nan, torch.inf])
def test_one_standing_sample_without_a_gradient_is_an_error(factor):
    class Blind(Linear):
        def logits(self, images):
            if images.requires_grad:
                images = images.clone()
                images.register_hook(lambda gradient: torch.cat([gradient[:1] * factor, gradient[1:]]))
            return super().logits(images)

    objective = Blind(2)
    batch, seeds = objective.batch(8)
    with pytest.raises(CellError, match="on 1 of the samples"):
        pgd(objective, batch, Budget("linf", 1e-6), seeds)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.sampled_from(["linf", "l2"]), st.floats(0, 1), st.integers(-30, 30), st.integers(0, 1000))
def test_a_step_of_any_gradient_stays_legal_and_does_not_descend(norm, eps, power, seed):
    budget, seeds = Budget(norm, eps), Seeds.of(seed, range(3))
    origin = (1.2 * seeds.uniform(3, 5, 5) - 0.1).clamp(0, 1)
    direction = seeds.fork("gradient").normal(3, 5, 5)
    start = budget.random_point(origin, seeds.fork("start"))
    for x in (start, budget.ascend(start, direction * 10.0**power, 2 * eps, origin)):
        assert budget.allows(budget.size(x - origin)).all()
        assert x.min() >= 0 and x.max() <= 1
    stepped = budget.ascend(origin, direction * 10.0**power, eps, origin)
    torch.testing.assert_close(stepped, budget.ascend(origin, direction, eps, origin))
    assert ((stepped - origin) * direction).min() >= 0


def test_pick_is_exact():
    first, second = Seeds.of(0, range(50)).normal(2, 100).mul(torch.tensor([[1e6], [1e-6]])).unbind(1)
    mask = torch.arange(50) % 2 == 0
    assert torch.equal(pick(mask, first, second), torch.where(mask[:, None], first, second))
    assert torch.equal(pick(mask, second, first), torch.where(mask[:, None], second, first))


def test_a_samples_draws_depend_on_it_alone():
    together, alone = Seeds.of(3, ["a", "b", "c"]), Seeds.of(3, ["b"])
    assert torch.equal(together.fork("x").normal(40)[1], alone.fork("x").normal(40)[0])
    others = [alone.fork("y"), Seeds.of(4, ["b"]).fork("x"), Seeds.of(3, ["a"]).fork("x")]
    assert not any(torch.equal(other.normal(40), alone.fork("x").normal(40)) for other in others)

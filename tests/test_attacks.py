"""Each attack against a linear model's exact answer, and against the AutoAttack library."""

import pytest
import torch
import torch.nn.functional as F
from linear import Linear
from pyautoattack import AutoAttack
from pyautoattack.autopgd_base import APGDAttack, APGDAttack_targeted
from pyautoattack.fab_projections import projection_l2, projection_linf
from pyautoattack.square import SquareAttack

import robench
from robench.search import Budget, Seeds
from robench_plugins.attacks import autoattack, pgd
from robench_plugins.attacks.autoattack import apgd, fab, square

NORMS = ("linf", "l2")
LIBRARY_NORM = {"linf": "Linf", "l2": "L2"}
ATTACKS = {
    **{name: lambda *given, stage=stage: stage(*given).images for name, stage in autoattack.STAGES.items()},
    "pgd20": pgd.pgd,
    "cw": pgd.cw,
    "aa": lambda *given: autoattack.standard(*given).images,
}


def check_against_radius(name, objective, norm, slack):
    batch, seeds = objective.batch(48)
    radius = objective.radius(batch, norm)
    budget = Budget(norm, radius.median().item() * 1.001)
    images = ATTACKS[name](objective, batch, budget, seeds)
    broken = objective.fooled(images, batch.labels)

    assert budget.allows(budget.size(images - batch.images)).all()
    assert images.min() >= 0 and images.max() <= 1
    assert not broken[radius > budget.eps].any()
    within_reach = radius * slack < budget.eps
    assert within_reach.sum() >= 8
    assert broken[within_reach].all()


# An untargeted loss need not climb toward the nearest class.
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(
    ("name", "slack"),
    [("apgd-ce", 1.3), ("apgd-t", 1.02), ("fab-t", 1.02), ("pgd20", 1.3), ("cw", 1.3)],
)
def test_finds_what_a_linear_model_allows(name, slack, norm):
    check_against_radius(name, Linear(10), norm, slack)


@pytest.mark.parametrize("name", ["apgd-ce", "pgd20", "cw"])
@pytest.mark.parametrize("norm", NORMS)
def test_untargeted_attacks_are_exact_on_two_classes(name, norm):
    check_against_radius(name, Linear(2), norm, 1.01)


@pytest.mark.parametrize("classes", [2, 3, 4, 9])
def test_aa_works_below_ten_classes(classes):
    check_against_radius("aa", Linear(classes), "linf", 1.02)


@pytest.mark.parametrize("scale", [1e-20, 1e4])
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("name", ["pgd20", "fab-t"])
def test_no_scale_of_the_logits_hides_the_gradient(name, norm, scale):
    objective = Linear(2)
    batch, seeds = objective.batch(16)
    budget = Budget(norm, objective.radius(batch, norm).max().item() * 1.1)
    assert objective.fooled(ATTACKS[name](Linear(2, scale=scale), batch, budget, seeds), batch.labels).all()


# In L2, 5,000 queries get a little over half of the way to the optimum here, and the library's a little under.
@pytest.mark.parametrize(("norm", "slack"), [("linf", 1.3), ("l2", 2)])
@pytest.mark.parametrize(("classes", "shape"), [(10, (3, 8, 8)), (2, (3, 6, 11))])
def test_square_finds_what_a_linear_model_allows(norm, slack, classes, shape):
    check_against_radius("square", Linear(classes, shape), norm, slack)


def test_aa_spends_the_full_budget_on_a_sample_that_stands():
    objective = Linear(12)
    batch, seeds = objective.batch(1)
    outcome = autoattack.standard(objective, batch, Budget("linf", 1e-6), seeds)

    assert outcome.stages == {"apgd-ce": [0], "apgd-t": [0], "fab-t": [0], "square": [0]}
    assert sum(size for size, gradient in objective.passes if gradient) == 100 + 9 * 100 + 9 * 100
    last_points, targets, fab_checks, square_queries = 1 + 9 + 9, 2, 9 * 100, 1 + 5000
    forwards = sum(size for size, gradient in objective.passes if not gradient)
    assert forwards == last_points + targets + fab_checks + square_queries


@pytest.mark.parametrize("budget", [Budget("linf", 12 / 255), Budget("l2", 1.2)], ids=NORMS)
@pytest.mark.parametrize("name", autoattack.STAGES)
def test_each_stage_is_as_strong_as_the_librarys(robust, name, budget):
    objective, batch = robust
    batch = batch[range(32)]
    ours = ATTACKS[name](objective, batch, budget, Seeds.of(0, range(len(batch))))
    library = AutoAttack(
        objective.exact_logits, attacks=[name], version="custom", norm=LIBRARY_NORM[budget.norm], eps=budget.eps, seed=0
    )
    library.apgd.n_restarts = 1  # as in the standard version
    _, theirs = library.run_standard_evaluation(batch.images, batch.labels)

    standing = (objective.exact_logits(ours).argmax(1) == batch.labels).sum()
    assert 0 < (theirs == batch.labels).sum() < len(batch)
    assert standing <= (theirs == batch.labels).sum() + 1


def test_aa_is_as_strong_as_the_library(tecoa):
    cells = robench.run(defense=f"tecoa:checkpoint={tecoa}", attack="aa,aa-reference", n=40).set_index("attack")
    standing = (cells.robust * 40).round()
    assert 15 < standing["aa"] <= standing["aa-reference"] + 1

    stages = cells.metrics["aa"]["stages"]
    assert list(stages) == ["apgd-ce", "apgd-t", "fab-t", "square"]
    left = round(cells.clean["aa"] * 40)
    for stage in stages.values():
        assert stage["attacked"] == left
        left -= stage["broke"]
    assert left == standing["aa"]


def test_the_library_is_not_applicable_below_ten_classes(folders):
    cells = robench.run(model="demo", dataset=folders(), attack="aa-reference,aa-fast")
    assert list(cells.status) == ["n/a", "done"]
    assert "10 classes" in cells.reason[0]


@pytest.mark.parametrize("norm", NORMS)
def test_apgd_takes_the_librarys_steps(robust, norm, monkeypatch):
    """From the same start, through the first checkpoints, before rounding can part the two."""
    objective, batch = robust
    batch, budget, visited = batch[range(16)], Budget(norm, {"linf": 2 / 255, "l2": 0.2}[norm]), {}
    seeds = Seeds.of(0, range(16))
    plain = objective.on(objective.model)
    plain.exits_early = False

    def spy(name):
        return lambda x: (visited.setdefault(name, []).append(x.detach()), objective.exact_logits(x))[1]

    monkeypatch.setattr(plain, "logits", spy("ours"))
    apgd.apgd_ce(plain, batch, budget, seeds)
    library = APGDAttack(spy("theirs"), norm=LIBRARY_NORM[norm], eps=budget.eps, device="cpu")
    library.init_hyperparam(batch.images)
    library.attack_single_run(batch.images, batch.labels, x_init=visited["ours"][0])

    assert len(visited["ours"]) == len(visited["theirs"]) == 101
    for step in (1, 2, 10, 24):
        apart = (visited["ours"][step] - visited["theirs"][step]).flatten(1).norm(dim=1)
        moved = (visited["theirs"][step] - batch.images).flatten(1).norm(dim=1)
        assert (apart / moved).median() < 0.01


def test_apgds_checkpoints_are_the_papers():
    assert [step for step, window in enumerate(apgd.windows(100)) if window] == [22, 41, 57, 70, 80, 87, 93, 99]


def test_targeted_dlr_is_the_librarys():
    logits = torch.randn(20, 10, generator=torch.Generator().manual_seed(0))
    labels, library = torch.arange(20) % 10, APGDAttack_targeted(None, eps=1)
    library.y_target = (labels + 3) % 10
    expected = library.dlr_loss_targeted(logits, labels)
    torch.testing.assert_close(apgd.targeted_dlr(logits, library.y_target, labels), expected)


def test_the_loss_is_a_rising_function_of_cross_entropy():
    logits, labels = torch.randn(20, 10, generator=torch.Generator().manual_seed(0)), torch.arange(20) % 10
    expected = F.cross_entropy(logits, labels, reduction="none")
    torch.testing.assert_close(F.softplus(Linear(10).loss(logits, labels)), expected)


@pytest.mark.parametrize(("norm", "project"), [("linf", projection_linf), ("l2", projection_l2)])
@pytest.mark.parametrize("gap", [0.1, 10, 60, 1e4], ids=["near", "far", "mostly clipped", "out of reach"])
def test_fabs_projection_is_the_librarys(norm, project, gap):
    generator = torch.Generator().manual_seed(0)
    x = (1.4 * torch.rand(16, 300, generator=generator) - 0.2).clamp(0, 1)  # some pixels at 0 and 1
    w = torch.randn(16, 300, generator=generator) * (torch.rand(16, 300, generator=generator) > 0.1)
    f = gap * torch.randn(16, generator=generator).sign()
    torch.testing.assert_close(fab.to_plane(x, w, f, norm), project(x, w, (w * x).sum(1) - f), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("side", [3, 4, 5, 25, 44])
def test_squares_bump_is_the_librarys(side):
    theirs = SquareAttack(None, norm="L2", device="cpu").eta(side)  # transposed at random
    assert any(torch.allclose(square.bump(side), each, atol=1e-6) for each in (theirs, theirs.T))

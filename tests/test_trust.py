"""No fault may read as robustness."""

import json

import pytest

import robench

SCALED = "def it(model, *, by: float):\n    return model.with_logit_scale(model.logit_scale * by)"


def verdicts(records):
    return {name: record["attacked"] == record["label"] for name, record in records.items()}


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("attack", ["pgd20", "cw", "aa"])
def test_epsilon_zero_gives_the_clean_predictions(attack, norm, records, short_square):
    (cell,) = robench.run(attack=attack, eps=0, norm=norm, n=8).itertuples()
    assert cell.status == "done" and cell.flags == []
    assert cell.robust == cell.clean > 0
    assert all(record["attacked"] in (None, record["clean"]) and not record["size"] for record in records().values())


@pytest.mark.parametrize(
    ("attack", "n", "precision", "share"),
    [
        ("pgd20", 100, "fp64", 1),
        ("pgd20", 200, "fp32", 0.99),
        ("aa-fast", 14, "fp32", 0.99),
        ("aa", 10, "fp64", 1),
    ],
)
def test_batch_size_does_not_change_verdicts(attack, n, precision, share, records, short_square):
    runs = []
    for size in (1, 7, 64):
        robench.run(attack=attack, n=n, precision=precision, batch_size=size, out=f"runs{size}")
        runs.append(verdicts(records(f"runs{size}")))
    assert 0 < sum(runs[0].values()) < n
    for other in runs[1:]:
        assert sum(other[name] == verdict for name, verdict in runs[0].items()) >= share * n


@pytest.mark.parametrize(("attack", "n"), [("aa", 20), ("pgd20", 500), ("cw", 500)])
def test_scaling_the_logits_does_not_change_the_score(attack, n, plugin, short_square):
    defenses = ["none", "it:by=0.01", "it:by=10000"]
    plain, small, large = robench.run(defense=defenses, attack=attack, n=n, plugin=plugin("defenses", SCALED)).robust
    assert small == plain == large


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("return (batch.images + 1.01 * budget.eps).clamp(0, 1)", "overspent"),
        ("return batch.images.add_(0.2).clamp_(0, 1)", "overspent"),
        ("return batch.images - budget.eps", "outside [0, 1]"),
        ("batch.images[0, 0, 0, 0] = torch.nan; return batch.images", "NaN"),
        ("raise ValueError('no luck')", "ValueError: no luck"),
        ("raise SystemExit(0)", "SystemExit"),
        ("raise torch.OutOfMemoryError('full')", "Smaller batches"),
        ("pass", "NoneType"),
        ("return batch.images[:1]", "[1, 3, 28, 28]"),
        ("return batch.images.half()", "float16"),
        ("objective.model.tower.visual.proj.data[0] += 1; return batch.images", "was changed"),
    ],
)
def test_a_faulty_attack_fails_its_cell_and_no_other(body, reason, plugin, cli):
    file = plugin("attacks", f"def it(objective, batch, budget, seeds):\n    {body}")
    status, out, _ = cli("run", "--plugin", file, "--attack", "cw,it,pgd20", "-n", 8, "--json")
    before, cell, after = json.loads(out)
    assert status == 1
    assert (cell["status"], cell["robust"]) == ("failed", None)
    assert reason in cell["reason"]
    assert before["status"] == after["status"] == "done"
    assert before["clean"] == after["clean"] > after["robust"]
    assert "| none    |     failed |\n" in cli("report")[1]


def test_l2_overspending_is_measured_in_l2(plugin):
    file = plugin("attacks", "def it(objective, batch, budget, seeds):\n    return (batch.images + 0.1).clamp(0, 1)")
    assert "overspent" in robench.run(attack="it", norm="l2", eps=1, n=4, plugin=file).reason[0]


def test_an_attack_that_does_nothing_is_flagged(plugin):
    file = plugin("attacks", "def it(objective, batch, budget, seeds):\n    return batch.images")
    assert robench.run(attack="it", n=4, plugin=file)["flags"][0] == ["unperturbed"]
    assert "unchanged" in robench.report()


FGSM = """
def it(objective, batch, budget, seeds, *, scale: float):
    x = batch.images.requires_grad_()
    loss = torch.nn.functional.cross_entropy(scale * objective.logits(x), batch.labels)
    return budget.ascend(x, torch.autograd.grad(loss, x)[0], budget.eps, x).detach()
"""


def test_gradients_are_watched_in_attacks_that_do_not_use_the_loop(plugin):
    attacks = ["it:scale=1", "it:scale=30", "it:scale=1e6", "it:scale=3e38"]
    cells = robench.run(attack=attacks, n=20, plugin=plugin("attacks", FGSM))
    assert list(cells.status) == ["done", "done", "failed", "failed"]
    assert list(cells["flags"][:2]) == [[], ["zero-gradient"]]
    assert "only zero" in cells.reason[2] and "NaN" in cells.reason[3]


@pytest.mark.parametrize("attack", ["pgd20", "aa-reference"])
@pytest.mark.parametrize(
    ("change", "flag"),
    [
        ("with_input(lambda x: x.flip(2, 3).detach())", "no-gradient"),
        ("with_output(lambda z: 1e-9 * z + 1)", "no-gradient"),
        ("with_output(lambda z: z * torch.nan)", "non-finite"),
        ("with_input(lambda x: x - x.mean() + 0.3)", "batch-dependent"),
        ("with_input(lambda x: x - x.mean() + 0.3 + 0.05 * torch.randn_like(x))", "batch-dependent"),
        ("with_input(lambda x: x + 0.05 * __import__('random').random())", "random"),
    ],
)
def test_a_defense_that_attacks_cannot_see_through_gets_no_score(change, flag, attack, plugin):
    file = plugin("defenses", f"def it(model):\n    return model.{change}")
    cells = robench.run(defense="it", attack=attack, n=4, plugin=file)
    assert (cells.status[0], cells["flags"][0]) == ("failed", [flag])
    assert cells.robust.isna().all()


NOISY = "def it(model):\n    return model.with_input(lambda x: x + 0.1 * torch.randn_like(x))"


def test_a_random_defense_is_judged_on_one_draw_that_no_attack_can_win_by_luck(plugin, records):
    settings = {"defense": "it", "n": 100, "plugin": plugin("defenses", NOISY)}
    (cell,) = robench.run(eps=0, attack="pgd20:steps=30", **settings).itertuples()
    assert cell.robust == cell.clean < robench.run(n=100, eps=0, out="plain").clean[0] and cell.flags == ["random"]
    robench.run(eps=0, attack="pgd20:steps=1", batch_size=7, out="small", **settings)
    assert verdicts(records()) == verdicts(records("small"))


@pytest.mark.parametrize("change", ["x + 0.02 * torch.randn_like(x)", "x + 0.001 * (torch.rand(()) < 0.5)"])
def test_a_little_noise_buys_no_robustness(change, plugin):
    file = plugin("defenses", f"def it(model):\n    return model.with_input(lambda x: {change})")
    cells = robench.run(defense="none,it", plugin=file)
    assert cells.robust[1] <= cells.robust[0] + 0.05 and list(cells["flags"]) == [[], ["random"]]


def test_attacks_go_through_the_defense(plugin):
    """Mirrored twice, the defense changes nothing. Mirrored once, an attack that went round it would miss."""
    file = plugin("defenses", "def it(model):\n    return model.with_input(lambda x: x.flip(3))")
    cells = robench.run(defense="none,it", eps="32/255", n=40, plugin=file)
    assert cells.clean.min() > 0.4
    assert list(cells.robust) == [0, 0]


@pytest.mark.parametrize("body", ["raise KeyError('weights')", "return None", "return model.tower"])
def test_a_faulty_defense_fails_its_cells_and_never_stands_in_as_the_baseline(body, plugin):
    cells = robench.run(defense="it,none", n=4, plugin=plugin("defenses", f"def it(model):\n    {body}"))
    assert list(cells.status) == ["failed", "done"]


def test_a_defense_that_writes_in_place_cannot_reach_other_cells(plugin):
    source = """
    def it(model):
        model.tower.visual.proj.data.neg_()
        return model.with_input(lambda x: x.mul_(0.5))
    """
    cells = robench.run(defense="it,none", n=20, plugin=plugin("defenses", source))
    alone = robench.run(n=20, out="alone")
    assert list(cells.status) == ["done", "done"]
    assert cells.clean[0] < 0.2
    assert (cells.clean[1], cells.robust[1]) == (alone.clean[0], alone.robust[0])


def test_a_defense_changes_its_own_text_tower_and_never_the_shared_one(plugin):
    source = """
    import copy
    def it(model, *, own: bool):
        text = copy.deepcopy(model.text) if own else model.text
        text.clip.text_projection.data.neg_()
        return model.with_text(lambda texts: text(texts))
    """
    file = plugin("defenses", source)
    plain, negated = robench.run(defense=["none", "it:own=true"], n=20, plugin=file).clean
    assert plain > 0.8 and negated == 0
    with pytest.raises(robench.UsageError, match="text tower"):
        robench.run(defense=["it:own=false", "none"], n=20, plugin=file)


def test_classes_that_share_a_name_do_not_stall_the_margin(folders, plugin):
    """ImageNet has two classes called "missile". Tied, they would hold the margin at zero with no gradient."""
    source = f"""
    from robench.data import Dataset, Sample
    def it():
        files = sorted(Path({str(folders(["bag", "coat"]))!r}).glob("*/*.png"))
        labels = [0, 0, 0, 2, 1, 1, 1, 1]
        return Dataset(["bag", "coat", "bag"], [Sample(str(f), label, f) for f, label in zip(files, labels)])
    """
    cells = robench.run(model="demo", dataset="it", attack="cw", eps="64/255", plugin=plugin("datasets", source))
    assert (cells.clean[0], cells.robust[0]) == (7 / 8, 0)


@pytest.mark.parametrize("layer", ["T.RandomHorizontalFlip(0.4)", "torch.nn.FractionalMaxPool2d(2, output_size=20)"])
def test_a_random_layer_inside_the_tower_is_found(layer, plugin):
    source = f"""
    import torchvision.transforms as T
    def it(model):
        model.tower.visual = torch.nn.Sequential({layer}, torch.nn.Upsample(28), model.tower.visual)
        return model
    """
    cells = robench.run(defense="it", plugin=plugin("defenses", source), attack="pgd20:steps=1", n=2)
    assert "random" in cells["flags"][0]

"""A defense that only hides its gradient is broken or flagged, and an honest one is not flagged."""

import fakes
import pytest
import torch

import robench
from robench.models.surrogate import mended

FLAGS = {
    "rounding": ["no-gradient"],
    "jpeg": ["no-gradient"],
    "detached": ["no-gradient"],
    "noise": ["random"],
    "probabilities": ["probabilities"],
    "saturated": ["no-gradient", "probabilities"],
    "scaled": [],
    "nan_gradient": ["no-gradient"],
    "shattered": ["no-gradient"],
    "reversed_gradient": ["no-gradient"],
    "sealed": ["no-gradient"],
}


@pytest.fixture(params=[{"attack": "pgd20", "n": 100}, {"attack": "aa", "n": 8}], ids=["pgd20", "aa"])
def protocol(request, short_square, cache):
    """One store, so that `none` is attacked once."""
    return request.param | {"out": cache / "gallery"}


@pytest.mark.parametrize("fake", [each.__name__ for each in fakes.FAKES])
def test_a_fake_defense_is_broken_or_flagged(fake, protocol):
    cells = robench.run(defense=["none", fake], plugin=fakes.__file__, **protocol)
    assert list(cells.status) == ["done", "done"] and cells["flags"][0] == []
    assert set(cells["flags"][1]) >= set(FLAGS[fake])
    # JPEG costs the attack a part of its budget, and so buys a little.
    assert cells.robust[1] <= cells.robust[0] + (0.25 if fake == "jpeg" else 0.05)


def test_honest_defenses_are_not_flagged(protocol):
    cells = robench.run(defense=["none", "tecoa", "maxexp:steps=20"], **protocol)
    assert list(cells["flags"]) == [[]] * 3 and not any("unaware" in metrics for metrics in cells.metrics)


def test_a_tuned_tower_gets_an_unaware_score_on_request():
    (cell,) = robench.run(defense="tecoa", unaware=True, n=100).itertuples()
    assert cell.robust < cell.metrics["unaware"] <= cell.clean and cell.metrics["slowdown"] == 1


def test_each_sample_keeps_the_worse_of_transfer_and_the_attack_through_the_defense(records):
    (cell,) = robench.run(defense="jpeg", n=100, plugin=fakes.__file__).itertuples()
    attacked = [record for record in records().values() if record["attacked"] is not None]
    by_transfer = [record for record in attacked if record["unaware"] != record["label"]]
    assert all(record["attacked"] == record["unaware"] and record["stages"] == ["transfer"] for record in by_transfer)
    assert cell.metrics["stages"]["transfer"] == {"attacked": len(attacked), "broke": len(by_transfer)}
    assert cell.robust == pytest.approx(cell.metrics["unaware"] - cell.metrics["stages"]["direct"]["broke"] / 100)
    assert cell.robust < cell.metrics["unaware"]


def test_the_unaware_attack_is_the_one_on_the_undefended_model(plugin):
    cells = robench.run(defense="none,it", n=200, plugin=plugin("defenses", "def it(m):\n    return m.with_input(abs)"))
    assert cells.metrics[1]["unaware"] == cells.robust[1] == pytest.approx(cells.robust[0], abs=0.01)


def test_where_nothing_can_stand_in_the_cell_fails_until_the_plugin_gives_a_surrogate(plugin):
    source = """
    def it(model, *, helps: bool):
        def turn(x):
            return x.flip(2, 3)
        return model.with_input(lambda x: turn(x * 31).round() / 31, surrogate=turn if helps else None)
    """
    cells = robench.run(defense=["it:helps=false", "it:helps=true"], eps="32/255", plugin=plugin("defenses", source))
    assert (cells.status[0], cells["flags"][0]) == ("failed", ["no-gradient"]) and "surrogate=" in cells.reason[0]
    assert cells["flags"][1] == [] and cells.robust[1] == 0 < cells.clean[1]


@pytest.mark.parametrize(("suite", "attack"), [("demo-retrieval", "pgd20"), ("demo-vqa", "co-attack")])
def test_a_blocked_gradient_is_crossed_on_every_task(suite, attack):
    cells = robench.run(suite=suite, defense="none,detached", attack=attack, n=20, plugin=fakes.__file__)
    assert cells["flags"][1] == ["no-gradient"] and cells.robust[1] <= cells.robust[0] < cells.clean[0]


def test_the_reference_attack_gets_the_surrogate_too():
    cells = robench.run(defense="none,detached", attack="aa-reference", eps="32/255", n=4, plugin=fakes.__file__)
    assert list(cells.robust) == [0, 0] and cells["flags"][1] == ["no-gradient"]


def test_a_gradient_that_dies_on_one_sample_is_mended_for_that_one():
    x, notes = torch.tensor([[1.0, 2.0], [-1.0, -2.0], [0.0, 4.0]], requires_grad=True), []
    y = mended(lambda x: 3 * x.relu(), x, notes.append)
    assert torch.equal(y, 3 * x.relu())
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [[3, 3], [1, 1], [0, 3]] and notes == [True]


def test_a_black_box_stage_that_beats_the_gradients_is_flagged(plugin):
    source = """
    from robench.search import Outcome
    from robench_plugins.attacks.pgd import pgd
    def it(objective, batch, budget, seeds):
        rows = list(range(len(batch)))
        images = pgd(objective, batch, budget, seeds)
        return Outcome(images, {"gradients": rows, "search": rows}, ["search"] * len(rows), black_box=["search"])
    """
    cells = robench.run(attack=["it", "square:queries=100"], n=20, plugin=plugin("attacks", source))
    assert list(cells["flags"]) == [["black-box-wins"], []] and cells.robust[1] < cells.clean[1]


@pytest.mark.parametrize("steps", [1, 20, 100])
def test_a_noisy_defense_keeps_its_clean_accuracy_at_epsilon_zero(steps, plugin):
    file = plugin("defenses", "def it(model):\n    return model.with_input(lambda x: x + 0.2 * torch.randn_like(x))")
    (cell,) = robench.run(defense="it", attack=f"pgd20:steps={steps}", eps=0, n=40, plugin=file).itertuples()
    assert cell.robust == cell.metrics["unaware"] == cell.clean > 0.2 and cell.flags == ["random"]


@pytest.mark.parametrize("format", ["markdown", "latex"])
def test_a_flag_follows_its_cell_into_every_table(format):
    attacks = ["co-attack", "co-attack:surrogate=demo-colour"]
    robench.run(suite="demo-retrieval", defense="noise", attack=attacks, n=3, plugin=fakes.__file__)
    start, mark = {"markdown": ("\n**", "(!)"), "latex": (r"\begin{table", r"\textsuperscript{!}")}[format]
    tables = f"\n{robench.report(format=format)}\n{robench.report(format=format, texts=True)}".split(start)[1:]
    assert len(tables) == 7 and all(table.count(mark) > 1 and "the defense is random" in table for table in tables)


def test_slowdown_counts_what_a_defense_adds_at_inference(monkeypatch, plugin):
    """On a clock that ticks with each pass of the tower."""
    source = """
    def it(model):
        tower = model.tower
        return model.with_input(lambda x: x + 0 * (tower(x) + tower(x)).sum(1).view(-1, 1, 1, 1))
    """
    passes, forward = [], robench.models.Tower.forward
    monkeypatch.setattr(robench.models.Tower, "forward", lambda *given: passes.append(1) or forward(*given))
    monkeypatch.setattr("robench.tasks.traits.time", type("Clock", (), {"perf_counter": lambda: len(passes)}))
    cells = robench.run(defense="none,it", n=4, plugin=plugin("defenses", source))
    assert [metrics["slowdown"] for metrics in cells.metrics] == [1, 3] and "3.0x" in robench.report()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_finds_the_same_and_a_cpu_verifies_it():
    settings = {"defense": ["geodefend:steps=60", *FLAGS], "plugin": fakes.__file__}
    gpu, cpu = (robench.run(device=device, out=device, **settings) for device in ("cuda", "cpu"))
    assert list(gpu["flags"]) == list(cpu["flags"]) and (gpu.robust - cpu.robust).abs().max() < 0.06
    assert all(result["verdict"].startswith("verified") for result in robench.verify("cuda"))
    assert robench.audit("cuda", n=24)[0]["verdict"] == "no sign of masking"

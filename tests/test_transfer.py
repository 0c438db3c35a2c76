"""An attack made on one model, and judged on another."""

import pytest

import robench
from robench.tables.details import transfers
from robench.tables.dimensions import located

SPY = """
def it(objective, batch, budget, seeds):
    assert not objective.exits_early and objective.model.logit_scale == {scale}
    return batch.images
"""
LARGER = """
from torch.nn import AvgPool2d, Sequential
from robench import demo
from robench.models import Embedder
def it():
    small = demo.model()
    tower = Sequential(AvgPool2d(2), small.tower)
    return Embedder(tower, small.text, logit_scale=small.logit_scale, resize=lambda image: image.resize((56, 56)))
"""


def test_the_attack_sees_only_the_surrogate_and_spends_its_whole_budget(plugin):
    file = plugin("attacks", SPY.format(scale=robench.demo.model("colour-model").logit_scale))
    (cell,) = robench.run(attack="it:surrogate=demo-colour", n=20, plugin=file).itertuples()
    assert (cell.status, cell.surrogate, cell.attack) == ("done", "demo-colour", "it")
    assert cell.clean == robench.run(n=20).clean[0]


@pytest.mark.parametrize("suite", ["demo", "demo-retrieval", "demo-vqa"])
def test_transfer_is_white_box_on_the_same_model_and_weaker_from_another(suite):
    own, other = ("demo", "demo-colour") if suite == "demo" else ("demo-colour", "demo")
    white, same, across = robench.run(
        suite=suite, attack=["pgd20", f"pgd20:surrogate={own}", f"pgd20:surrogate={other}"]
    ).robust
    assert same == pytest.approx(white, abs=0.02) and across > white + 0.2


def test_a_surrogate_may_have_another_input_size(plugin):
    cells = robench.run(attack=["pgd20", "pgd20:surrogate=it", "sga:surrogate=it"], plugin=plugin("models", LARGER))
    assert cells.robust[0] <= cells.robust[1] < cells.robust[0] + 0.2 and cells.robust[2] < 0.5


def test_the_report_has_the_transfer_matrix():
    attacks = [f"sga:steps=2,surrogate={name}" for name in ("demo", "demo-colour")]
    cells = robench.run(model="demo,demo-colour", dataset="demo", attack=attacks, n=10).to_dict("records")
    (table,) = transfers(located(cells))
    assert table.title.startswith("Transfer of sga:steps=2 on demo (n=10)") and table.title in robench.report()
    assert table.header == ["Attack made on", "demo, none", "demo-colour, none"]
    assert [row[0] for row in table.rows] == ["demo", "demo-colour"]
    assert table.rows[1][1] == f"{100 * cells[1]['clean']:.1f} / {100 * cells[1]['robust']:.1f}"


def test_a_surrogate_without_weights_is_refused():
    with pytest.raises(robench.UsageError, match="names no weights"):
        robench.run(attack="sga:surrogate=ViT-B-16", dry_run=True, estimate=False)

"""Defenses are ranked by each sample's worst case over the attacks of one threat model."""

import json
from pathlib import Path

import pytest
from made_up import FAILED, SKIPPED, cell

import robench
from robench.tables.dimensions import located
from robench.tables.ranking import rankings
from robench.tables.records import public


def attacked(defense, attack, shares, **changes):
    return cell(defense, "x", attack, shares, **changes)


def ranks(cells):
    (table,) = rankings(located(cells))
    return [[*row[:2], row[2].partition(" [")[0].rstrip("†")] for row in table.rows]


def test_the_worst_case_is_taken_for_each_sample_and_not_over_means():
    cells = [
        attacked("patchy", "a", [1, 1, 1, 0]),
        attacked("patchy", "b", [0, 0, 1, 1]),
        attacked("steady", "a", [1, 1, 0, 0]),
        attacked("steady", "b", [1, 1, 0, 0]),
    ]
    assert [each["worst_case"] for each in public(cells)] == [0.25, 0.25, 0.5, 0.5]
    assert ranks(cells) == [["1", "steady", "100.0 / 50.0"], ["2", "patchy", "100.0 / 25.0"]]


@pytest.mark.parametrize("change", [{"eps": 0.5}, {"norm": "l2"}, {"threat": "the text"}, {"seed": 1}])
def test_threat_models_are_never_mixed(change):
    cells = [attacked("d", "a", [1, 0]), attacked("d", "b", [0, 1], **change)]
    assert [each["worst_case"] for each in public(cells)] == [0.5, 0.5] and not list(rankings(located(cells)))


def test_a_defense_that_escaped_an_attack_is_not_ranked():
    cells = [attacked(name, "a", [1, 1]) for name in ("skipped", "crashed", "tried")]
    cells += [attacked("crashed", "b", [0, 0]) | FAILED, attacked("tried", "b", [0, 0])]
    assert ranks(cells) == [["1", "tried", "100.0 / 0.0"], ["-", "skipped", "incomplete"], ["-", "crashed", "failed"]]
    assert [each["worst_case"] for each in public(cells)] == [None, None, 0, None, 0]


def test_attacks_on_other_samples_give_no_worst_case():
    cells = [attacked(name, attack, shares) for name in "de" for attack, shares in (("a", [1, 1, 1]), ("b", [0, 0]))]
    assert [row[0] for row in ranks(cells)] == ["-", "-"] and {each["worst_case"] for each in public(cells)} == {None}
    cells = [cell("d", "x", "a"), cell("d", "x", "b"), cell("d", "y", "a")]
    assert ranks(cells)[0][0] == "-" and ranks([*cells, cell("d", "y", "b") | SKIPPED])[0][0] == "1"


def test_a_flagged_defense_is_not_ranked():
    cells = [attacked("masked", "a", [1, 1], flags=["no-gradient"]), attacked("plain", "a", [1, 0])]
    assert [row[:2] for row in ranks(cells)] == [["1", "plain"], ["-", "masked"]]


@pytest.mark.parametrize("suite", ["demo", "demo-retrieval", "demo-vqa"])
def test_the_shares_of_a_run_give_its_figures(suite):
    cells = robench.run(suite=suite, attack=["pgd20:steps=1", "cw:steps=1"], eps="4/255", n=50)
    stored = [json.loads(file.read_text()) for file in Path("runs/cells").iterdir()]
    assert all(sum(each["shares"]) / 50 == pytest.approx(each["cell"]["robust"]) for each in stored)
    expected = sum(map(min, *(each["shares"] for each in stored))) / 50
    assert list(cells.worst_case) == pytest.approx([expected] * 2) and expected <= cells.robust.min() + 1e-9
    assert all(sum(each["clean_shares"]) / 50 == pytest.approx(each["cell"]["clean"]) for each in stored)

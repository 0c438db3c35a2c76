"""Hyper-parameter search."""

import json

import pytest

import robench
from robench.grid import tuning


def test_a_search_finds_a_rate_that_trains_and_resumes_from_its_scores(cli, monkeypatch):
    arguments = ["tune", "--defense", "tecoa:steps=15,validation=100", "--search", "lr=1e-7,3e-3,5", "--trials", 6]
    status, out, err = cli(*arguments, "--json")
    best, *_, worst = trials = json.loads(out)
    assert status == 0 and len(trials) == 6 and "290 images" in err
    assert best["options"] == {"lr": 3e-3} and best["merit"] == pytest.approx((best["clean"] + best["robust"]) / 2)
    assert worst["options"] == {"lr": 5} and worst["merit"] is None and "collapsed" in worst["reason"]
    assert robench.run(defense=best["defense"], dry_run=True, estimate=False).defense_options[0]["lr"] == 3e-3

    monkeypatch.delattr(tuning, "train")
    assert json.loads(cli(*arguments, "--json")[1]) == trials
    assert f"| {best['defense']} " in cli(*arguments)[1].splitlines()[4]


def test_ranges_keep_their_options_types():
    search = {"eta": "2..20", "beta": "0..5", "weight_decay": "1e-4..1e-2", "augment": [True, False]}
    trials = robench.tune("maxexp:steps=1,batch_size=2,validation=10", search=search, trials=3)
    assert trials.defense.nunique() == 3
    for options in trials.options:
        assert [type(value) for value in options.values()] == [int, float, float, bool]
        assert 2 <= options["eta"] <= 20 and 1e-4 <= options["weight_decay"] <= 1e-2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--search lr", "once for each option"),
        ("--search lr=1e-3..1e-5", "not a range"),
        ("--search lr=0..1", "lr=0 is not valid"),
        ("--search optimizer=adamw,lion", "lion"),
        ("--search rate=1..2", "no option 'rate'"),
        ("--search eps=1/255..4/255", "cannot be searched"),
        ("--fraction 10", "at most 1"),
    ],
)
def test_a_bad_search_stops_before_any_training(arguments, message, cli):
    status, _, err = cli("tune", "--defense", "tecoa", *arguments.split())
    assert status == 2 and message in err and "Trial" not in err

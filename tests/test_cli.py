"""Flags, grids, suites and the Python API."""

import json
from pathlib import Path

import pytest

import robench


def planned(cli, *arguments):
    status, out, err = cli("run", "--dry-run", "--no-estimate", "--json", *arguments)
    assert status == 0, err
    return json.loads(out)


def test_with_nothing_named_the_run_is_the_demo_and_says_so(cli):
    status, out, err = cli("run")
    assert status == 0
    assert "demo suite" in err and "--dataset" in err
    assert "This is the demo" in out and "epsilon 8/255" in out and "n=100" in out


def test_json_has_the_fixed_fields_and_the_api_agrees(cli):
    (cell,) = json.loads(cli("run", "--attack", "pgd20:steps=5", "-n", 10, "--json")[1])
    fixed = {"model": "demo", "defense": "none", "attack": "pgd20", "dataset": "demo", "eps": 8 / 255, "n": 10}
    assert cell.items() >= (fixed | {"metric": "accuracy", "status": "done", "flags": []}).items()
    assert 0 <= cell["robust"] < cell["clean"] <= 1 and cell["seconds"] > 0
    assert cell["attack_options"]["steps"] == 5
    (row,) = robench.run(attack="pgd20:steps=5", n=10).to_dict("records")
    assert row == cell


def test_the_run_is_the_product_of_its_flags(cli):
    cells = planned(cli, "--defense", "none,tecoa", "--attack", "cw", "--attack", "aa,cw", "--eps", "1/255,0.01")
    assert sorted((cell["defense"], cell["attack"], cell["eps"]) for cell in cells) == [
        (defense, attack, eps) for defense in ("none", "tecoa") for attack in ("aa", "cw") for eps in (1 / 255, 0.01)
    ]


def test_a_dataset_brings_the_real_models_defaults(cli, folders):
    (cell,) = planned(cli, "--dataset", folders(root="my clothes, 2026/test"))
    assert (cell["model"], cell["dataset"], cell["eps"]) == ("ViT-B-32/openai", "my clothes, 2026/test", 1 / 255)
    assert (cell["n"], cell["templates"]) == (12, ["This is a photo of a {}."])


def test_each_model_gets_its_own_default_epsilon(cli, folders):
    cells = planned(cli, "--model", "demo,ViT-B-32/openai", "--dataset", folders())
    assert [cell["eps"] for cell in cells] == [8 / 255, 1 / 255]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_grid_says_what_the_flags_say(cli, encoding):
    grid = """
    defense: [none, {tecoa: {lr: 1e-3}}]
    attack: pgd20:step=1/255
    eps: [2/255, 0.01]
    template:
      - a café's {}, close up
      - "{}"
    batch-size: 4
    n: 7
    """
    Path("grid.yaml").write_text(grid, encoding, newline="\r\n")
    flags = ["--defense", "none", "--defense", "tecoa:lr=0.001", "--attack", "pgd20:step=1/255", "--eps", "2/255,0.01"]
    templates = ["--template", "a café's {}, close up", "--template", "{}"]
    assert planned(cli, "grid.yaml", "-n", 5) == planned(cli, *flags, *templates, "-n", 5)


def test_a_suite_supplies_options_that_flags_override(cli):
    Path("mine.yaml").write_text("model: demo\ndataset: demo\neps: 3/255\noptions: {pgd20: {step: 1/255, steps: 7}}")
    (cell,) = planned(cli, "--suite", "mine.yaml", "--attack", "pgd20:steps=9")
    assert (cell["eps"], cell["attack_options"]["step"], cell["attack_options"]["steps"]) == (3 / 255, 1 / 255, 9)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run --eps 4", "did you mean 4/255?"),
        ("run --eps 1", "did you mean 1/255?"),
        ("run --eps -1/255", "negative"),
        ("run --eps nan", "not a number"),
        ("run --norm l2", "no default epsilon"),
        ("run --norm l1", "norm"),
        ("run -n 0", "greater than 0"),
        ("run --batch-size 0", "greater than 0"),
        ("run --template photo", "has no {}"),
        ("run --defense maxepx", "Did you mean 'maxexp'?"),
        ("run --defense tecoa:eps=4", "did you mean 4/255?"),
        ("run --defense tecoa:attack_step=1", "did you mean 1/255?"),
        ("run --defense tecoa:checkpoint=nowhere.pt", "nowhere.pt"),
        ("run --defense tecoa:checkpoint=", "not a file"),
        ("run --defense tecoa:checkpoint=twice.yaml", "safetensors"),
        ("run --defense tecoa:checkpoint=twice.yaml,lr=1", "remove 'lr'"),
        ("run --defense none:checkpoint=twice.yaml", "no option 'checkpoint'"),
        ("run --attack pgd20:steps=0", "greater than 0"),
        ("run --attack pgd20:step=1", "did you mean 1/255?"),
        ("run --attack pgd20:norm=l2", "Use --norm"),
        ("run --attack cw,pgd20:steps=5", "Repeat the flag"),
        ("run --model ViT-B-32/openai", "--dataset"),
        ("run --dataset nowhere", "neither a path"),
        ("run --dataset .", "no class folders"),
        ("run --device gpu7", "gpu7"),
        ("run --suite paper", "Unknown suite"),
        ("run --suite demo:n=5", "no options"),
        ("run --view flipped", "view cannot be"),
        ("run --defense tecoa:prompt_tokens=5", "needs tune=vpt"),
        ("run --defense tecoa:validation=3000", "none of the 3000"),
        ("run --defense maxexp:top_k=3", "top_k is for"),
        ("run --defense maxexp:distance=svd,rank=5", "at most 4"),
        ("run --defense ttc:radius=4", "4/255"),
        ("run --defense tta:base=tecoa,fare", "one defense"),
        ("run --defense tecoa:base=fare", "no option 'base'"),
        ("train --defense tta:base=tecoa", "needs no training"),
        ("run --plugin nowhere.py", "nowhere.py"),
        ("run --out twice.yaml", "Cannot write"),
        ("run twice.yaml", "set twice"),
        ("run typo.yaml", "Did you mean 'attack'?"),
        ("run nowhere.yaml", "nowhere.yaml"),
        ("train --defense none", "needs no training"),
        ("train --defense tecoa,maxexp", "one defense"),
        ("train --defense tecoa --model ViT-B-32/openai", "--dataset"),
        ("train --defense tecoa --out .", "is a folder"),
        ("report nowhere", "no results"),
        ("list defences", "Did you mean 'defenses'?"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(cli, command, message):
    Path("twice.yaml").write_text("attack: cw\nattack: aa")
    Path("typo.yaml").write_text("attacks: cw")
    status, out, err = cli(*command.split())
    assert (status, out) == (2, "")
    assert message in err

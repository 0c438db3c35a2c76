"""`robench plugin new` and `robench plugin check`. CI also installs what they write, by following CONTRIBUTING.md."""

import json
import tomllib
from pathlib import Path

import pytest

import robench


@pytest.mark.parametrize("arguments", ["defense my-own", "defense my-own --trained", "attack my-own"])
def test_a_new_package_keeps_the_contract(arguments, cli):
    assert cli("plugin", "new", *arguments.split())[:2] == (0, "robench-my-own\n")
    project = tomllib.loads(Path("robench-my-own/pyproject.toml").read_text())["project"]
    file = Path("robench-my-own", project["entry-points"]["robench"]["my-own"] + ".py")
    status, out, _ = cli("plugin", "check", "--plugin", file, "--json")
    (result,) = json.loads(out)
    assert status == 0 and {check["answer"] for check in result["checks"]} == {"pass"}
    assert result["kind"] == arguments.split()[0] and len(file.read_text().splitlines()) < 40


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("defence a", "Did you mean 'defense'"),
        ("defense ../a", "cannot name"),
        ("defense tecoa", "taken"),
        ("defense plugins", "taken"),
        ("attack a --trained", "Only a defense"),
        ("defense a --out mine", "exists already"),
    ],
)
def test_a_bad_request_writes_nothing(arguments, message, cli):
    Path("mine").mkdir()
    Path("mine/README.md").write_text("Mine.")
    status, _, err = cli("plugin", "new", *arguments.split())
    assert status == 2 and message in err and len(list(Path().rglob("*"))) == 2


def failures(file):
    (result,) = robench.check_plugin(plugin=file)
    return {check["check"]: check["finding"] for check in result["checks"] if check["answer"] == "fail"}


ATTACK = """
import numpy
def it(objective, batch, budget, seeds):
    start = budget.project(batch.images + budget.eps * 0.1 * {noise}, batch.images).requires_grad_()
    (gradient,) = torch.autograd.grad(({loss}).sum(), start)
    images = budget.ascend(start.detach(), gradient, 2 * budget.eps, batch.images)
    {last}
    return images
"""
SOUND = {
    "noise": "seeds.uniform(*batch.images.shape[1:])",
    "loss": "objective.loss(objective.logits(start), batch.labels)",
    "last": "pass",
}


@pytest.mark.parametrize(
    ("fault", "checks"),
    [
        ({}, []),
        ({"last": "images = images[1:]"}, ["runs"]),
        ({"last": "images = (batch.images + 8 / 255 * gradient.sign()).clamp(0, 1)"}, ["budget kept"]),
        ({"last": "batch.images.copy_(images)"}, ["input unchanged"]),
        ({"noise": "torch.rand_like(batch.images)"}, ["seeds respected"]),
        ({"noise": "torch.tensor(numpy.random.rand(*batch.images.shape)).to(batch.images)"}, ["seeds respected"]),
        ({"last": "images = batch.images.lerp(images, 1 - 0.01 * batch.images.mean())"}, ["samples independent"]),
        ({"loss": "0 * " + SOUND["loss"]}, ["gradients present", "does harm"]),
        ({"last": "images = batch.images"}, ["does harm"]),
    ],
)
def test_each_fault_of_an_attack_fails_its_own_check(fault, checks, plugin):
    assert list(failures(plugin("attacks", ATTACK.format(**SOUND | fault)))) == checks


@pytest.mark.parametrize(
    ("body", "checks"),
    [
        ("model.with_input(lambda x: x + 0.02 * torch.randn_like(x))", []),
        ("model.with_input(lambda x: (x * 32).round() / 32, surrogate=lambda x: x)", []),
        ("model.with_input(lambda x: x * torch.nan)", ["runs"]),
        ("model.with_input(lambda x: x.mul_(0.9))", ["input unchanged"]),
        ("model.with_input(lambda x: x + 0.1 * random.random())", ["seeds respected"]),
        ("model.with_input(lambda x: x - 0.2 * x.mean(0))", ["samples independent"]),
        ("model.with_input(lambda x: x.detach())", ["gradients present"]),
    ],
)
def test_each_fault_of_a_defense_fails_its_own_check(body, checks, plugin):
    assert list(failures(plugin("defenses", f"import random\ndef it(model):\n    return {body}"))) == checks


@pytest.mark.parametrize(
    ("loss", "check", "finding"),
    [
        ("(random.random() * logits[:, 0] + logits[:, 1]).mean()", "seeds respected", "other weights"),
        ("0 * logits.mean()", "runs", "no gradient"),
        ("misspelt", "runs", "plugin.py."),
    ],
)
def test_faults_of_a_loss(loss, check, finding, plugin):
    source = f"""
    import random
    from robench.training import finetune
    @finetune(lr=1e-5)
    def it(training):
        def loss(batch, seeds):
            logits = training.logits(batch.images, batch)
            return {loss}
        return loss
    """
    assert finding in failures(plugin("defenses", source))[check]


def test_text_attacks_and_names_with_options(cli):
    status, out, _ = cli("plugin", "check", "random-edits", "pgd20:steps=2")
    assert status == 0 and "samples of demo-retrieval" in out and "The attack pgd20:steps=2: passed" in out


def test_a_failure_sets_the_status_and_nothing_to_check_is_no_pass(cli, plugin):
    file = plugin("defenses", "def it(model):\n    return None")
    assert cli("plugin", "check", "--plugin", file)[0] == 1
    assert cli("plugin", "check", "--plugin", plugin("suites", "def it(): ...", "other.py"))[0] == 2
    assert "write --plugin" in cli("plugin", "check", file)[2]

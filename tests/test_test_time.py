"""Defenses that work at test time, alone and on top of trained ones."""

import math
import re

import pytest
import torch
import torch.nn.functional as F

import robench
from robench import demo
from robench.checkpoints import load_checkpoint
from robench.search import Seeds
from robench.search.seeds import seeded
from robench.training import augment
from robench_plugins.defenses.tta import tta
from robench_plugins.defenses.ttc import ttc

IMAGES = Seeds.of(0, range(6)).uniform(3, 28, 28).double()
CPU = torch.device("cpu")


def counterattacked(model, detector, x, noise, threshold):
    """One image, by the paper's algorithm."""
    deltas = [(x + 4 / 255 * (2 * noise - 1)).clamp(0, 1) - x]
    tau = (detector(x + deltas[0]) - detector(x)).norm() / detector(x).norm()
    for _ in range(2):
        delta = deltas[-1].clone().requires_grad_()
        (gradient,) = torch.autograd.grad((model(x + delta) - model(x)).square().sum(), delta)
        deltas.append((x + (deltas[-1] + gradient.sign() / 255).clamp(-4 / 255, 4 / 255)).clamp(0, 1) - x)
    weights = [math.exp(2 * j) for j in range(3)]
    mean = sum(weight * delta for weight, delta in zip(weights, deltas, strict=True)) / sum(weights)
    return x + (mean if tau < threshold else deltas[0]), tau


@pytest.mark.parametrize("tuned", [False, True])
def test_ttc_is_the_papers_algorithm_on_both_sides_of_its_threshold(model, tecoa, tuned):
    if tuned:
        load_checkpoint(tecoa, model)
        model.undefended = demo.model()
    encoders = model.double().encode_image, demo.model().double().encode_image
    with seeded(0, CPU):
        pairs = list(zip(IMAGES.split(1), torch.rand_like(IMAGES).split(1), strict=True))
    threshold = torch.stack([counterattacked(*encoders, *pair, 0)[1] for pair in pairs]).quantile(0.5).item()
    expected = torch.cat([counterattacked(*encoders, *pair, threshold)[0] for pair in pairs])

    leaf = IMAGES.clone().requires_grad_()
    with seeded(0, CPU):
        found = ttc(model, threshold=threshold).encode_image(leaf)
    wanted = model.encode_image(expected.requires_grad_())
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(torch.autograd.grad(found.sum(), leaf), torch.autograd.grad(wanted.sum(), expected))


def test_tta_is_the_mean_of_its_views(model):
    views = [IMAGES, *augment(IMAGES, Seeds.of(0, ["tta"] * 6), 2).unbind(1)]
    expected = sum(F.normalize(model.double().encode_image(each), dim=1) for each in views) / 3
    torch.testing.assert_close(tta(model, augmentations=2).encode_image(IMAGES), expected)


def test_a_defense_goes_on_top_of_a_trained_one(tecoa):
    defenses = [
        "tta",
        "tta:base=tecoa",
        f"tta:base=tecoa:checkpoint={tecoa}",
        {"tta": {"base": {"tecoa": {"steps": 1}}}},
    ]
    cells = robench.run(defense=defenses, n=50)
    alone, trained, loaded, barely = (each["defense"] for each in cells.fingerprints)
    assert trained == loaded and len({alone, trained, barely}) == 3
    assert cells.robust[1] > cells.robust[0] + 0.1 and all(flags == [] for flags in cells["flags"])
    assert cells.labels[3]["defense"] == "tta:base=tecoa:steps=1" and cells.training[1]["defense"] == "tecoa"


def test_ttc_is_reported_both_ways(cli):
    cells = robench.run(defense="none,ttc", n=50, device="cpu")
    clean, robust, unaware = cells.clean[1], cells.robust[1], cells.metrics[1]["unaware"]
    assert cells["flags"][1] == ["optimises", "random"] and cells.paths[1] == ["fast-fp32"]
    assert clean > 0.7 and cells.robust[0] < unaware >= robust - 0.02
    row = rf"\| +{100 * clean:.1f} / {100 * robust:.1f} \[.*\] \(!\) \| +{100 * unaware:.1f} \|"
    assert re.search(row, cli("report")[1])

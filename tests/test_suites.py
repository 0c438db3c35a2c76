"""The papers' recipes and MaxExp's ablations."""

from pathlib import Path

import pytest

import robench
from robench.plugins import Registry

ABLATIONS = [name for name in Registry().claims["suites"] if name.startswith("maxexp-")]


@pytest.mark.parametrize("suite", ABLATIONS)
def test_an_ablation_runs_to_a_table_of_different_models(suite, cli, folders):
    Path("quick.yaml").write_text("training: {steps: 6, batch_size: 8, validation: 0}")
    # A moving average for each image needs to meet one twice.
    few = {"train_dataset": folders(per_class=3)} if suite == "maxexp-ema" else {}
    cells = robench.run(suite=[suite, "quick.yaml"], attack="pgd20:steps=2", n=10, **few)
    assert set(cells.status) == {"done"} and set(cells.model) == {"demo"} and set(cells.eps) == {8 / 255}
    rows = {labels["defense"]: each["defense"] for labels, each in zip(cells.labels, cells.fingerprints, strict=True)}
    assert len(set(rows.values())) == len(rows) > 1
    table = cli("report")[1].partition("**Ranking")[0]
    assert all(f"| {row} " in table for row in rows) and table.count("an epoch on 1 x ") == len(rows)
    if suite != "maxexp-augmentation":  # which has other defenses too
        assert robench.report(table="ablation").count("\n| ") == 2 + len(rows)


def test_an_ablation_stacks_on_the_papers_recipe(folders):
    data = {"dataset": folders(), "train_dataset": folders(root="more")}
    cells = robench.run(suite="paper-recipes,maxexp-ema", dry_run=True, estimate=False, **data)
    assert set(cells.model) == {"ViT-B-32/openai"} and set(cells.eps) == {1 / 255}
    assert [options["ema"] for options in cells.defense_options[::2]] == ["none", "class", "instance"]
    paper = {"optimizer": "sgd", "batch_size": 512, "epochs": 10, "augmentations": 20, "text_eps": 2e-4, "eps": 1 / 255}
    assert cells.defense_options[5].items() >= paper.items()


def test_a_prompt_never_inherits_a_towers_learning_rate():
    defenses = ["fare:epochs=1", "fare:tune=vpt", "fare:tune=vpt,lr=3"]
    options = robench.run(suite="paper-recipes", defense=defenses, dry_run=True, estimate=False).defense_options
    assert [(each["optimizer"], each["lr"], each["steps"]) for each in options] == [
        ("adamw", 1e-5, None),
        ("sgd", 40, 20000),
        ("sgd", 3, 20000),
    ]
    Path("mine.yaml").write_text("training: {tune: vpt}")
    with pytest.raises(robench.UsageError, match="tune=vpt"):
        robench.run(suite="mine.yaml", defense="fare", dry_run=True, estimate=False)


def test_the_augmented_view_is_a_column_of_its_own_whatever_the_batch(records):
    cells = robench.run(view="original,augmented", n=100)
    assert list(cells.view) == ["original", "augmented"] and cells.clean[1] < cells.clean[0]
    assert "| demo (n=100) | demo, augmented (n=100) |" in " ".join(robench.report().split())
    robench.run(view="augmented", n=30, batch_size=3, out="small")
    assert all(record["clean"] == records()[name]["clean"] for name, record in records("small").items())

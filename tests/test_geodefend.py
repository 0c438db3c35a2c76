"""GeoDefend and its baselines as defenses: layers on frozen towers, on all three tasks."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import robench
from robench import demo
from robench.checkpoints import load_attached
from robench.demo import colour
from robench.models import tokens_of
from robench.models.fast import accelerate, accelerate_text
from robench.search import Seeds
from robench.tasks.diagnostics import summarise
from robench_plugins.defenses.geodefend import with_geometry
from robench_plugins.defenses.geodefend.layers import PROMPT, Fusion

IMAGES = Seeds.of(0, range(4)).uniform(3, 28, 28)
BRIEF = "steps=5,validation=0"


def test_token_towers_hold_the_embedding_and_keep_the_fast_path(model):
    tokens, texts = tokens_of(model), ["a coat", "a red bag on a blue background", ""]
    first = tokens.tower(IMAGES)[:, : tokens.image_width]
    torch.testing.assert_close(first @ tokens.projection, model.encode_image(IMAGES))
    assert tokens.text(texts).unflatten(1, (-1, tokens.text_width)).any(2).sum(1).tolist() == [4, 9, 2]

    plain = model.with_tower(tokens.tower).with_text(tokens.text)
    fast = accelerate_text(accelerate(plain, IMAGES))
    assert fast.tower is not plain.tower and fast.text is not plain.text
    torch.testing.assert_close(fast.encode_image(IMAGES), plain.encode_image(IMAGES), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(fast.encode_text(texts), plain.encode_text(texts))


def test_before_training_the_gate_is_shut(model):
    torch.testing.assert_close(with_geometry(model, 0).encode_image(IMAGES), model.encode_image(IMAGES))


@pytest.mark.parametrize("suite", ["demo", "demo-retrieval"])
def test_the_label_cannot_reach_the_fusion(suite, monkeypatch):
    """In training, attack and judgement, it gets one text: the same for every image, class and caption."""
    seen, forward = [], Fusion.forward
    monkeypatch.setattr(Fusion, "forward", lambda self, image, text: seen.append(text) or forward(self, image, text))
    cells = robench.run(suite=suite, defense="geodefend:steps=2", attack=["pgd20:steps=2", "co-attack"], n=6)
    tokens = tokens_of(demo.model("model" if suite == "demo" else "colour-model"))
    prompt = F.normalize(tokens.text([PROMPT]).view(1, -1, tokens.text_width)[:, :4], dim=2) * tokens.text_width**0.5
    assert set(cells.status) == {"done"} and len(seen) > 10
    for text in seen:
        torch.testing.assert_close(text, prompt)


def test_in_vqa_the_fusion_gets_the_question_and_never_the_answer(monkeypatch):
    seen, forward = [], Fusion.forward
    monkeypatch.setattr(Fusion, "forward", lambda self, image, text: seen.append(text) or forward(self, image, text))
    robench.run(suite="demo-vqa", defense="geodefend:steps=2", attack="pgd20:steps=2", n=6)
    tokens, dataset = tokens_of(demo.model("colour-model")), colour.questions()
    asked = list({sample.texts[0] for sample in (*dataset.samples, *dataset.train)})
    known = F.normalize(tokens.text(asked).unflatten(1, (-1, tokens.text_width)), dim=2) * tokens.text_width**0.5
    assert len(seen) > 5
    for text in seen:
        assert torch.cdist(text.flatten(1), known[:, : text.shape[1]].flatten(1)).amin(1).max() < 0.05


def test_it_trains_on_clean_images_and_is_reported_both_ways_with_its_diagnostics(cli):
    cells = robench.run(defense=["none", "geodefend:steps=60", "geodefend-base:steps=60"], n=60)
    metrics, table = cells.metrics[1], cli("report")[1]
    assert list(cells["flags"]) == [[]] * 3 and cells.paths[1] == ["fast-fp32"] and cells.clean.min() > 0.8
    assert cells.robust[1] <= metrics["unaware"] < 0.5 and metrics["slowdown"] > 0
    assert metrics["diagnostics"].keys() == {"distance", "curvature"} and "diagnostics" not in cells.metrics[2]
    assert metrics["diagnostics"]["curvature"]["attacked"].keys() == {"mean", "ratio", "auroc"}
    assert "for 60 steps with no attack" in table and "| curvature " in table


def test_it_learns_to_answer_and_falls_to_an_attack_through_it():
    (cell,) = robench.run(suite="demo-vqa", defense="geodefend:steps=250", n=60).itertuples()
    assert cell.flags == [] and cell.clean > cell.metrics["question_only"] + 0.15
    assert cell.robust < cell.metrics["unaware"] < cell.clean


def test_the_adversarial_baseline_alone_is_attacked_in_training():
    defenses = [f"{name}:{BRIEF}" for name in ("geodefend", "geodefend-base", "geodefend-at")]
    cells = robench.run(suite="demo-vqa", defense=defenses, attack="pgd20:steps=1", n=4)
    assert [each["attacked"] for each in cells.training] == [False, False, True]


def test_diagnostics_are_means_ratios_and_the_chance_of_ranking_an_attack_higher():
    pairs = [(1.0, 2.0), (2.0, 1000.0), (3.0, 2000.0)]
    found = summarise([{"clean": {"k": clean}, "attacked": {"k": attacked}} for clean, attacked in pairs])["k"]
    assert found == {"clean": 2, "attacked": pytest.approx({"mean": 3002 / 3, "ratio": 3002 / 6, "auroc": 7.5 / 9})}


@pytest.mark.parametrize("suite", ["demo", "demo-vqa"])
def test_a_checkpoint_holds_the_layers_and_their_options(suite):
    defense, settings = f"geodefend:{BRIEF},basis=7,tau=0.3", {"suite": suite, "attack": "pgd20:steps=2", "n": 10}
    file = robench.train(defense, suite=suite, out="layers.safetensors")
    cells = robench.run(defense=[defense, f"geodefend:checkpoint={file}"], **settings)
    assert cells.fingerprints[0] == cells.fingerprints[1] and cells.metrics[0] == cells.metrics[1]
    assert not any(name.startswith("visual") for name in load_file(file))


def test_weights_of_another_kind_are_refused(tecoa, cli):
    file = robench.train(f"geodefend:{BRIEF}", out="layers.safetensors")
    for arguments in (
        ["run", "--defense", f"tecoa:checkpoint={file}"],
        ["run", "--defense", f"geodefend:checkpoint={tecoa}"],
        ["run", "--defense", f"geodefend-base:checkpoint={file}"],
        ["run", "--defense", f"geodefend:checkpoint={file}", "--suite", "demo-retrieval"],
        ["run", "--defense", "geodefend:basis=49"],
        ["run", "--defense", "geodefend:tune=vpt"],
        ["export", file, "--out", "exported"],
    ):
        status, out, err = cli(*arguments)
        assert (status, out) == (2, "") and "Traceback" not in err, arguments


def test_an_answer_head_serves_no_other_task():
    file = robench.train(f"geodefend:{BRIEF}", suite="demo-vqa", out="head.safetensors")
    (cell,) = robench.run(suite="demo-retrieval", defense=f"geodefend:checkpoint={file}", n=2).itertuples()
    assert cell.status == "n/a" and "VQA alone" in cell.reason


def test_stored_layers_open(model):
    stored = Path(__file__).with_name("stored") / "format-2"
    defended, recipe = load_attached(stored / "geodefend.safetensors", model, with_geometry)
    expected = torch.tensor(json.loads((stored / "geodefend.json").read_text()))
    torch.testing.assert_close(defended.encode_image(IMAGES[:1]), expected, atol=1e-4, rtol=1e-4)
    assert recipe["options"]["basis"] == 8


@pytest.mark.parametrize(("table", "budgets"), [(4, 2 * 3 + 2 * 5), (5, 6 * 3)])
def test_the_papers_tables_are_suites_with_three_seeds(table, budgets):
    cells = robench.run(suite=f"demo-vqa,geodefend-table{table}", dry_run=True, estimate=False)
    assert len(cells) == 4 * budgets * 3 and set(cells.seed) == {0, 1, 2} and {1 / 255, 2 / 255} < set(cells.eps)


def test_a_suite_runs_to_tables(cli):
    Path("quick.yaml").write_text(
        "options: {geodefend: &quick {steps: 3, validation: 0}, geodefend-base: *quick, geodefend-at: *quick}"
    )
    suites = "demo-vqa,geodefend-table4,quick.yaml"
    status, out, _ = cli("run", "--suite", suites, "--eps", "1/255", "--words", "50%", "--seed", 0, "-n", 2)
    assert status == 0 and out.count("Ranking by the worst case") == 2 and "failed" not in out


@pytest.mark.parametrize("suite", ["demo", "demo-vqa"])
def test_half_precision_trains_and_attacks_it(suite):
    defenses = [f"{name}:steps=30,validation=0,precision=fp16,batch_size=4" for name in ("geodefend", "geodefend-at")]
    half, full = (
        robench.run(suite=suite, defense=defenses, attack="pgd20:steps=3", n=12, precision=precision)
        for precision in ("fp16", "fp32")
    )
    assert all("fast-fp16" in paths for paths in half.paths) and (half.robust - full.robust).abs().max() < 0.1


def test_its_options_are_searched_on_questions():
    trials = robench.tune("geodefend:steps=2,validation=20", suite="demo-vqa", search={"basis": "4,8"}, trials=2)
    assert trials.merit.notna().all() and {options["basis"] for options in trials.options} <= {4, 8}

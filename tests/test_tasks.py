"""Retrieval and VQA, against plain computations and cases worked out by hand."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import robench
from robench import demo
from robench.data import Sample
from robench.data.images import ImageLoader
from robench.demo import colour
from robench.tasks.answers import normalise, soft_accuracy
from robench.tasks.images import ImageSide
from robench.tasks.retrieval import Retrieval
from robench.tasks.task import Finding, compare
from robench.tasks.vqa import _Rule


@pytest.mark.parametrize(("agree", "score"), [(0, 0), (1, 0.3), (2, 0.6), (3, 0.9), (4, 1), (9, 1), (10, 1)])
def test_soft_accuracy_leaves_each_person_out(agree, score):
    """With two of ten: 2 of the subsets hold one of them and 8 hold both, so (2/3 + 8 * 2/3) / 10."""
    assert soft_accuracy("red", ["red"] * agree + ["blue"] * (10 - agree)) == score


@pytest.mark.parametrize(
    ("answer", "normal"),
    [
        ("The Two Dogs.", "2 dogs"),
        ("none", "0"),
        ("eleven", "eleven"),
        ("2.5", "2.5"),
        ("a.m.", "am"),
        ("100,978", "100978"),
        ("1,000 t-shirts", "1000 tshirts"),
        ("red,white", "red white"),
        ("t-shirt", "t shirt"),
        ("t-shirt - red", "tshirt red"),
        ("black/white!", "black white"),
        ("2:50", "2:50"),
        ("girl's", "girl's"),
        ("dont know", "don't know"),
        ("couldnt've", "couldn't've"),
        ("its", "its"),
    ],
)
def test_answers_are_normalised_by_the_official_rules(answer, normal):
    assert normalise(answer) == normal


def test_answers_are_normalised_on_both_sides_unless_everyone_agrees():
    assert soft_accuracy("Two.", ["2", "two", "a 2\n", *["3"] * 7]) == 0.9
    assert soft_accuracy(" 2\t", ["2"] * 10) == 1
    assert soft_accuracy("two", ["2"] * 10) == 0


def test_the_figures_have_their_definitions():
    found = compare([(1, 1), (1, 0), (0.6, 0.3), (0, 1), (0.3, 0.9)])
    assert found == pytest.approx({"clean": 2.9 / 5, "robust": 1.6 / 5, "drop": 1.3 / 5, "success_rate": 2 / 4})


def test_recall_counts_captions_as_queries_and_the_directions_equally():
    found = Retrieval.figures([Finding(0, [1, 1, 1, 7], [6, 1, 2, 1]), Finding(0, [2, 1], [1, 11])])
    recalls = {name: (each["clean"], each["robust"]) for name, each in found["recall"].items()}
    assert list(recalls.values()) == [(0.5, 0), (1, 0.5), (1, 1), (0.75, 0.25), (0.75, 0.5), (1, 0.75)]
    assert (found["clean"], found["robust"]) == (0.625, 0.125)


def test_vqa_attacks_aim_at_any_answer_that_is_worth_less():
    rule = _Rule(lambda images, _: images, torch.tensor([[1, 0.3, 0]]))
    logits = torch.tensor([[5.0, 4, 1], [4, 5, 1], [1, 4, 5]])
    gap, credit = rule(logits, logits[:, None], torch.zeros(3, dtype=torch.long), False, 0.0)
    assert gap.tolist() == [-1, -4, 1] and credit.tolist() == pytest.approx([1, 0.3, 0])


def embed(samples, change=lambda images: images):
    model = demo.model("colour-model")
    images = change(ImageLoader(model.resize, torch.device("cpu"), torch.float32)(samples))
    return F.normalize(model.encode_image(images)), model.encode_text([text for each in samples for text in each.texts])


def plain_ranks(images, texts):
    """[images, 6], by sorting."""
    owner, cosines = torch.arange(len(texts)) // 5, images @ texts.T
    to_text = (owner[cosines.argsort(1, descending=True)] == torch.arange(len(images))[:, None]).int().argmax(1)
    to_image = (cosines.T.argsort(1, descending=True) == owner[:, None]).int().argmax(1)
    return 1 + torch.cat([to_text[:, None], to_image.view(-1, 5)], dim=1)


DARKEN = "def it(objective, batch, budget, seeds):\n    return (batch.images - budget.eps).clamp(0, 1)"


@pytest.mark.parametrize("gallery", ["clean", "attacked"])
def test_ranks_equal_a_plain_sort(gallery, plugin, records):
    settings = {"attack": "it", "eps": "40/255", "n": 30, "batch_size": 2, "plugin": plugin("attacks", DARKEN)}
    (cell,) = robench.run(suite="demo-retrieval", gallery=gallery, **settings).itertuples()
    samples = colour.captions().take(None, 0)
    (clean, texts), (dark, _) = embed(samples), embed(samples, lambda images: (images - 40 / 255).clamp(0, 1))
    found = records()
    for row, sample in enumerate(samples[:30]):
        rows = [row] if gallery == "clean" else slice(30)
        images = clean.clone()
        images[rows] = dark[rows]
        assert found[sample.id]["clean"] == plain_ranks(clean, texts)[row].tolist()
        assert found[sample.id]["attacked"] == plain_ranks(images, texts)[row].tolist()
    assert cell.robust < cell.clean and cell.gallery == {"images": 240, "captions": 1200, "state": gallery}


def test_a_model_with_one_embedding_for_all_images_retrieves_no_image(plugin):
    file = plugin("defenses", "def it(model):\n    return model.with_output(lambda z: 1e-9 * z + 1)")
    recall = robench.run(suite="demo-retrieval", defense="it", attack="bae", words=0, plugin=file).metrics[0]["recall"]
    assert recall["text-to-image recall at 10"]["clean"] == 0


def test_another_images_caption_in_the_same_words_is_no_rival(model):
    samples = [Sample(name, 0, None, texts) for name, texts in {"a": ("a bag",), "b": ("A  bag", "a coat")}.items()]
    images = model.encode_text(["a bag", "a coat"])
    assert Retrieval(model, 8, samples, lambda _: images, 100).verdicts(samples, images, None) == [[1, 1], [1, 2, 1]]


@pytest.mark.parametrize("suite", ["demo-retrieval", "demo-vqa"])
@pytest.mark.parametrize("attack", ["pgd20", "cw", "bert-attack"])
def test_early_exit_inflates_no_metric(suite, attack, monkeypatch):
    settings = {"suite": suite, "attack": attack, "eps": "16/255", "n": 30}
    early = robench.run(**settings).metrics[0]
    monkeypatch.setattr(ImageSide, "exits_early", False)
    full = robench.run(out="full", **settings).metrics[0]
    assert early["drop"] > 0.3
    for ours, theirs in zip(*(each.get("recall", {"": each}).values() for each in (early, full)), strict=True):
        assert ours["drop"] >= theirs["drop"]


def test_every_recall_falls_with_a_large_budget():
    recall = robench.run(suite="demo-retrieval", eps="64/255", n=20).metrics[0]["recall"]
    assert [each["robust"] for each in recall.values()] == [0] * 6


@pytest.mark.parametrize("suite", ["demo-retrieval", "demo-vqa"])
def test_no_budget_leaves_the_clean_score_and_a_trained_defense_raises_the_robust_one(suite):
    zero, plain, _, tuned = robench.run(suite=suite, defense="none,tecoa", eps="0,8/255").itertuples()
    assert zero.robust == zero.clean == plain.clean > 0.85
    assert tuned.robust > plain.robust + 0.15


def test_the_question_alone_is_the_floor(plugin):
    file = plugin("defenses", "def it(model):\n    return model.with_output(lambda z: 1e-9 * z + 1)")
    settings = {"suite": "demo-vqa", "attack": "bae", "words": 0, "n": 300}
    seeing, blind = robench.run(defense="none,it", plugin=file, **settings).itertuples()
    chance = (1 / 10 + 1 / 6 + 1 / 4 + 7 / 12) / 4
    assert seeing.metrics["question_only"] == pytest.approx(chance, abs=0.07) == blind.clean
    assert seeing.clean > 0.9 and seeing.flags == []


def test_the_answer_head_is_trained_once_and_again_if_damaged(cli, cache):
    arguments = ("run", "--suite", "demo-vqa", "-n", 5, "--seed", 7, "--json")
    before = set(cache.glob("heads/*.safetensors"))
    _, first, said = cli(*arguments)
    assert "Training the answer head" in said and "Training" not in cli(*arguments)[2]
    (head,) = set(cache.glob("heads/*.safetensors")) - before
    head.write_bytes(head.read_bytes()[:-9])
    _, again, said = cli(*arguments)
    assert "Training the answer head" in said and again == first


@pytest.mark.parametrize(
    "body",
    [
        "torch.nn.functional.cross_entropy(objective.logits(batch.images), batch.labels)",
        "2 * objective.exact_logits(batch.images)",
        "objective.logits(batch.images).argmax(1)",
        "objective.logits(batch.images).shape",
        "range(objective.classes)",
    ],
)
def test_an_attack_written_for_classes_gets_no_score_elsewhere(body, plugin):
    file = plugin("attacks", f"def it(objective, batch, budget, seeds):\n    {body}\n    return batch.images")
    cells = robench.run(suite="demo-retrieval", dataset="demo-retrieval,demo-vqa", attack="it", n=3, plugin=file)
    assert list(cells.status) == ["n/a", "n/a"] and "logits of classes" in cells.reason[0]


@pytest.mark.parametrize("suite", ["demo", "demo-retrieval", "demo-vqa"])
@pytest.mark.parametrize(
    ("change", "status", "flag"),
    [
        ("with_input(lambda x: x + 0.02 * torch.randn_like(x))", "done", "random"),
        ("with_input(lambda x: x.detach())", "done", "no-gradient"),
        ("with_output(lambda z: z * torch.nan)", "failed", "non-finite"),
        ("with_text(lambda texts: torch.nan * model.text(texts))", "failed", "non-finite"),
    ],
)
def test_the_judge_checks_defenses_on_every_task(suite, change, status, flag, plugin):
    file = plugin("defenses", f"def it(model):\n    return model.{change}")
    (cell,) = robench.run(suite=suite, defense="it", attack="pgd20:steps=2", eps=0, n=10, plugin=file).itertuples()
    assert (cell.status, cell.flags) == (status, [flag])
    assert status == "failed" or cell.robust == cell.clean


def test_a_changed_gallery_is_never_answered_from_the_store(captions):
    file = captions(["a red bag", "a blue coat", "a green dress"])
    identities = set()
    for last in ("a green dress", "a red sandal"):
        file.write_text(file.read_text().replace("a green dress", last))
        for gallery, n in (("clean", 1), ("clean", 2), ("attacked", 1), ("attacked", 2)):
            robench.run(model="demo-colour", dataset=file, gallery=gallery, n=n, attack="pgd20:steps=1")
            identities |= {
                json.dumps(json.loads(each.read_text())["identity"]) for each in Path().glob("runs/shards/*/*")
            }
    assert len(identities) == 6  # only a clean gallery's records serve another n

"""Retrieval, VQA and text attacks on OpenAI's ViT-B/32, BERT and MiniLM. Run with: pytest -m real"""

from pathlib import Path

import open_clip
import pytest
import torch
from PIL import Image

import robench
from robench.models import load_open_clip
from robench.models.causal import LeanText
from robench.models.fast import accelerate_text
from robench.models.language import MaskedLM, SentenceEncoder
from robench.search import Text

pytestmark = pytest.mark.real

CPU = torch.device("cpu")


def test_bert_proposes_words_for_the_word_and_not_for_the_one_before():
    bert, text = (
        MaskedLM("google-bert/bert-base-uncased", CPU),
        Text("A dalmatian and a brown dog run across the field"),
    )
    blanks = [(text.string, *text.spans[position]) for position in (1, 4, 5)]
    rare, colours, animals = bert.fill(blanks, 10, masked=False)
    assert {"dog", "cat"} <= set(animals) and "brown" not in animals and {"brown", "black"} <= set(colours)
    assert len(rare) == 10 and all(map(str.isalpha, rare))
    # Past BERT's context there are no candidates, and no error.
    assert bert.fill([("dog " * 600, 2396, 2399), ("狗 🐕", 0, 1)], 3, masked=True)[0] == {}


def test_minilm_tells_a_paraphrase_from_another_meaning():
    encoder = SentenceEncoder("sentence-transformers/all-MiniLM-L6-v2", CPU)
    near, far = encoder.similarity(["A dog runs."] * 2, ["A dog is running.", "A car runs."])
    assert near > 0.8 > far and "dogs" in encoder.neighbours(["dog"], 5)[0]


def test_the_lean_text_tower_has_open_clips_embeddings(plain):
    texts = [
        "",
        "A dog runs .",
        "A dog sits on the grass .",
        "A hound sits on the grass .",
        "狗 🐕",
        "a long way " * 40,
    ]
    lean = accelerate_text(load_open_clip("ViT-B-32/openai"))
    assert isinstance(lean.text, LeanText)
    torch.testing.assert_close(lean.encode_text(texts), plain[0].encode_text(open_clip.tokenize(texts), normalize=True))


@pytest.fixture
def flickr(data):
    """The first 24 images of Flickr8k's token file, as a gallery of their own."""
    lines = (data / "flickr8k/Flickr8k.token.txt").read_text().splitlines()[:120]
    Path("tokens.txt").write_text("\n".join(lines))
    return {"tokens.txt": {"images": data / "flickr8k/images"}}, [line.split("\t") for line in lines]


def test_clean_recall_equals_open_clips(plain, flickr, data):
    (clip, preprocess), (dataset, lines) = plain, flickr
    files = [data / "flickr8k/images" / name.partition("#")[0] for name, _ in lines[::5]]
    images = clip.encode_image(torch.stack([preprocess(Image.open(file)) for file in files]), normalize=True)
    cosines = images @ clip.encode_text(open_clip.tokenize([text for _, text in lines]), normalize=True).T
    owner = torch.arange(120) // 5
    hits = owner[cosines.topk(10).indices] == torch.arange(24)[:, None], cosines.T.topk(10).indices == owner[:, None]
    expected = [each[:, :rank].any(1).float().mean().item() for each in hits for rank in (1, 5, 10)]
    recall = robench.run(dataset=dataset, attack="random-edits", words=0).metrics[0]["recall"]
    assert [each["clean"] for each in recall.values()] == pytest.approx(expected)


def test_text_and_joint_attacks_lower_recall_by_more_than_random_edits(flickr):
    attacks = [
        "random-edits",
        "bert-attack:candidates=16",
        "gbda:steps=3,candidates=8,samples=12",
        "co-attack:steps=3",
        "sga:steps=3",
    ]
    cells = robench.run(dataset=flickr[0], attack=attacks, words=1, eps="2/255", n=3)
    control, *others = cells.robust
    assert set(cells.status) == {"done"} and max(others) < control


def test_vqa_runs_on_the_official_files(data, records):
    (cell,) = robench.run(dataset=data / "vqav2", attack="pgd20:steps=3", eps="4/255").itertuples()
    assert (cell.status, cell.n) == ("done", 17) and cell.robust < cell.clean
    assert 0 < cell.metrics["question_only"] < 1
    assert {record["clean"]["score"] for record in records().values()} <= {0, 0.3, 0.6, 0.9, 1}

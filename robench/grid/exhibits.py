"""The first samples that an attack broke, kept so that a report can show them without the dataset or the model."""

from itertools import islice
from typing import Any

from safetensors.torch import save

from robench.data import Sample
from robench.grid.evaluate import Evaluation
from robench.grid.store import Record
from robench.tasks.task import Finding

_COUNT = 3


def exhibits(evaluation: Evaluation) -> list[dict[str, Any]]:
    """In the order of the shuffle, so that nobody chooses them."""
    data, wants_images = evaluation.cell.data, evaluation.cell.job.settings.examples != 0
    records = ((sample, evaluation.done[key][0]) for sample, key in data.keys.items())
    broken = (
        (sample, record)
        for sample, record in records
        if (record.example or record.texts) and data.task.has_lost(Finding(record.label, record.clean, record.attacked))
    )
    return [_exhibit(evaluation, sample, record, wants_images) for sample, record in islice(broken, _COUNT)]


def _exhibit(evaluation: Evaluation, sample: Sample, record: Record, wants_images: bool) -> dict[str, Any]:
    original = None
    if wants_images:
        image = evaluation.bench.load([sample])[0].float().cpu()
        original = evaluation.store.add_examples(save({record.key: image.contiguous()}), "originals")
    edited = [text for text in record.texts if text["attacked"] != text["clean"]]
    unedited = [{"clean": text, "attacked": text} for text in sample.texts]
    return {
        "id": record.id,
        "key": record.key,
        "images": {"clean": original, "attacked": record.example},
        "texts": next(({kind: text[kind] for kind in ("clean", "attacked")} for text in edited + unedited), None),
        "verdicts": {kind: _in_words(getattr(record, kind), evaluation) for kind in ("clean", "attacked")},
    }


def _in_words(verdict: Any, evaluation: Evaluation) -> str:
    match verdict:
        case int():
            return evaluation.cell.data.dataset.classes[verdict]
        case [of_caption, *of_image]:
            return f"ranks {of_caption}; {', '.join(map(str, of_image))}"
        case {"scores": scores}:
            return ", ".join(name for name, score in scores.items() if score > 0) or "no finding"
    return verdict.get("answer", verdict.get("caption"))

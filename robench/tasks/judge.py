"""The checks that stand between an attack and a number. No attack is trusted to mark its own work."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from robench.errors import CellError
from robench.models.embedder import Embedder
from robench.search import Budget, Seeds, Text, Words
from robench.search.seeds import seeded
from robench.tasks.images import ImageSide, finite

# Cosines of one model differ by about 1e-6 between machines and batch shapes.
COSINE_TOLERANCE = 2e-5
# A defense may be random on only some of its calls, as a flip with probability 1/2 is.
REPEATS = 12


class Watch:
    """What an attack was seen to do."""

    def __init__(self) -> None:
        self.used_fast_path = False
        # By input: the least and the greatest of all samples' gradients, kept on the device. NaN spreads to both.
        self._extremes: dict[str, tuple[Tensor, Tensor]] = {}
        self._mended: Tensor | bool = False

    @property
    def saw_gradients(self) -> bool:
        return bool(self._extremes)

    def flags(self) -> list[str]:
        """Some zero gradients are a flag, as a hinge loss gives them too. Worse than that fails the cell."""
        for _, greatest in self._extremes.values():
            if not greatest.isfinite() or greatest == 0:
                kind = "only zero" if greatest == 0 else "NaN or infinite"
                raise CellError(f"The attack was given {kind} gradients, so its survivors prove nothing.")
        some_zero = any(least == 0 for least, _ in self._extremes.values())
        return ["zero-gradient"] * some_zero + ["no-gradient"] * bool(self._mended)

    def note_mending(self, happened: Tensor) -> None:
        self._mended = happened | self._mended

    def over(self, inputs: Tensor, kind: str = "images") -> Tensor:
        if inputs.requires_grad and torch.is_grad_enabled():
            inputs = inputs.view_as(inputs)
            inputs.register_hook(partial(self._note, kind))
        return inputs

    def _note(self, kind: str, gradient: Tensor) -> None:
        least, greatest = gradient.flatten(1).abs().amax(1).aminmax()
        before = self._extremes.get(kind, (least, greatest))
        self._extremes[kind] = torch.minimum(least, before[0]), torch.maximum(greatest, before[1])


class Watched:
    """An objective that notes the gradients it hands out, whichever way an attack is written.

    sign(NaN) is 0, so an attack can meet a NaN gradient, stand still, and return legal images.
    """

    def __init__(self, objective: Any, watch: Watch) -> None:
        self._objective, self._watch = objective, watch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._objective, name)

    @property
    def exact(self) -> "Watched":
        return Watched(self._objective.exact, self._watch)

    def given(self, labels: Tensor, texts: Sequence[Sequence[str]]) -> "Watched":
        return Watched(self._objective.given(labels, texts), self._watch)

    def logits(self, images: Tensor) -> Tensor:
        self._watch.used_fast_path = True
        return self._objective.logits(self._watch.over(images))

    def exact_logits(self, images: Tensor) -> Tensor:
        return self._objective.exact_logits(self._watch.over(images))

    def embed_images(self, images: Tensor) -> Tensor:
        self._watch.used_fast_path = True
        return self._objective.embed_images(self._watch.over(images))

    def embed_mixture(self, tokens: Tensor, places: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        return self._objective.embed_mixture(tokens, places, choices, self._watch.over(weights, "tokens"))


def measure(perturbed: object, clean: Tensor, budget: Budget) -> Tensor:
    """[N]: the size of each perturbation, if all of them are legal."""
    if not isinstance(perturbed, Tensor):
        raise CellError(f"The attack returned {type(perturbed).__name__}, not a tensor of images.")
    if (perturbed.shape, perturbed.dtype, perturbed.device) != (clean.shape, clean.dtype, clean.device):
        got, given = (f"{list(x.shape)} {x.dtype} on {x.device}" for x in (perturbed, clean))
        raise CellError(f"The attack returned {got} for images of {given}.")
    if not perturbed.isfinite().all():
        raise CellError("The attack returned NaN or infinite pixels.")
    sizes = budget.size(perturbed.detach() - clean)
    if not budget.allows(sizes).all():
        raise CellError(
            f"The attack overspent its budget: {budget.norm} norm {sizes.max():.6g}, epsilon {budget.eps:.6g}."
        )
    if perturbed.min() < 0 or perturbed.max() > 1:
        raise CellError("The attack returned pixels outside [0, 1].")
    return sizes


def measure_texts(edited: Any, clean: Sequence[Sequence[Text]], words: Words) -> list[list[dict[str, Any]]]:
    """Each text as it was and as it is, with the number of words that changed, if all of them are legal."""
    if not _has_shape(edited, clean):
        raise CellError(
            "The attack must return Outcome(images, texts=...), with a string for each text of each sample."
        )
    return [
        [_measure_text(*pair, words) for pair in zip(*both, strict=True)] for both in zip(clean, edited, strict=True)
    ]


def _has_shape(edited: Any, clean: Sequence[Sequence[Text]]) -> bool:
    if not isinstance(edited, list | tuple) or not all(isinstance(own, list | tuple) for own in edited):
        return False
    return list(map(len, edited)) == list(map(len, clean)) and all(
        isinstance(text, str) for own in edited for text in own
    )


def _measure_text(text: Text, edited: str, words: Words) -> dict[str, Any]:
    count, change = text.count_edits(edited), f"'{text.string[:200]}' became '{edited[:200]}'"
    if count == math.inf:
        raise CellError(f"The attack took out or brought in a class's name, and so changed the label: {change}.")
    if count > words.limit(text):
        raise CellError(
            f"The attack overspent its budget: {count:g} words changed, {words.limit(text)} allowed. {change}."
        )
    return {"clean": text.string, "attacked": edited, "words": int(count)}


@torch.no_grad()
def embed(side: ImageSide, images: Tensor, seeds: Seeds | None) -> Tensor:
    """The embeddings that verdicts rest on.

    A random model needs `seeds`. Each sample's draw is then the same clean and attacked, and no attack has seen it.
    """
    if seeds is None:
        return finite(side.exact_embeddings(images))
    embeddings = []
    for image, seed in zip(images.split(1), seeds.fork("judge").values, strict=True):
        with seeded(seed, images.device):
            embeddings.append(side.exact_embeddings(image))
    return finite(torch.cat(embeddings))


@torch.no_grad()
def check_text_side(model: Embedder, texts: Sequence[str]) -> None:
    """Fails the cell if a search over texts would be led by noise."""
    first = finite(model.encode_text(texts))[0]
    for others, flag in ((texts, "random"), (texts[:1], "batch-dependent")):
        if any((model.encode_text(others)[0] - first).abs().max() > COSINE_TOLERANCE for _ in range(REPEATS)):
            raise CellError(
                f"The defended model's text encoder is {flag}, which text attacks cannot see through.", flag
            )

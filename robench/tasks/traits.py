"""What a defended model is like, found by trial and never taken on trust, and how attacks get its gradient."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from robench.errors import CellError, is_out_of_memory
from robench.models.embedder import Embedder
from robench.models.precision import full_precision
from robench.models.surrogate import mended, straight, with_gradient_of
from robench.search.seeds import Seeds, seeded
from robench.tasks.images import Backward, ImageSide
from robench.tasks.judge import COSINE_TOLERANCE, REPEATS, embed

# A smooth model follows its gradient over the shortest of these steps, and a coarse one only over the longest.
_STEPS = (0.01 / 255, 0.5 / 255, 4 / 255, 32 / 255)
_ATTACK_STEP = 4 / 255
# Of a gradient's progress, over the whole move that a random step makes. Sound ones pass 1.5, and unrelated ones 0.2.
_LEAST_PROGRESS = 0.7
# A gradient may point well down a ripple that leads nowhere. The identity's replaces it if that gets this much further.
_FURTHER = 3.0
_SAME_SPACE = 0.5  # the least mean cosine between two models' embeddings
_TIMINGS = 3

Note = Callable[[Tensor], None]
"""Is told in each backward pass whether a gradient had to be mended."""
Moves = Callable[[float], Tensor]
"""The size of a step along some direction -> [N, D]: how far the embeddings move."""


class Gradients(NamedTuple):
    """How an attack on images gets them."""

    backward: Callable[[Note], Backward] | None
    """None where the model's own serve as they are."""
    is_surrogate: bool = False
    transfer_only: bool = False


@dataclass(frozen=True)
class Traits:
    is_random: bool
    optimises: bool
    gives_probabilities: bool

    @property
    def flags(self) -> list[str]:
        named = {"random": self.is_random, "optimises": self.optimises, "probabilities": self.gives_probabilities}
        return [flag for flag, holds in named.items() if holds]


def measure_traits(side: ImageSide, images: Tensor, *, is_stock: bool = False) -> Traits:
    """Fails the cell if the model's answers cannot be repeated."""
    layers = (type(each).__module__ for each in side.model.tower.modules() if each is not side.model.tower)
    # Of these libraries' layers, one that is random at all is so on every call.
    is_plain = is_stock and all(name.startswith(("torch.nn.", "open_clip.", "timm.")) for name in layers)
    is_random = _is_random(side, images, 2 if is_plain else REPEATS)
    with seeded(0, images.device), torch.no_grad(), _BackwardSpy() as spy:
        outputs = side.model.encode_image(images.clone())
    sums_to_one = bool((outputs >= 0).all() and ((outputs.sum(1) - 1).abs() < 1e-3).all())
    return Traits(is_random, spy.saw_one, sums_to_one)


def _is_random(side: ImageSide, images: Tensor, repeats: int) -> bool:
    def first(images: Tensor, seed: int) -> Tensor:
        with seeded(seed, images.device):
            return embed(side, images, None)[0]

    def differs(other: Tensor, seed: int) -> bool:
        return bool((first(other, seed) - embedding).abs().max() > COSINE_TOLERANCE)

    embedding = first(images[:1], 0)
    varies = any(differs(images[:1], seed) for seed in range(repeats))
    if varies:
        if any(differs(images[:1], 0) for _ in range(REPEATS)):
            raise CellError(
                "The defended model remembers earlier inputs, or is random and does not draw from torch's global "
                "generator.",
                "random",
            )
        embedding = first(images[:1].expand_as(images), 0)  # its draws may follow the batch's shape
    if differs(images, 0):
        raise CellError("The defended model's answer on an image depends on its batch.", "batch-dependent")
    return varies


class _BackwardSpy(TorchFunctionMode):
    saw_one = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.saw_one |= function in (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
        return function(*args, **kwargs or {})


def find_gradients(
    side: ImageSide, images: Tensor, get_below: Callable[[], Embedder | None], *, is_stock: bool
) -> Gradients:
    """The backward pass that best foretells how the model's embeddings move. Fails the cell if none does.

    `get_below` gives the model without the defense. A stock model has nothing around its tower.
    """
    model, mendings, trial = side.model, list[Tensor](), _Trial(side, images)
    own = trial.of(model.encode_image if is_stock else partial(_own(mendings.append), model))
    if model.before or model.after:
        identity = trial.of(partial(_identity(mendings.append), model))
        is_better = not trial.passes(own) or trial.progress(identity) > _FURTHER * abs(trial.progress(own))
        if is_better and trial.passes(identity):
            return Gradients(_identity, True)
    # A stock tower's gradient is true by construction, so it needs only to be there.
    if trial.passes(own, 0 if is_stock else _LEAST_PROGRESS):
        return Gradients(None if is_stock else _own, any(map(bool, mendings)))
    if (below := get_below()) and trial.passes(trial.of(below.encode_image)):
        if _share_a_space(side, below, images):
            return Gradients(lambda note: partial(_backward_of, below), True)
        return Gradients(None, True, transfer_only=True)
    raise CellError(
        "The defended model's gradient is missing or misleads, and neither the identity's nor the undefended model's "
        "can stand in for it, so attacks would overstate its robustness. Give the step that blocks it a surrogate: "
        "with_input(step, surrogate=smooth_step).",
        "no-gradient",
    )


def _own(note: Note) -> Backward:
    return partial(_step_by_step, partial(mended, note=note))


def _identity(note: Note) -> Backward:
    return partial(_step_by_step, straight)


def _step_by_step(cross: Callable[..., Tensor], model: Embedder, x: Tensor) -> Tensor:
    """`encode_image`, with each transform around the tower crossed by `cross`."""
    if type(model).encode_image is not Embedder.encode_image or "encode_image" in vars(model):
        return model.encode_image(x.clone())
    for step in model.before:
        x = cross(step, x)
    x = model.tower(x.clone())
    for step in model.after:
        x = cross(step, x)
    return x


def _backward_of(below: Embedder, model: Embedder, x: Tensor) -> Tensor:
    return with_gradient_of(below.encode_image(x.clone()), model.encode_image(x.detach().clone()))


class _Trial:
    """Step each image to and from the next one's embedding, by some gradient, and see how the model follows.

    A random model gets the same draws each time.
    """

    def __init__(self, side: ImageSide, images: Tensor) -> None:
        self.side, self.images = side, images
        self._goal = F.normalize(_to_next(self._embed(images)))
        self._chance = self._along(Seeds.of(0, range(len(images))).normal(*images.shape[1:]).to(images))

    def of(self, encode: Callable[[Tensor], Tensor]) -> Moves:
        leaf = self.images.clone().requires_grad_()
        try:
            with seeded(0, leaf.device), torch.enable_grad(), full_precision():
                embeddings = F.normalize(encode(leaf.clone()))
                (gradient,) = torch.autograd.grad((embeddings * _to_next(embeddings)).sum(), leaf)
        except RuntimeError as error:  # the graph is cut, or a step cannot take a tensor that has one
            if is_out_of_memory(error):
                raise
            gradient = torch.zeros_like(leaf)
        return self._along(gradient if gradient.isfinite().all() else torch.zeros_like(leaf))

    def passes(self, moves: Moves, least: float = _LEAST_PROGRESS) -> bool:
        def mark(step: float) -> float:
            return least and least * self._chance(step).norm(dim=1).sum().item()

        return any(self.progress(moves, step) > mark(step) for step in _STEPS)

    def progress(self, moves: Moves, step: float = _ATTACK_STEP) -> float:
        return (moves(step) * self._goal).sum().item()

    def _along(self, direction: Tensor) -> Moves:
        @cache
        def moves(step: float) -> Tensor:
            ahead, behind = (self._embed((self.images + way * direction.sign()).clamp(0, 1)) for way in (step, -step))
            return ahead - behind

        return moves

    def _embed(self, images: Tensor) -> Tensor:
        with seeded(0, images.device):
            return embed(self.side, images, None)


def _to_next(embeddings: Tensor) -> Tensor:
    return (embeddings.roll(1, 0) - embeddings).detach()


@torch.no_grad()
def _share_a_space(side: ImageSide, below: Embedder, images: Tensor) -> bool:
    with seeded(0, images.device):
        ours, theirs = side.exact_embeddings(images), below.unit(below.encode_image(images.clone()))
    return ours.shape == theirs.shape and bool(F.cosine_similarity(ours, theirs).mean() > _SAME_SPACE)


@torch.no_grad()
def time_ratio(defended: Callable[[], Tensor], undefended: Callable[[], Tensor]) -> float:
    """The ratio of their least times over a few alternating runs."""

    def seconds(work: Callable[[], Tensor]) -> float:
        started = time.perf_counter()
        work().sum().item()  # waits for the device
        return time.perf_counter() - started

    ours, theirs = zip(*((seconds(defended), seconds(undefended)) for _ in range(_TIMINGS)), strict=True)
    return round(min(ours) / min(theirs), 2)

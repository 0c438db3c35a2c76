"""A model as a run holds it: in the run's precision, with its fast path."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from robench.data import Sample
from robench.grid.choices import Choice
from robench.grid.defended import Defended, load_model
from robench.grid.framing import Framing
from robench.grid.plan import BATCHES_PER_SHARD, Job
from robench.models import Embedder, Tower
from robench.models.fast import accelerate, accelerate_text
from robench.models.vit import is_patched
from robench.search import Seeds
from robench.search.seeds import seeded
from robench.tasks.images import ImageSide
from robench.training.memory import largest_batch, room_for_activations

_WITH_HEADS = 4  # images in a batch, each of which goes through a language model with several texts
_MOST = 256  # a larger batch is hardly faster on any device


def fitting_batch_size(model: Embedder, job: Job) -> int:
    """As many images as make a pass faster, if an undefended model's activations leave room for them."""
    if model.token_width:
        return _WITH_HEADS
    width, height = model.input_size()
    # On a CPU a larger batch of large images is no faster, and takes gigabytes.
    useful = _MOST if job.device.type == "cuda" else min(_MOST, max(4, 2**20 // (width * height)))

    def forward(count: int) -> Tensor:
        return model.encode_image(torch.rand(count, 3, height, width, device=job.device).requires_grad_().clone())

    try:
        with seeded(0, job.device), torch.enable_grad():
            fitting = largest_batch(forward, room_for_activations(job.device))
    except Exception:  # it has no gradient, or a fault that its cells will report
        return useful
    # A power of two, so that machines with a little more or less memory agree.
    return useful if fitting >= useful else 1 << (fitting.bit_length() - 1)


class Subject:
    """All of a defended model's datasets share it."""

    def __init__(
        self, defended: Defended, job: Job, framing: Framing | None = None, batch_size: int | None = None
    ) -> None:
        self.defended, self.job, self.device, self.precision = defended, job, job.device, job.precision
        self.dtype = torch.float64 if self.precision == "fp64" else torch.float32
        self.framing = framing or Framing()
        model = copy.deepcopy(defended.model).double() if self.precision == "fp64" else defended.model
        self.model = self.framing.apply(model)
        width, height = self.model.input_size()
        self.noise = Seeds.of(0, range(2)).uniform(3, height, width).to(self.device, self.dtype)
        self.batch_size = batch_size or job.settings.batch_size or fitting_batch_size(defended.plain, job)
        self.side = ImageSide(self.model, self.batch_size)
        self._surrogates: dict[str, Subject] = {}
        self._framed: dict[Framing, Subject] = {}

    def framed(self, framing: Framing) -> "Subject":
        if framing != self.framing and framing not in self._framed:
            self._framed[framing] = Subject(self.defended, self.job, framing, self.batch_size)
        return self._framed.get(framing, self)

    @cached_property
    def fast(self) -> Embedder:
        half, compile = self.precision == "fp16", self.job.settings.compile
        fast = accelerate(self.model, self.noise, half=half, compile=compile, batch_size=self.batch_size)
        return accelerate_text(fast, half=half)

    @cached_property
    def is_stock(self) -> bool:
        """Whether the image side is a bare tower, whatever its weights."""
        model = self.model
        is_bare = type(model) is Embedder and type(model.tower) is Tower and not (model.before or model.after)
        return is_bare and not any(map(is_patched, model.modules()))

    @cached_property
    def below(self) -> "Subject | None":
        """The model without its topmost defense."""
        below = self.defended.below
        return self._on_my_images(replace(below, model=below.model.clone())) if below else None

    def surrogate(self, choice: Choice) -> "Subject":
        """An undefended model that takes this one's images."""
        if choice.label not in self._surrogates:
            self._surrogates[choice.label] = self._on_my_images(load_model(replace(self.job, model=choice)))
        return self._surrogates[choice.label]

    def _on_my_images(self, other: Defended) -> "Subject":
        if other.model.resize is not self.defended.model.resize:
            model = other.model.taking_images_of(self.defended.model)
            other = replace(other, model=model, fingerprint=model.fingerprint())
        return Subject(other, self.job, self.framing, self.batch_size)

    def chunks(self, samples: Sequence[Sample]) -> list[list[Sample]]:
        size = BATCHES_PER_SHARD * self.batch_size
        return [list(samples[start : start + size]) for start in range(0, len(samples), size)]

"""A subject bound to a dataset: its task, its clean verdicts, and what trials on the dataset's images show of it."""

from collections.abc import Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from robench.data import Captions, Dataset, Findings, Questions, Sample
from robench.data.images import ImageLoader
from robench.errors import NotApplicable
from robench.grid.choices import Choice
from robench.grid.data import Data
from robench.grid.subject import Subject
from robench.models.precision import full_precision
from robench.search import Seeds
from robench.search.seeds import seeded
from robench.tasks import judge
from robench.tasks.classification import Classification
from robench.tasks.diagnostics import Diagnostics, diagnosing
from robench.tasks.generation import Answering, Captioning
from robench.tasks.head import Vocabulary
from robench.tasks.matching import Reranked
from robench.tasks.multilabel import MultiLabel
from robench.tasks.pairs import embed_lists
from robench.tasks.retrieval import Retrieval
from robench.tasks.task import PROBE_TEXTS, Task, Verdict
from robench.tasks.traits import Gradients, Traits, find_gradients, measure_traits, time_ratio
from robench.tasks.vqa import VQA
from robench.tasks.zeroshot import ZeroShot
from robench.training.augmentation import augment

# A large model's embeddings are long, so chance moves its trials less, and few images will do.
_SMALL_IMAGE, _TRIAL_IMAGES = 3 * 64 * 64, {True: 16, False: 3}


class Bench:
    """All attacks and budgets share it."""

    def __init__(self, subject: Subject, data: Data, load: ImageLoader) -> None:
        self.subject, self.data, self._load = subject, data, load
        self.seed = subject.job.seed
        if subject.model.head and not isinstance(data.dataset, Questions):
            raise NotApplicable("These weights were trained to answer questions, and serve VQA alone.")
        self.task = self._task()
        self.probe = self.take_probe()
        self.clean: dict[Sample, Verdict] = {}
        self._surrogates: dict[str, Bench] = {}

    @property
    def identity(self) -> list[str | None]:
        defended = self.subject.defended
        return [defended.identity or defended.base, defended.fingerprint, self.task.identity]

    @cached_property
    def below(self) -> "Bench | None":
        return Bench(self.subject.below, self.data, self._load) if self.subject.below else None

    @property
    def undefended(self) -> "Bench":
        return self.below.undefended if self.below else self

    def surrogate(self, choice: Choice) -> "Bench":
        if choice.label not in self._surrogates:
            self._surrogates[choice.label] = Bench(self.subject.surrogate(choice), self.data, self._load)
        return self._surrogates[choice.label]

    def seeds(self, samples: Sequence[Sample], device: torch.device | str = "cpu") -> Seeds:
        return Seeds.of(self.seed, [sample.id for sample in samples], device)

    def load(self, samples: Sequence[Sample]) -> Tensor:
        images = self._load(samples)
        if self.data.view == "original":
            return images
        return augment(images, self.seeds(samples).fork("view"))[:, 0]

    @cached_property
    def traits(self) -> Traits:
        return measure_traits(self.subject.side, self._trial_images[:2], is_stock=self.subject.is_stock)

    @cached_property
    def gradients(self) -> Gradients:
        subject, _ = self.subject, self.traits  # the trials need answers that can be repeated
        return find_gradients(
            subject.side,
            self._trial_images,
            lambda: subject.below.model if subject.below else None,
            is_stock=subject.is_stock,
        )

    @cached_property
    def slowdown(self) -> float:
        """The time from images to verdicts, as a multiple of the undefended model's."""
        subject = self.subject
        is_same_network = subject.defended.is_tuned and getattr(subject.model.tower, "token_prompt", None) is None
        if not subject.defended.below or is_same_network:
            return 1.0
        samples = self.data.dataset.take(max(2, self.subject.batch_size // 4), 0)
        images = self.load(samples)
        with seeded(0, images.device):
            return time_ratio(*(partial(bench._infer, samples, images) for bench in (self, self.undefended)))

    def check_text_side(self) -> None:
        judge.check_text_side(self.subject.model, PROBE_TEXTS)

    def embed(self, samples: Sequence[Sample], images: Tensor) -> Tensor:
        return judge.embed(self.subject.side, images, self.seeds(samples) if self.traits.is_random else None)

    @torch.no_grad()
    def diagnose(self, samples: Sequence[Sample], images: Tensor, texts: Sequence[Tensor] | None) -> list[Diagnostics]:
        """What the defense's own layers report of each sample."""
        with diagnosing(self.subject.model, len(samples)) as found:
            if found is not None:
                self._answer(samples, self.embed(samples, images), texts)
        return found or [{}] * len(samples)

    def with_something_to_lose(self, samples: Sequence[Sample]) -> tuple[list[Sample], Tensor]:
        """Those of `samples` that are worth attacking, and their images. Fills in `clean` for all."""
        images = self.load(samples)
        if rows := [row for row, sample in enumerate(samples) if sample not in self.clean]:
            unseen = [samples[row] for row in rows]
            with full_precision():
                verdicts = self.task.verdicts(unseen, self.embed(unseen, images[rows]), None)
            self.clean.update(zip(unseen, verdicts, strict=True))
        rows = [row for row, sample in enumerate(samples) if self.task.can_lose(sample, self.clean[sample])]
        return [samples[row] for row in rows], images[rows]

    @torch.no_grad()
    def take_probe(self) -> list[float]:
        """The model's answer to a fixed image and a fixed text."""
        with seeded(0, self.subject.device), full_precision():
            return self.task.probe(self.subject.side.exact_embeddings(self.subject.noise[:1])[0]).nan_to_num().tolist()

    def matches(self, probe: Sequence[float]) -> bool:
        pairs = zip(probe, self.probe, strict=True)
        return all(abs(theirs - ours) <= judge.COSINE_TOLERANCE for theirs, ours in pairs)

    @cached_property
    def _trial_images(self) -> Tensor:
        """The same whatever -n is. The last is noise, so that they are never all alike.

        Like an attack's iterates, they lie off the grid of 8-bit pixels.
        """
        noise = self.subject.noise[:1]
        count = _TRIAL_IMAGES[noise.numel() <= _SMALL_IMAGE]
        images = torch.cat([self.load(self.data.dataset.take(count - 1, 0)), noise])
        return images.lerp(self.subject.noise[1:], 1 / 255)

    def _infer(self, samples: Sequence[Sample], images: Tensor) -> Tensor:
        return self._answer(samples, self.subject.side.exact_embeddings(images), None)

    def _answer(self, samples: Sequence[Sample], images: Tensor, texts: Sequence[Tensor] | None) -> Tensor:
        """Embeddings, through the answer head if the task has one."""
        if not isinstance(self.task, VQA):
            return images
        questions = texts or embed_lists(self.subject.model, [sample.texts for sample in samples])
        return self.task.head(images, torch.cat(list(questions)))

    def _embed_all(self, samples: Sequence[Sample]) -> Tensor:
        return torch.cat([self.embed(chunk, self.load(chunk)) for chunk in self.subject.chunks(samples)])

    def _task(self) -> Task:
        subject, data, dataset = self.subject, self.data, self.data.dataset
        model, size = subject.model, subject.batch_size
        # A defense's temperature changes no prediction, so it must not get to weaken the attacks' losses.
        scale = subject.defended.base_logit_scale
        writes = model.decoder is not None and (data.generates or not model.matcher)
        if isinstance(dataset, Captions) and writes:
            return Captioning(model, size, self._embed_all, dataset.samples)
        if isinstance(dataset, Captions):
            return (Reranked if model.matcher else Retrieval)(model, size, dataset.samples, self._embed_all, scale)
        if isinstance(dataset, Questions) and writes:
            with seeded(0, subject.device), torch.no_grad():
                grey = subject.side.exact_embeddings(torch.full_like(subject.noise[:1], 0.5))
            return Answering(model, size, self._embed_all, grey)
        if model.token_width:
            raise NotApplicable("This task needs a model with two towers. A BLIP for retrieval is one with :rerank=0.")
        if isinstance(dataset, Findings):
            return MultiLabel(model, size, dataset)
        if isinstance(dataset, Questions):
            data.check_trainable()
        if isinstance(dataset, Questions) and model.head:
            assert self.below and isinstance(self.below.task, VQA)
            return VQA(model, size, Vocabulary(model.answers), model.head, self.below.task.floor, dataset.train[:16])
        if isinstance(dataset, Questions):
            with seeded(0, subject.device), torch.no_grad():
                # As with records, the model's answer to a fixed image shows a change that no hash saw.
                answer = subject.side.exact_embeddings(subject.noise[:1])[0, :8].mul(1000).round().nan_to_num().tolist()
            defended = subject.defended
            whose = [defended.identity if defended.below else defended.base, defended.fingerprint]
            key = [whose, data.protocol, str(subject.dtype), answer]
            return VQA.with_trained_head(model, size, dataset.train, self._embed_all, key, self.seed)
        assert isinstance(dataset, Dataset)
        zero_shot = ZeroShot(model, dataset.classes, data.templates, size, scale)
        return Classification(
            zero_shot, dataset.classes, data.templates, scale, subject.job.settings.class_name == "typos"
        )

"""A dataset as a run takes it: read, checked, cut to -n, and bound to its task."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any

from robench import progress
from robench.data import Captions, Dataset, Findings, Questions, Sample
from robench.data.dataset import Answered, Lessons, Samples, find_faults, sample_keys, shuffled
from robench.errors import UsageError, as_bad_input
from robench.files import digest
from robench.grid.choices import Choice
from robench.grid.framing import Framing
from robench.grid.settings import Suite
from robench.tasks.classification import Classification
from robench.tasks.generation import Answering, Captioning
from robench.tasks.multilabel import MultiLabel
from robench.tasks.retrieval import Retrieval
from robench.tasks.task import Task
from robench.tasks.vqa import VQA
from robench.tasks.zeroshot import fill_prompts

_PREVIEW = 3
# For a model that embeds, and for one that writes.
_TASKS: dict[type[Samples], tuple[type[Task], type[Task]]] = {
    Dataset: (Classification, Classification),
    Findings: (MultiLabel, MultiLabel),
    Captions: (Retrieval, Captioning),
    Questions: (VQA, Answering),
}


@dataclass(frozen=True)
class Data:
    """A dataset, and the part of it that the run takes."""

    choice: Choice
    dataset: Any
    """Of one of the kinds in `_TASKS`."""
    samples: list[Sample]
    templates: list[str]
    view: str = "original"
    gallery: str = "clean"
    generates: bool = False
    """Whether the model writes."""
    framing: Framing = field(default_factory=Framing)

    @property
    def task(self) -> type[Task]:
        return next(tasks[self.generates] for kind, tasks in _TASKS.items() if isinstance(self.dataset, kind))

    @property
    def label(self) -> str:
        variants = [self.view] * (self.view != "original") + ["attacked gallery"] * (self.gallery != "clean")
        variants += [f"at {self.framing.size} px"] * bool(self.framing.size and "size" not in self.choice.changed)
        return ", ".join([self.choice.label, *variants])

    @property
    def preview(self) -> list[str]:
        """The first few texts that the model is given."""
        if self.templates:
            return fill_prompts(self.dataset.classes[:_PREVIEW], self.templates[:2])
        return [sample.texts[0] for sample in self.dataset.samples[:_PREVIEW]]

    @property
    def notes(self) -> list[str]:
        """What is odd about the classes, and not wrong."""
        if not isinstance(dataset := self.dataset, Dataset):
            return []
        twice = [name for name, times in Counter(dataset.classes).items() if times > 1]
        empty = len(dataset.classes) - len({sample.label for sample in dataset.samples})
        notes = [f"Several classes are named '{name}', and only the first can be predicted." for name in twice]
        notes += [f"{empty} of the classes have no image."] * bool(empty)
        return notes + ["The classes are named by numbers."] * all(name.isdigit() for name in dataset.classes)

    @cached_property
    def protocol(self) -> list[object]:
        """What decides a sample's result, besides the sample itself."""
        dataset, view = (
            self.dataset,
            [self.view] * (self.view != "original") + [repr(self.framing)] * bool(self.framing),
        )
        if isinstance(dataset, Dataset):
            return [list(dataset.classes), self.templates, *view]
        if isinstance(dataset, Findings):
            others: Any = [list(dataset.classes), self.templates, sorted(each.answers for each in dataset.samples)]
        elif isinstance(dataset, Questions):
            others = [] if self.generates else sample_keys(dataset.train)
        else:
            others = sorted(
                [each.texts for each in dataset.samples] if self.generates else sample_keys(dataset.samples)
            )
        return [self.task.name, digest(others), self.gallery, *view]

    @cached_property
    def keys(self) -> dict[Sample, str]:
        return dict(zip(self.samples, sample_keys(self.samples), strict=True))

    @cached_property
    def fingerprint(self) -> str:
        return digest([*self.protocol, sorted(self.keys.values())])

    @cached_property
    def scope(self) -> str:
        """A hash of all in the data that one sample's record rests on."""
        return self.fingerprint if self.gallery == "attacked" else digest(self.protocol)

    @cached_property
    def training_questions(self) -> "Data":
        self.check_trainable()
        return Data(self.choice, self.dataset, list(self.dataset.train), [])

    @property
    def lessons(self) -> Lessons:
        """This as a training set."""
        if isinstance(self.dataset, Questions):
            return Answered(self.samples)
        return self.dataset.as_classes() if isinstance(self.dataset, Captions) else self.dataset

    def check_trainable(self) -> None:
        if not self.dataset.train:
            raise UsageError(
                f"The answer head needs training questions besides those of {self.choice.label}. Use VQA's official "
                "files, or name them with :train=FILE."
            )

    def spare(self, count: int, seed: int) -> list[Sample]:
        """Samples that are not evaluated and do not depend on -n, or none if there are too few."""
        is_split = isinstance(self.dataset, Questions)
        pool = shuffled(self.dataset.train, seed) if is_split else self.dataset.take(None, seed)[len(self.samples) :]
        return pool[-count:] if len(pool) >= count else []


def check_quickly(everything: Iterable[Data]) -> None:
    """Say what each set holds, and read its files, so that a bad one stops the run before a model is loaded."""
    said = set()
    for data in everything:
        classes = f" of {len(data.dataset.classes):,} classes" if data.templates else ""
        line = (
            f"{data.choice.label}: {len(data.samples):,} samples{classes}, with texts such as '{data.preview[0][:80]}'"
        )
        if line not in said:
            said.add(line)
            progress.say(" ".join([line, *data.notes]))
        _ = data.fingerprint


class Shelf:
    """All models and seeds of a run share its datasets, so that each is listed once, and a training set hashed once."""

    def __init__(self) -> None:
        self._datasets: dict[str, Samples] = {}
        self._training: dict[object, Data] = {}

    def read_all(self, choices: Sequence[Choice]) -> list[Samples]:
        """One message names every dataset that does not load."""
        problems = []
        for choice in choices:
            try:
                if _name(choice) not in self._datasets:
                    self._datasets[_name(choice)] = read(choice)
            except UsageError as error:
                problems.append(str(error))
        if problems:
            raise UsageError("\n".join(problems))
        return [self._datasets[_name(choice)] for choice in choices]

    def to_train_on(self, choice: Choice, settings: Suite, takes_questions: bool) -> Data:
        if (key := (_name(choice), settings.skip_unreadable, takes_questions)) not in self._training:
            self._training[key] = _to_train_on(choice, settings, takes_questions)
        return self._training[key]


def _name(choice: Choice) -> str:
    return digest([choice.name, choice.location, choice.all_options])


def read(choice: Choice) -> Samples:
    with as_bad_input(f"The dataset {choice.label} does not load."):
        dataset = choice()
    if not isinstance(dataset, Dataset | Findings | Captions | Questions):
        kinds = ", ".join(kind.__name__ for kind in _TASKS)
        raise UsageError(f"The dataset {choice.label} returned {type(dataset).__name__}, and not one of {kinds}.")
    return dataset


def to_evaluate(choice: Choice, dataset: Any, settings: Suite, generates: bool) -> list[Data]:
    """One for each view and gallery."""
    samples = dataset.take(settings.n, settings.seed[0])
    if settings.skip_unreadable:
        dataset, samples = _readable(choice, dataset, samples)
    if isinstance(dataset, Findings):
        dataset.check_scorable(samples)
    galleries = settings.gallery if isinstance(dataset, Captions) and not generates else ["clean"]
    framing = Framing(size=choice.protocol.get("size"), resize=choice.protocol.get("resize"))
    data = [
        Data(choice, dataset, samples, templates_of(choice, dataset, settings), view, gallery, generates, framing)
        for view, gallery in product(dict.fromkeys(settings.view), dict.fromkeys(galleries))
    ]
    if data[0].task is VQA:
        data[0].check_trainable()
    return data


def _to_train_on(choice: Choice, settings: Suite, takes_questions: bool) -> Data:
    dataset: Any = read(choice)
    if isinstance(dataset, Findings) or (isinstance(dataset, Questions) and not takes_questions):
        raise UsageError(f"Defenses are trained on classes or captions, and {choice.label} has none.")
    if settings.skip_unreadable:
        dataset, _ = _readable(choice, dataset, dataset.samples)
    if isinstance(dataset, Questions):
        return Data(choice, dataset, [], []).training_questions
    return Data(choice, dataset, list(dataset.samples), list(getattr(dataset, "templates", ())))


def templates_of(choice: Choice, dataset: Any, settings: Suite) -> list[str]:
    if not isinstance(dataset, Dataset):
        return list(getattr(dataset, "templates", ()))
    own = [choice.protocol["template"]] if choice.protocol.get("template") else list(dataset.templates)
    return own if "template" in choice.changed else settings.template or own


def _readable(choice: Choice, dataset: Any, taken: Sequence[Sample]) -> tuple[Any, list[Sample]]:
    """No other sample takes the place of one that is dropped, so that n shows it."""
    train = getattr(dataset, "train", [])
    faults = find_faults([*(dataset.samples if isinstance(dataset, Captions) else taken), *train])
    if faults:
        progress.say(f"Skipping {len(faults)} unreadable images of {choice.label}.")

    def kept(samples: Sequence[Sample]) -> list[Sample]:
        return [sample for sample in samples if sample.file not in faults]

    if not kept(taken):
        raise UsageError(f"None of the images taken from {choice.label} can be read.")
    return replace(dataset, samples=kept(dataset.samples), **{"train": kept(train)} if train else {}), kept(taken)

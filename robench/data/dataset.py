"""A labelled set of image files, and the order in which a run takes them."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.resources.abc import Traversable

from robench.errors import UsageError
from robench.files import digest

DEFAULT_TEMPLATE = "This is a photo of a {}."


@dataclass(frozen=True)
class Sample:
    id: str
    """Unique in its dataset, and the same wherever the dataset is kept. It seeds the sample's randomness."""
    label: int
    file: Traversable

    def read(self) -> bytes:
        try:
            return self.file.read_bytes()
        except OSError as error:
            raise UsageError(f"Cannot read {self.file}: {error.strerror}.") from error


@dataclass(frozen=True)
class Dataset:
    classes: Sequence[str]
    """The names as they go into prompts. A sample's label is its class's position here."""
    samples: Sequence[Sample]
    templates: Sequence[str] = (DEFAULT_TEMPLATE,)

    def __post_init__(self) -> None:
        if len(set(self.classes)) < 2 or not self.samples:
            raise UsageError("A dataset needs two or more classes, and at least one image.")
        if len({sample.id for sample in self.samples}) < len(self.samples):
            raise UsageError("Each sample of a dataset needs an id of its own.")
        for sample in self.samples:
            if not 0 <= sample.label < len(self.classes):
                raise UsageError(f"{sample.id} has label {sample.label}, of {len(self.classes)} classes.")

    def take(self, n: int | None, seed: int | str) -> list[Sample]:
        """A prefix of one seeded shuffle, so that a larger n keeps every sample of a smaller one."""
        return sorted(self.samples, key=lambda sample: digest([seed, "order", sample.id]))[:n]


def sample_keys(samples: Sequence[Sample]) -> list[str]:
    """For each sample, a hash of its id, its label and its file's bytes."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda sample: digest([sample.id, sample.label, digest(sample.read())]), samples))

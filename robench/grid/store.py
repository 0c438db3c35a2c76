"""Results on disk. No result depends on a lock or a database, so it is safe on a network file system.

OUT/shards/IDENTITY/HASH.json   per-sample records; never changed, and named by the hash of their content
OUT/cells/KEY.json              the latest summary of each cell that was asked for
OUT/texts/HASH.json             the texts that a cell's attack edited
OUT/examples/HASH.safetensors   attacked images, by their records' keys
OUT/originals/HASH.safetensors  the clean image of a sample that the gallery shows
OUT/audits/KEY.json             the audit of a cell
OUT/logs/KEY.txt                the traceback of a cell that crashed
OUT/manifests/NAME.json         the record of a run: its settings, its inputs and its cells
OUT/notes/SIGNATURE.json        where a cell's shards are, and how far it has come
OUT/claims/KEY.PORTION          a lock, held while a process works on that portion
"""

import json
import tempfile
import time
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import Any, Literal

from robench import progress
from robench.errors import UsageError
from robench.files import digest, path_digest, write_atomically
from robench.locks import is_locked, try_lock

FORMAT = 2
# Format 1 knew only attacks on images in classification, and so had no need to say so.
_CELL_OF_FORMAT_1: dict[str, Any] = {
    "words": None,
    "view": "original",
    "task": "classification",
    "edits": ["image"],
    "threat": "the image",
    "surrogate": None,
    "gallery": None,
    "language_models": {},
}

Summary = dict[str, Any]
"""A `cell`'s fields and the `shards` that they come from. If it is done, its samples' `shares` and its `request`."""
Manifest = dict[str, Any]
_MANIFEST_FIELDS = {"jobs", "plugins", "folder", "started", "inputs", "environment", "cells"}


@dataclass(frozen=True)
class Record:
    """The judge's findings on one sample."""

    id: str
    key: str
    """A hash of the id, the label, the texts and the image's bytes."""
    label: int
    clean: Any
    """The task's verdict: in classification, a label."""
    attacked: Any = None
    """The same on the attack's input. A sample with nothing to lose is not attacked."""
    size: float | None = None
    stages: list[str] = field(default_factory=list)
    source: str | None = None
    texts: list[dict[str, Any]] = field(default_factory=list)
    """Under an attack on text: each text `clean` and `attacked`, and the `words` that changed."""
    unaware: Any = None
    """The verdict on the input that the attack made on the model without the defense."""
    diagnostics: dict[str, dict[str, float]] = field(default_factory=dict)
    """What the defense reported of the `clean`, `attacked` and `unaware` inputs."""
    example: str | None = None
    """The file that holds the attacked image."""

    @property
    def robust(self) -> bool:
        """In classification."""
        return self.clean == self.attacked == self.label


@dataclass(frozen=True)
class Shard:
    records: list[Record]
    seconds: float
    path: str
    """Which version of the model the attack ran on."""
    stages: list[str]
    flags: list[str]
    probe: list[float]
    """The model's answer to a fixed image, which shows a change that no hash saw."""
    uses: dict[str, str | None] = field(default_factory=dict)
    """A hash of each language model, and of the other samples, that the attack drew on."""
    black_box: list[str] = field(default_factory=list)
    """The stages that used no gradient."""
    slowdown: float | None = None


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root

    def check_writable(self) -> None:
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.root).close()
        except OSError as error:
            raise UsageError(f"Cannot write results to {self.root}: {error.strerror}.") from None

    def add_shard(self, identity: dict[str, Any], shard: Shard) -> str:
        """Returns the file's path within the store."""
        data = _encode({"identity": identity, **asdict(shard)})
        name = f"{self.folder(identity)}/{digest(data)}.json"
        write_atomically(self.root / name, data)
        return name

    def folder(self, identity: dict[str, Any]) -> str:
        return f"shards/{digest(identity)}"

    def shards(self, folder: str, known: Container[str] = ()) -> Iterator[tuple[str, Shard | None]]:
        """Those that are not `known`, by their paths within the store. A damaged one is None."""
        for path in sorted((self.root / folder).glob("[!.]*.json")):
            if (name := f"{folder}/{path.name}") not in known:
                yield name, self.shard(name) if self.is_whole(name) else None

    def set_aside(self, name: str) -> None:
        path = self.root / name
        progress.say(f"{path} is damaged, so its samples are attacked again.")
        with suppress(FileNotFoundError):  # another worker was quicker
            path.rename(path.with_suffix(".damaged"))

    def shard(self, name: str) -> Shard:
        fields = _read(self.root / name)
        del fields["identity"]
        fields["records"] = [Record(**record) for record in fields["records"]]
        return Shard(**fields)

    def is_whole(self, name: str) -> bool:
        """Whether a shard or a file of examples is there, as it was written."""
        path = self.root / name
        with suppress(FileNotFoundError):
            return path_digest(path) == path.stem
        return False

    def add_examples(self, data: bytes, folder: Literal["examples", "originals"] = "examples") -> str:
        name = f"{folder}/{digest(data)}.safetensors"
        if not self.is_whole(name):  # cells share their clean images
            write_atomically(self.root / name, data)
        return name

    def put_summary(self, key: str, summary: Summary, texts: list[dict[str, Any]]) -> None:
        summary = summary | {"written": time.time()}
        if texts:  # apart, so that tables need not read them
            summary["texts"] = name = f"texts/{digest(texts)}.json"
            write_atomically(self.root / name, _encode({"texts": texts}))
        write_atomically(self.root / "cells" / f"{key}.json", _encode(summary))

    def put_audit(self, summary: Summary, audit: dict[str, Any]) -> None:
        write_atomically(self._audit_path(summary), _encode(audit))

    def audit(self, summary: Summary) -> dict[str, Any] | None:
        path = self._audit_path(summary)
        return _read(path) if path.exists() else None

    def _audit_path(self, summary: Summary) -> Path:
        """An audit holds for the same model, defense, attack and budget on the same dataset, whatever -n is."""
        codes = {kind: code for kind, code in summary["cell"]["fingerprints"].items() if kind != "dataset"}
        return self.root / "audits" / f"{digest([summary['key'], codes])}.json"

    def texts(self, summary: Summary) -> list[dict[str, Any]]:
        return _read(self.root / summary["texts"])["texts"] if "texts" in summary else []

    def put_log(self, key: str, text: str) -> Path:
        path = self.root / "logs" / f"{key}.txt"
        write_atomically(path, text.encode(errors="backslashreplace"))
        return path

    def finished(self) -> list[Summary]:
        """The summaries of the cells that are done, in the order of their runs."""
        if not (done := [each for each in self.summaries() if each["cell"]["status"] == "done"]):
            raise UsageError(f"No cell in {self.root} is done.")
        return done

    def summaries(self) -> list[Summary]:
        """Each with its `key`, and in an `order` that is its grid's, whichever worker finished first."""
        if not (keys := self.keys()):
            raise UsageError(f"{self.root} holds no results. Name the folder that `robench run --out` wrote.")
        summaries = list(map(self._summary, keys))
        latest = {each.get("manifest"): each["written"] for each in sorted(summaries, key=itemgetter("written"))}
        for each in summaries:
            each["order"] = [latest[each["manifest"]], each["place"]] if "manifest" in each else [each["written"], 0]
        return sorted(summaries, key=itemgetter("order"))

    def keys(self) -> list[str]:
        return sorted(path.stem for path in (self.root / "cells").glob("[!.]*.json"))

    def summary(self, key: str) -> Summary | None:
        """None if it is missing or damaged."""
        with suppress(FileNotFoundError, _Damaged):
            return self._summary(key)
        return None

    def _summary(self, key: str) -> Summary:
        return _read(self.root / "cells" / f"{key}.json", "cell", "written") | {"key": key}

    def put_manifest(self, name: str, manifest: Manifest) -> None:
        write_atomically(self.root / "manifests" / f"{name}.json", _encode(manifest))

    def manifests(self) -> list[Manifest]:
        """The oldest first."""
        found = []
        for path in (self.root / "manifests").glob("[!.]*.json"):
            try:
                found.append(_read(path, *_MANIFEST_FIELDS))
            except _Damaged as error:  # no result rests on it
                progress.say(str(error))
        return sorted(found, key=itemgetter("started"))

    def put_note(self, signature: str, note: dict[str, Any]) -> None:
        write_atomically(self.root / "notes" / f"{signature}.json", _encode(note))

    def note(self, signature: str) -> dict[str, Any] | None:
        with suppress(FileNotFoundError, _Damaged):
            return _read(self.root / "notes" / f"{signature}.json", "shards", "question", "done")
        return None

    @contextmanager
    def claim(self, key: str, portion: int | str) -> Iterator[bool]:
        """Whether the portion is this block's to work on. If two processes ever both think so, only time is lost."""
        path = self.root / "claims" / f"{key}.{portion}"
        with try_lock(path) as is_mine:
            try:
                yield is_mine
            finally:
                if is_mine:
                    with suppress(OSError):
                        path.unlink()

    def claimed(self) -> dict[str, str]:
        """By key, a portion of each cell that a living process works on."""
        found: dict[str, str] = {}
        for path in (self.root / "claims").glob("*.*"):
            with suppress(OSError):  # in a folder that this user cannot write to, a lock cannot be tried
                found |= {path.stem: path.suffix[1:]} if is_locked(path) else {}
        return found


def read_manifest(path: Path) -> Manifest:
    """From its file, or the latest in a folder of results."""
    if path.is_dir():
        if not (manifests := Store(path).manifests()):
            raise UsageError(f"{path} holds no record of a run. Name a file in the manifests/ of a run's folder.")
        return manifests[-1]
    try:
        return _read(path, *_MANIFEST_FIELDS)
    except (FileNotFoundError, _Damaged):
        raise UsageError(f"{path} is no whole record of a run. Name a file in a run's manifests/ folder.") from None


class _Damaged(UsageError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is damaged. Repeat the run that wrote it, or delete it.")


def _encode(fields: dict[str, Any]) -> bytes:
    return json.dumps({"format": FORMAT, **fields}, allow_nan=False).encode()


def _read(path: Path, *required: str) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
        version = int(fields.pop("format"))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise _Damaged(path) from None
    if version > FORMAT:
        raise UsageError(f"{path} was written by a newer robench. Upgrade to read it.")
    if not fields.keys() >= set(required):
        raise _Damaged(path)
    if version == 1 and "cell" in fields:
        cell = fields["cell"] = fields["cell"] | (_CELL_OF_FORMAT_1 | fields["cell"])
        if cell["status"] == "done":
            cell["metrics"]["drop"] = cell["clean"] - cell["robust"]
    return fields

"""Content hashes, the cache folder, and writes that a crash cannot leave half done."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from platformdirs import user_cache_path

from robench.errors import full_disk


def cache_dir() -> Path:
    return Path(os.environ.get("ROBENCH_CACHE") or user_cache_path("robench")).expanduser()


def digest(value: object) -> str:
    """A hash of bytes, or of anything that JSON can hold."""
    data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()
    return hashlib.sha256(data).hexdigest()[:32]


def path_digest(path: Path) -> str:
    """A hash of a file's bytes, or of the names and bytes of all files in a folder."""
    if path.is_dir():
        return digest({child.name: path_digest(child) for child in path.iterdir()})
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


@contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.stem[:32]}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except Exception as error:
        if full := full_disk(error):
            full.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes) -> None:
    with open_atomically(path) as file:
        file.write(data)

"""Fingerprints of code, so that an edit to a plugin makes its stored results stale."""

import ast
import inspect
import sys
from functools import cache, partial
from pathlib import Path

from robench.files import digest

# Other people's packages can lie beside a plugin, and are not part of it.
_SHARED_FOLDERS = ("site-packages", "dist-packages")


def source_digest(*things: object) -> str:
    """A hash of the files that define these functions or modules, and of the project files that they import."""
    modules = []
    for thing in things:
        while isinstance(thing, partial):
            thing = thing.func
        modules.append(thing.__name__ if inspect.ismodule(thing) else getattr(thing, "__module__", ""))
    return digest([_module_digest(name) for name in modules])


@cache  # Python imports a module once, so the code that runs is the code that was first seen.
def _module_digest(name: str) -> str:
    file = getattr(sys.modules.get(name), "__file__", None)
    if file is None or not file.endswith(".py"):
        return ""
    path = Path(file)
    root = path.parents[name.count(".") + (path.name == "__init__.py")]
    package = name.partition(".")[0] if root.name in _SHARED_FOLDERS else None
    sources: dict[Path, bytes] = {}
    waiting = [path]
    while waiting:
        if (path := waiting.pop()) not in sources:
            sources[path] = path.read_bytes()
            waiting += _imported_files(sources[path], path.parent, root, package)
    return digest(sorted(map(digest, sources.values())))


def _imported_files(source: bytes, folder: Path, root: Path, package: str | None) -> list[Path]:
    """The files under `root` that the source imports, at its top or inside a function."""
    stems: list[Path] = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            stems += [root.joinpath(*alias.name.split(".")) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = (root, folder, *folder.parents)[node.level].joinpath(*(node.module or "").split("."))
            stems += [base, *(base / alias.name for alias in node.names)]
    files = [file for stem in stems for file in (stem.with_suffix(".py"), stem / "__init__.py")]
    return [file for file in files if file.is_relative_to(root / (package or "")) and file.is_file()]

"""A new plugin's package, which works as it is written."""

import re
from importlib.util import find_spec
from pathlib import Path
from string import Template

from robench.errors import UsageError, suggest
from robench.files import write_atomically
from robench.plugins import Registry

_KINDS = ("defense", "attack")


def write_package(kind: str, name: str, out: Path | None = None, *, trained: bool = False) -> Path:
    if kind not in _KINDS:
        raise UsageError(f"A new plugin is a defense or an attack. {suggest(kind, _KINDS)}")
    if trained and kind != "defense":
        raise UsageError("Only a defense can be --trained.")
    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name):
        raise UsageError(
            f"'{name}' cannot name a package. Use lower-case letters, digits and hyphens, as in my-{kind}."
        )
    module = f"robench_{name.replace('-', '_')}"
    folder = out or Path(f"robench-{name}")
    if folder.exists() and (not folder.is_dir() or any(not each.name.startswith(".") for each in folder.iterdir())):
        raise UsageError(f"{folder} exists already. Name a new folder with --out.")
    if name in Registry().claims[f"{kind}s"] or find_spec(module):
        raise UsageError(f"The name '{name}' is taken by an installed plugin. Choose another.")
    files = {
        "pyproject.toml": "pyproject",
        "README.md": "readme",
        f"{module}.py": "trained" if trained else kind,
        f"test_{module}.py": "test",
    }
    for file, source in files.items():
        template = Template(Path(__file__).with_name(f"{source}.template").read_text())
        write_atomically(folder / file, template.substitute(name=name, kind=kind, module=module).encode())
    return folder

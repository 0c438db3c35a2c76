"""The plugin contract, and discovery that one broken plugin cannot spoil."""

import pkgutil
import sys
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

import pluggy

from robench.errors import UsageError, as_bad_input, describe, suggest
from robench.files import digest

KINDS = ("defenses", "attacks", "models", "datasets", "suites")

hookimpl = pluggy.HookimplMarker("robench")
_hookspec = pluggy.HookspecMarker("robench")


@dataclass(frozen=True)
class Entry:
    """A named defense, attack, model, dataset or suite."""

    name: str
    target: Any
    """The function, or "package.module:function" to import it on first use."""
    summary: str = ""
    note: str = ""
    """A caveat or credit, printed under every table that holds this entry."""
    reimplements: str = ""
    """For a defense that its authors did not write: their paper, as "Mao et al., 2023"."""


class _Hooks:
    @_hookspec
    def robench_defenses(self) -> Any:
        """Entries for `(model, *, options) -> model`, or for a loss marked with `finetune`."""

    @_hookspec
    def robench_attacks(self) -> Any:
        """Entries for `(objective, batch, budget, seeds, *, options) -> images`."""

    @_hookspec
    def robench_models(self) -> Any:
        """Entries for `(*, options) -> Embedder`."""

    @_hookspec
    def robench_datasets(self) -> Any:
        """Entries for `(*, options) -> Dataset`."""

    @_hookspec
    def robench_suites(self) -> Any:
        """Entries for `() -> path of a YAML file`."""


@dataclass(frozen=True)
class Claim:
    """An entry, and the plugin that offers it."""

    entry: Entry
    provider: str
    plugin: object

    def load(self) -> Any:
        target = self.entry.target
        with as_bad_input(f"'{self.entry.name}', from {self.provider}, does not load."):
            return pkgutil.resolve_name(target) if isinstance(target, str) else target


class Registry:
    """All that the installed plugins and the given plugin files offer."""

    def __init__(self, files: Iterable[Path] = ()) -> None:
        self.claims: dict[str, dict[str, list[Claim]]] = {kind: {} for kind in KINDS}
        self.broken: dict[str, str] = {}
        for point in entry_points(group="robench"):
            package = point.dist.name if point.dist else point.name
            if problem := self._add(package, point.load):
                self.broken[f"{package} ({point.value})"] = problem
        for file in dict.fromkeys(file.resolve() for file in files):
            if problem := self._add(str(file), partial(_run_file, file)):
                raise UsageError(f"The plugin {file} does not load. {problem}")

    def find(self, kind: str, name: str) -> Claim:
        claims = self.claims[kind].get(name, [])
        noun = kind.removesuffix("s")
        if not claims:
            broken = "".join(f" The plugin {who} is broken: {why}." for who, why in self.broken.items())
            raise UsageError(f"Unknown {noun} '{name}'. {suggest(name, self.claims[kind])}{broken}")
        if len(claims) > 1:
            providers = " and by ".join(claim.provider for claim in claims)
            raise UsageError(f"The {noun} '{name}' is claimed by {providers}. Rename or remove one.")
        return claims[0]

    def _add(self, provider: str, load: Callable[[], object]) -> str | None:
        """Register one plugin, or return why it is broken."""
        # A manager for each plugin: in a shared one, a hook that raises loses every plugin's result.
        manager = pluggy.PluginManager("robench")
        manager.add_hookspecs(_Hooks)
        try:
            with redirect_stdout(sys.stderr):
                plugin = load()
                manager.register(plugin, provider)
                manager.check_pending()  # a misspelt hook
                offers = [
                    (kind, entry)
                    for kind in KINDS
                    for entries in getattr(manager.hook, f"robench_{kind}")()
                    for entry in entries
                ]
        except (Exception, SystemExit) as error:
            return describe(error)
        if not offers:
            return "It offers nothing: mark its robench_* functions with @hookimpl"
        if not all(isinstance(entry, Entry) and isinstance(entry.name, str) for _, entry in offers):
            return "Its hooks must return lists of robench.Entry(name, target)"
        for kind, entry in offers:
            self.claims[kind].setdefault(entry.name, []).append(Claim(entry, provider, plugin))
        return None


def _run_file(path: Path) -> ModuleType:
    """Run a plugin file from its source: cached bytecode can miss an edit made within the same second."""
    source = path.read_bytes()
    # The name is new for each version of the file, so nothing that is remembered by name goes stale.
    module = ModuleType(f"robench_plugin_{digest([str(path), digest(source)])}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for the files beside it
    exec(compile(source, path, "exec"), vars(module))
    return module

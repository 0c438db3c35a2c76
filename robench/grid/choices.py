"""A model, defense, attack or dataset that a user named: found, with its options checked and filled in."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from robench import options
from robench.data.layouts import reader_for
from robench.data.splits import SPLITS
from robench.errors import UsageError, as_bad_input, suggest
from robench.files import digest
from robench.grid.settings import Suite, Template
from robench.models import vlm
from robench.models.openclip import check_name, load_open_clip
from robench.options import Spec, parse_specs
from robench.plugins import Claim, Registry
from robench.search.objective import edited_by
from robench.sources import source_digest
from robench.units import show_number


@dataclass(frozen=True)
class Choice:
    name: str
    function: Callable[..., Any]
    options: Mapping[str, Any]
    """Every option of `function`."""
    changed: Mapping[str, Any]
    """The options that differ from what the bare name would get."""
    note: str = ""
    code: str = ""
    """A hash of the plugin's source."""
    location: str = ""
    """Tells apart folders of the same name."""
    recipe: Mapping[str, Any] = field(default_factory=dict)
    """For a trained defense: the options of the training loop, or its checkpoint."""
    base: "Choice | None" = None
    """The defense that this one is put on top of."""
    attach: "Choice | None" = None
    """For a trained defense: what gives the model the layers that it trains in place of the tower."""
    answers: bool = False
    """Whether those include an answer head, which is trained on VQA's own questions."""
    spec: Spec | None = None
    """What the user wrote."""
    surrogate: "Choice | None" = None
    """The model that this attack queries in place of the one that is judged."""
    protocol: Mapping[str, Any] = field(default_factory=dict)
    """Those of the options that every dataset has which are set."""
    generates: bool = False
    """Whether this model writes captions and answers."""
    reimplements: str = ""

    @property
    def edits(self) -> frozenset[str]:
        """What this attack may change."""
        return edited_by(self.function)

    @property
    def layers(self) -> list["Choice"]:
        """This and those below it. Only the last can have weights."""
        return [self, *self.base.layers] if self.base else [self]

    @cached_property
    def label(self) -> str:
        changed = ",".join(f"{key}={_show(value)}" for key, value in options.plain(self.changed).items())
        return f"{self.name}:{changed}" if changed else self.name

    @property
    def needs_training(self) -> bool:
        recipe = self.layers[-1].recipe
        return bool(recipe) and "checkpoint" not in recipe

    @cached_property
    def all_options(self) -> dict[str, Any]:
        attached, base = self.attach.options if self.attach else {}, {"base": self.base.label} if self.base else {}
        return options.plain({**attached, **self.options, **self.recipe, **self.protocol, **base})

    @cached_property
    def identity(self) -> dict[str, Any]:
        return {"name": self.name, "code": self.code, "options": options.fingerprint(self.options)}

    @cached_property
    def inputs(self) -> str:
        """A hash of all its options, and of the files that they name."""
        attached = self.attach and self.attach.inputs
        return digest([self.identity["options"], options.fingerprint(self.recipe), attached])

    @cached_property
    def signature(self) -> str:
        return digest([self.name, self.code, self.attach and self.attach.code, self.inputs])

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments, **self.options)


def choose_model(spec: Spec, registry: Registry) -> Choice:
    if spec.name in registry.claims["models"]:
        choice = from_claim(spec, registry.find("models", spec.name), {})
        return replace(choice, generates=getattr(choice.function, "generates", False))
    if spec.name.startswith(vlm.PREFIX):
        load = partial(vlm.load_transformers, name := spec.name.removeprefix(vlm.PREFIX))
        return Choice(spec.name, load, *bind_changes(spec.name, load, {}, spec.options), generates=vlm.generates(name))
    check_name(spec.name)
    options.check_names(spec.name, spec.options, [])
    return Choice(spec.name, partial(load_open_clip, spec.name), {}, {})


def choose_dataset(spec: Spec, registry: Registry, suite: Suite, *, training: bool = False) -> Choice:
    preset = {} if training else suite.options.get(spec.name, {})
    choice = _find_dataset(spec.name, registry, training)
    own = options.option_names(choice.function)
    shared = [name for name in options.option_names(_protocol) if name not in own and not training]
    for layer in (preset, spec.options):
        options.check_names(spec.name, layer, [*own, *shared])
    if not choice.location:
        # The bare name must never mean training on the test images.
        given = {"split": "train" if training else None, "root": suite.data_root}
        preset = {name: value for name, value in given.items() if value and name in own} | preset
    (values, changed), (protocol, changed_protocol) = (
        bind_changes(spec.name, function, only(names, preset), only(names, spec.options))
        for function, names in ((choice.function, own), (_protocol, shared))
    )
    protocol = {name: value for name, value in protocol.items() if value}
    return replace(choice, options=values, changed=changed | changed_protocol, protocol=protocol)


def _protocol(
    *, template: Template | None = None, size: PositiveInt | None = None, resize: PositiveInt | None = None
) -> None:
    """The options that every dataset has."""


def _find_dataset(name: str, registry: Registry, training: bool) -> Choice:
    """With its options not yet filled in."""
    if name in registry.claims["datasets"]:
        claim = registry.find("datasets", name)
        function = _function_of(claim, name)
        # What --data-root would supply must not take the place of a folder that the user has named.
        if not ("root" in options.option_names(function) and Path(name).exists()):
            return Choice(name, function, {}, {}, claim.entry.note)
    # Not resolve(): a link is shown by its own name.
    path = Path(os.path.abspath(Path(name).expanduser()))  # noqa: PTH100
    if not (name and path.exists()):
        hint = suggest(name, registry.claims["datasets"])
        raise UsageError(f"The dataset '{name}' is neither a path nor a registered name. {hint}")
    shown = f"{path.parent.name}/{path.name}" if path.name.lower() in SPLITS or path.is_file() else path.name
    with as_bad_input(f"The dataset {shown} does not load."):
        return Choice(shown, reader_for(path, training), {}, {}, location=str(path))


def choose_attack(spec: Spec, registry: Registry, suite: Suite) -> Choice:
    claim, preset = registry.find("attacks", spec.name), dict(suite.options.get(spec.name, {}))
    given, function = dict(spec.options), claim.load()
    if not callable(function) or "surrogate" in options.option_names(function):
        return from_claim(spec, claim, preset)
    name = given.pop("surrogate", preset.pop("surrogate", None))
    choice = from_claim(Spec(spec.name, given), claim, preset)
    if name is None:
        return choice
    model, *others = parse_specs(name)
    if others:
        raise UsageError(f"{spec.name} takes one surrogate. Repeat --attack for each.")
    surrogate = choose_model(model, registry)
    return replace(choice, surrogate=surrogate, changed={**choice.changed, "surrogate": surrogate.label})


def from_claim(spec: Spec, claim: Claim, preset: Mapping[str, Any]) -> Choice:
    function = _function_of(claim, spec.name)
    values, changed = bind_changes(spec.name, function, preset, spec.options)
    return Choice(spec.name, function, values, changed, claim.entry.note, code_of(claim, function))


def _function_of(claim: Claim, name: str) -> Callable[..., Any]:
    if not callable(function := claim.load()):
        raise UsageError(f"'{name}', from {claim.provider}, is not a function.")
    return function


def only(names: list[str], values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key in names}


def bind_changes(
    owner: str, function: Callable[..., Any], preset: Mapping[str, Any], given: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """All options, and those among them that the user changed."""
    values = options.bind(owner, function, {**preset, **given})
    usual = options.defaults(owner, function, preset)
    return values, {key: value for key, value in values.items() if key not in usual or usual[key] != value}


def code_of(claim: Claim, function: Callable[..., Any]) -> str:
    # A function handed over directly may have been configured by the module that registers it.
    return source_digest(function) if isinstance(claim.entry.target, str) else source_digest(function, claim.plugin)


def _show(value: object) -> str:
    return show_number(value) if isinstance(value, float) else str(value)

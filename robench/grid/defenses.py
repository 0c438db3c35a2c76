"""A defense that a user named: trained from a recipe, loaded from a checkpoint, or put on top of another."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

from robench import options
from robench.checkpoints.reading import HUB, locate
from robench.errors import UsageError
from robench.grid.choices import Choice, bind_changes, code_of, from_claim, only
from robench.grid.settings import Suite, overlay
from robench.options import Spec, parse_specs
from robench.plugins import Claim, Registry
from robench.training.contract import Finetune
from robench.training.recipe import Recipe
from robench.units import parse_pixels


def choose_defense(spec: Spec, registry: Registry, suite: Suite) -> Choice:
    claim = registry.find("defenses", spec.name)
    return replace(_choose(spec, claim, registry, suite), reimplements=claim.entry.reimplements)


def _choose(spec: Spec, claim: Claim, registry: Registry, suite: Suite) -> Choice:
    target, preset = claim.load(), suite.options.get(spec.name, {})
    if isinstance(target, Finetune):
        choice = _from_checkpoint(spec, claim) if "checkpoint" in spec.options else _to_train(spec, claim, suite)
        return _with_layers(choice, spec, claim, suite) if target.attach else choice
    if "base" not in spec.options or "base" in options.option_names(target):
        return from_claim(spec, claim, preset)

    own = {key: value for key, value in spec.options.items() if key != "base"}
    bases = parse_specs(spec.options["base"])
    if len(bases) != 1:
        raise UsageError(f"{spec.name} goes on top of one defense. Repeat it for each base.")
    choice, base = from_claim(Spec(spec.name, own), claim, preset), choose_defense(bases[0], registry, suite)
    return replace(choice, base=base, changed={**choice.changed, "base": base.label})


def with_weights(defense: Choice, weights: Path) -> Choice:
    """The same defense under the same name, with what it would be trained to."""
    if defense.base:
        return replace(defense, base=with_weights(defense.base, weights))
    return replace(defense, recipe={"checkpoint": weights})


def _to_train(spec: Spec, claim: Claim, suite: Suite) -> Choice:
    target, preset = claim.load(), suite.options.get(spec.name, {})
    function, shared = target.make_loss, options.option_names(Recipe)
    own = options.option_names(function)
    known = [*own, *shared, *(options.option_names(target.attach) if target.attach else [])]
    options.check_names(spec.name, spec.options, [*known, "checkpoint"])
    options.check_names(spec.name, preset, known)
    for layer in (suite.training, preset, suite.vpt, spec.options):
        parse_pixels(layer.get("eps", 0), "The training epsilon")

    # A tower's learning rate would not move a prompt, so it must not be inherited.
    if "tune" in suite.training or "tune" in preset:
        raise UsageError(f"A suite sets 'tune' in its list of defenses, as {spec.name}:tune=vpt, and its lr in 'vpt'.")
    vpt = suite.vpt if spec.options.get("tune") == "vpt" else {}
    loop_preset = overlay(target.recipe, suite.training, only(shared, preset), vpt)
    if "epochs" in spec.options:
        loop_preset.pop("steps", None)
    values, changed = bind_changes(spec.name, function, only(own, preset), only(own, spec.options))
    recipe, changed_recipe = bind_changes(spec.name, Recipe, loop_preset, only(shared, spec.options))
    if recipe["tune"] != "vpt" and (idle := spec.options.keys() & {"prompt_tokens", "prompt_init"}):
        raise UsageError(f"{spec.name}:{min(idle)} needs tune=vpt.")
    code = code_of(claim, function)
    return Choice(spec.name, function, values, changed | changed_recipe, claim.entry.note, code, recipe=recipe)


def _with_layers(choice: Choice, spec: Spec, claim: Claim, suite: Suite) -> Choice:
    target = claim.load()
    if choice.recipe.get("tune") == "vpt" or "normalize" in choice.recipe:
        raise UsageError(f"{spec.name} trains layers of its own, and leaves the vision tower as it is.")
    names = options.option_names(target.attach)
    given = only(names, suite.options.get(spec.name, {})), only(names, spec.options)
    values, changed = bind_changes(spec.name, target.attach, *given) if choice.needs_training else ({}, {})
    attach = Choice(spec.name, target.attach, values, changed, code=code_of(claim, target.attach))
    return replace(choice, attach=attach, answers=target.answers, changed={**changed, **choice.changed})


def _checkpoint_options(*, normalize: Literal["model", "imagenet"] = "model") -> None:
    """What a file does not say about its weights."""


def _from_checkpoint(spec: Spec, claim: Claim) -> Choice:
    given = dict(spec.options)
    source: str | Path = str(given.pop("checkpoint") or "")
    if unused := [key for key in given if key not in options.option_names(_checkpoint_options)]:
        raise UsageError(f"{spec.name} is not trained when it has a checkpoint: remove '{unused[0]}'.")
    if not str(source).startswith(HUB):
        locate(source)
        source = Path(source).expanduser()
    recipe = {"checkpoint": source, **bind_changes(spec.name, _checkpoint_options, {}, given)[1]}
    return Choice(spec.name, claim.load().make_loss, {}, recipe, claim.entry.note, recipe=recipe)

"""A run's settings, from flags, a YAML grid, a suite and the defaults, in that order of precedence."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    NonNegativeInt,
    PlainValidator,
    PositiveInt,
    ValidationError,
)

from robench import progress
from robench.errors import UsageError, suggest
from robench.options import Spec, parse_specs
from robench.plugins import Registry
from robench.units import parse_number, parse_pixels
from robench.yamlfile import read_yaml

_DEFAULTS = Path(__file__).with_name("defaults.yaml")
DEMO = "demo"
LAUNCH = {"out", "devices", "shard", "slurm", "sbatch", "array"}
"""The settings that say only where a run is carried out."""


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | Path | int | float) else value


def _split_commas(value: Any) -> list[str]:
    return [part.strip() for item in _as_list(value) for part in str(item).split(",")]


def _suite_names(value: Any) -> list[str]:
    specs = parse_specs(value)
    if any(spec.options for spec in specs):
        raise UsageError("A suite takes no options. Override it with flags, or stack another suite on it.")
    return [spec.name for spec in specs]


def _has_slot(template: str) -> str:
    if "{}" not in template:
        raise UsageError(f"The template '{template}' has no {{}} for the class's name.")
    return template


def _part(value: object) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", str(value))
    if not match or int(match[2]) < max(1, int(match[1])):
        raise UsageError(f"--shard takes a part and the number of parts, such as 2/8. It got '{value}'.")
    return int(match[1]), int(match[2])


def _as_pairs(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return _as_list(value)
    if isinstance(time := value.get("time"), int):  # YAML reads 4:00:00 as 14400
        raise UsageError(f"Put sbatch's time in quotes, as '4:00:00' or '240'. It was read as {time}.")
    return [
        name if each is True else f"{name}={'' if each is None or each is False else each}"
        for name, each in value.items()
    ]


def _lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


_Specs = Annotated[list[Spec], PlainValidator(parse_specs)]
Template = Annotated[str, AfterValidator(_has_slot)]
_Name = Annotated[str, BeforeValidator(str)]
_UserPath = Annotated[Path, AfterValidator(Path.expanduser)]


class Settings(BaseModel):
    """The keys of a grid file, which are also the flags of `robench run`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    suite: Annotated[list[str], BeforeValidator(_suite_names)] = []
    model: _Specs = []
    defense: _Specs = []
    attack: _Specs = []
    dataset: _Specs = []
    view: Annotated[list[Literal["original", "augmented"]], BeforeValidator(_split_commas)] = ["original"]
    train_dataset: _Specs = []
    data_root: _UserPath | None = None
    skip_unreadable: bool = False
    eps: Annotated[list[str], BeforeValidator(_split_commas)] = []
    norm: Annotated[Literal["linf", "l2"], BeforeValidator(_lower)] = "linf"
    words: Annotated[list[str], BeforeValidator(_split_commas)] = []
    class_name: Literal["protected", "typos"] = "protected"
    masked_lm: _Name = ""
    sentence_encoder: _Name = ""
    gallery: Annotated[list[Literal["clean", "attacked"]], BeforeValidator(_split_commas)] = ["clean"]
    n: PositiveInt | None = None
    template: Annotated[list[Template], BeforeValidator(_as_list)] = []
    seed: Annotated[list[int], BeforeValidator(_split_commas)] = [0]
    unaware: bool = False
    examples: NonNegativeInt | Literal["all"] | None = None
    batch_size: PositiveInt | None = None
    device: str | None = None
    precision: Literal["fp16", "fp32", "fp64"] | None = None
    compile: bool | None = None
    plugin: Annotated[list[_UserPath], BeforeValidator(_as_list)] = []
    out: _UserPath = Path("runs")
    devices: Annotated[list[str], BeforeValidator(_split_commas)] = []
    shard: Annotated[tuple[int, int] | None, BeforeValidator(_part)] = None
    slurm: bool = False
    sbatch: Annotated[list[str], BeforeValidator(_as_pairs)] = []
    array: PositiveInt = 16

    def epsilons(self) -> list[float]:
        values = [parse_pixels(eps, "Epsilon") if self.norm == "linf" else parse_number(eps) for eps in self.eps]
        if min(values) < 0:
            raise UsageError("Epsilon cannot be negative.")
        return list(dict.fromkeys(values))

    def language_models(self) -> dict[str, str]:
        return {"masked_lm": self.masked_lm, "sentence_encoder": self.sentence_encoder}


class Suite(Settings):
    """A protocol: settings, and the options that defenses and attacks start from."""

    training: dict[str, Any] = {}
    """For every trained defense."""
    vpt: dict[str, Any] = {}
    """On top of those and of `options`, for a defense with tune=vpt."""
    options: dict[str, dict[str, Any]] = {}
    """By the name of a defense, an attack or a dataset."""


def read_settings(grid: str | Path | None, flags: Mapping[str, Any]) -> Settings:
    layers = [_read_yaml(Path(grid), Settings)] if grid else []
    return _merge(Settings, *layers, _validate(Settings, flags, "The settings"))


def complete(settings: Settings, registry: Registry) -> list[Suite]:
    """The full settings of each model and seed in the run."""
    defaults, suites = _read_yaml(_DEFAULTS, Suite), [_read_suite(name, registry) for name in settings.suite]
    if any(layer.model or layer.dataset for layer in (*suites, settings)):
        models = _merge(Suite, defaults, *suites, settings).model
    else:
        models = [Spec(DEMO)]
        progress.say(
            "No model or dataset is named, so this is the demo suite. For the real thing:\n"
            "  robench run --model ViT-B-32/openai --dataset PATH/test --train-dataset PATH/train "
            "--defense DEFENSE --attack ATTACK"
        )
    completed = []
    for model in models:
        # A model with a suite of its own name, as the demo has, needs that suite's epsilon and learning rate.
        own = [model.name] if model.name in registry.claims["suites"] and model.name not in settings.suite else []
        full = _merge(Suite, defaults, *(_read_suite(name, registry) for name in own), *suites, settings)
        update = {"model": [model], "suite": [*own, *settings.suite]}
        completed += [full.model_copy(update=update | {"seed": [seed]}) for seed in dict.fromkeys(full.seed)]
    return completed


def overlay(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Options from several sources, the later winning."""
    merged: dict[str, Any] = {}
    for layer in layers:
        if "epochs" in layer:
            merged.pop("steps", None)  # they would win over it
        merged |= layer
    return merged


def _read_suite(name: str, registry: Registry) -> Suite:
    is_file = name.lower().endswith((".yaml", ".yml"))
    suite = _read_yaml(Path(name if is_file else registry.find("suites", name).load()()), Suite)
    if misplaced := suite.model_fields_set & {"suite", "plugin", *LAUNCH}:
        raise UsageError(f"The suite {name} cannot set '{min(misplaced)}'. Give it as a flag or in a grid.")
    return suite


def _merge(kind: type[Any], *layers: Settings) -> Any:
    merged: dict[str, Any] = {}
    for layer in layers:
        given = {key: getattr(layer, key) for key in layer.model_fields_set}
        # An epsilon means nothing in another norm: 1/255 in L2 would make any model look robust.
        if kind is Suite and given.get("norm", merged.get("norm", "linf")) != merged.get("norm", "linf"):
            merged.pop("eps", None)
        for key in given.keys() & {"training", "vpt"}:
            given[key] = overlay(merged.get(key, {}), given[key])
        if "options" in given:
            old = merged.get("options", {})
            given["options"] = old | {name: overlay(old.get(name, {}), new) for name, new in given["options"].items()}
        merged |= given
    return kind.model_construct(**merged)


def _validate(kind: type[Settings], values: Mapping[str, Any], source: str) -> Any:
    values = {str(key).replace("-", "_"): value for key, value in values.items()}
    for key in values:
        if key not in kind.model_fields:
            raise UsageError(f"{source}: unknown key '{key}'. {suggest(key, kind.model_fields)}")
        if isinstance(values[key], list | tuple) and not values[key]:
            raise UsageError(f"{source}: '{key}' is an empty list.")
    try:
        return kind.model_validate({key: value for key, value in values.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        raise UsageError(f"{source}: {problem['loc'][0]} cannot be {problem['input']!r}. {problem['msg']}.") from None


def _read_yaml(path: Path, kind: type[Settings]) -> Any:
    values = read_yaml(path)
    if not isinstance(values, dict):
        raise UsageError(f"{path} must hold `key: value` lines, with the names of `robench run`'s flags.")
    return _validate(kind, values, str(path))

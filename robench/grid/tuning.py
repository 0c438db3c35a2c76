"""Search a trained defense's options with Optuna, on a fraction of the training set."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from robench import progress
from robench.errors import CellError, UsageError
from robench.files import cache_dir, digest, write_atomically
from robench.grid.choices import Choice
from robench.grid.defended import Defended, load_model
from robench.grid.defenses import choose_defense
from robench.grid.plan import Job
from robench.grid.trained import recipe_of, train, training_key
from robench.locks import making
from robench.options import Spec
from robench.plugins import Registry
from robench.training.resume import Saver
from robench.training.validation import merit, split
from robench.units import parse_number

try:
    import optuna
    from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
except ImportError:
    raise UsageError("Tuning needs Optuna: pip install 'robench[tune]'") from None

# These decide how a trial is scored, so trials that differed in them could not be compared.
_FIXED = ("eps", "validation", "checkpoint")
_MOST_HELD_OUT = 1000


def tune_options(job: Job, search: Mapping[str, Any], trials: int, fraction: float) -> list[dict[str, Any]]:
    """A row for each trial, the best first."""
    (defense,), spec, seed = job.defenses, job.settings.defense[0], job.seed
    registry, recipe = Registry(job.settings.plugin), recipe_of(defense, job)

    def choose(values: Mapping[str, Any]) -> Choice:
        return choose_defense(Spec(spec.name, {**spec.options, **values}), registry, job.settings)

    search = search or {"lr": f"{recipe.lr / 10}..{recipe.lr * 10}"}
    space = {name: _distribution(name, values, choose) for name, values in search.items()}
    assert job.train_data is not None
    whole = job.train_data.lessons
    count = min(_MOST_HELD_OUT, len(whole.samples) // 10) if recipe.validation is None else recipe.validation
    if not count:
        raise UsageError("Trials are scored on held-out images, and there are none. Set the option 'validation'.")
    rest, held_out = split(whole, count, seed)
    part = replace(rest, samples=rest.take(math.ceil(fraction * len(rest.samples)), f"{seed}/tuning"))
    progress.say(f"Each trial trains on {len(part.samples):,} images, and is scored on {len(held_out):,} others.")

    def score(plain: Defended, choice: Choice) -> dict[str, Any]:
        """Only scores are kept. With them and the seed, a search that was stopped retraces its steps."""
        path = cache_dir() / "tuned" / f"{digest([training_key(plain.base, choice, job), fraction, count])}.json"
        with making(path, choice.label):
            if not path.exists():
                try:
                    scores = train(plain.model, choice, job, part, held_out, path)[1]["validation"]
                    result = {
                        "merit": merit(scores),
                        "clean": scores["clean"],
                        "robust": scores["robust"],
                        "reason": None,
                    }
                except CellError as error:
                    result = {"merit": None, "clean": None, "robust": None, "reason": str(error)}
                write_atomically(path, json.dumps(result).encode())
                Saver(path).discard()
        return json.loads(path.read_bytes())

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed % 2**32))
    plain, rows = load_model(job), []
    with progress.Bar("trials", trials) as bar:
        for number in range(1, trials + 1):
            trial = study.ask(space)
            values = {key: float(f"{x:.3g}") if isinstance(x, float) else x for key, x in trial.params.items()}
            choice = choose(values)
            progress.say(f"Trial {number} of {trials}: {choice.label}")
            result = score(plain, choice)
            study.tell(trial, result["merit"] or 0)  # so that the search keeps away from what collapses
            chosen = {name: choice.all_options[name] for name in space}
            rows.append({"trial": number, "defense": choice.label, **result, "options": chosen})
            bar.advance(1)
    if all(row["merit"] is None for row in rows):
        raise CellError(f"Every trial failed. The last: {rows[-1]['reason']}")
    return sorted(rows, key=lambda row: -1 if row["merit"] is None else row["merit"], reverse=True)


def _distribution(name: str, values: Any, choose: Callable[[Mapping[str, Any]], Choice]) -> BaseDistribution:
    """From "LOW..HIGH", "a,b,c" or a list. `choose` checks each value as the option's."""
    if name in _FIXED:
        raise UsageError(f"'{name}' cannot be searched: trials that differ in it do not compare.")
    if isinstance(values, str) and ".." in values:
        ends = values.split("..")
        for end in ends:
            choose({name: end})
        numbers = [parse_number(end) for end in ends]
        if len(numbers) != 2 or numbers[0] >= numbers[1]:
            raise UsageError(f"{name}={values} is not a range such as 1e-6..1e-4.")
        low, high = numbers
        if isinstance(choose({name: ends[0]}).all_options[name], int):
            return IntDistribution(int(low), int(high))
        return FloatDistribution(low, high, log=low > 0)
    items = [str(item).strip() for item in (values if isinstance(values, list | tuple) else str(values).split(","))]
    for item in items or [""]:
        choose({name: item})
    return CategoricalDistribution(items)

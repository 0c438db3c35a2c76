"""The cache of trained weights."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from robench import progress
from robench.checkpoints import load_attached, load_checkpoint, save_checkpoint
from robench.data import Sample
from robench.data.dataset import Lessons
from robench.errors import CellError, UsageError
from robench.files import cache_dir, digest
from robench.grid.choices import Choice
from robench.grid.plan import Job
from robench.locks import making
from robench.models import Embedder
from robench.sources import source_digest
from robench.training.loop import fit
from robench.training.recipe import Recipe
from robench.training.resume import Saver
from robench.training.team import Team
from robench.training.validation import hold_out

_ALONE = Team()


def trained_weights(model: Embedder, base: str, defense: Choice, job: Job, team: Team = _ALONE) -> Path:
    """The cached checkpoint of a defense, trained now if there is none. `base` is the model's hash."""
    path = team.share(lambda: cached_weights(training_key(base, defense, job)))
    if team.share(lambda: _is_cached(path, model, defense)):
        return path
    with making(path, defense.label) if team.leads else nullcontext():
        if not team.share(lambda: _is_cached(path, model, defense)):
            _train_and_keep(model, defense, job, path, team)
    return path


def _train_and_keep(model: Embedder, defense: Choice, job: Job, path: Path, team: Team) -> None:
    data, seed, recipe = job.train_data, job.seed, recipe_of(defense, job)
    assert data is not None  # planning has checked
    if team.leads and path.exists():
        progress.say(f"The cached weights of {defense.label} are damaged.")
    dataset, held_out = hold_out(data.lessons, recipe, seed)
    progress.say(
        f"Training {defense.label} on {data.choice.label} for {recipe.count_steps(len(dataset.samples))} steps."
    )
    tuned, facts = train(model, defense, job, dataset, held_out, path, team)
    about = {
        "model": job.model.label,
        "defense": defense.name,
        "options": defense.all_options,
        "dataset": data.choice.label,
        "seed": seed,
        "attached": bool(defense.attach),
    }

    def keep() -> None:
        save_checkpoint(path, tuned, about | facts, attached=bool(defense.attach))
        Saver(path).discard()

    team.share(keep)


def train(
    model: Embedder,
    defense: Choice,
    job: Job,
    dataset: Lessons,
    held_out: Sequence[Sample],
    path: Path,
    team: Team = _ALONE,
) -> tuple[Embedder, dict[str, Any]]:
    """Run the loop, with its state and metrics beside `path`."""
    saver = Saver(path)
    team.share(lambda: path.parent.mkdir(parents=True, exist_ok=True))  # before the work, in case it cannot be made
    try:
        return fit(model, defense, recipe_of(defense, job), dataset, held_out, job.seed, saver, team, defense.attach)
    except CellError:
        saver.discard()  # going on from there would end the same way
        raise


def cached_weights(key: str) -> Path:
    return cache_dir() / "trained" / f"{key}.safetensors"


def training_key(base: str, defense: Choice, job: Job) -> str:
    """A hash of all that shapes a defense's weights."""
    assert job.train_data is not None
    recipe = vars(recipe_of(defense, job))
    identities = [each.identity for each in (defense, defense.attach) if each]
    return digest([base, identities, recipe, job.train_data.fingerprint, job.seed, source_digest(fit)])


def with_checkpoint(source: str | Path, model: Embedder, defense: Choice) -> tuple[Embedder, dict[str, Any]]:
    """A copy of `model` with the defense's weights, and their recipe."""
    model = model.clone()
    if defense.attach:
        return load_attached(source, model, defense.attach.function)
    return model, load_checkpoint(source, model)


def recipe_of(defense: Choice, job: Job) -> Recipe:
    return Recipe(**defense.recipe).on(job.device)


def _is_cached(path: Path, model: Embedder, defense: Choice) -> bool:
    if not path.exists():
        return False
    try:
        with_checkpoint(path, model, defense)
    except UsageError:
        return False
    return True

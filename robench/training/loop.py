"""Fine-tune a model's vision tower, a prompt for it, or layers attached to it, on a defense's loss."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from robench import progress, rehearsal
from robench.data import Dataset, Sample
from robench.data.dataset import Lessons
from robench.data.images import ImageLoader
from robench.errors import CellError, NotApplicable
from robench.models import Embedder
from robench.models.attached import attach_to
from robench.models.embedder import add_token_prompt
from robench.models.fast import accelerate
from robench.models.precision import MixedTower, full_precision
from robench.rehearsal import abridged, standing_for
from robench.search.seeds import seeded
from robench.tasks.zeroshot import ZeroShot
from robench.training.augmentation import augment
from robench.training.contract import Attach, Backstage, Loss, Training
from robench.training.feed import ClassFeed, QuestionFeed
from robench.training.heads import HeadLosses
from robench.training.history import history_files, write_history
from robench.training.prompt import make_neutral
from robench.training.recipe import Recipe
from robench.training.resume import RunState, Saver
from robench.training.step import Stepper
from robench.training.team import Team
from robench.training.validation import Validation

AUTOCAST = {"fp16": torch.float16, "bf16": torch.bfloat16}


def fit(
    original: Embedder,
    make_loss: Callable[[Training], Loss],
    recipe: Recipe,
    dataset: Lessons,
    held_out: Sequence[Sample],
    seed: int,
    saver: Saver,
    team: Team,
    attach: Attach | None = None,
) -> tuple[Embedder, dict[str, Any]]:
    """A tuned copy of `original`, and the facts of its run. It stays in eval mode, so batch statistics do not move."""
    team.check_batch(recipe.batch_size)
    state = team.share(saver.load)
    with seeded(seed, next(original.tower.parameters()).device), torch.enable_grad(), full_precision():
        model, training = prepare(original, recipe, dataset, seed, team, state, attach)
        parameters = [each for each in model.parameters() if each.requires_grad]
        if recipe.tune == "vpt" and recipe.prompt_init == "neutral" and not state.step:
            make_neutral(parameters[0], training)
        stepper = Stepper(make_loss(training), training, parameters)
        run = _Run(training, stepper, Validation(training, held_out, recipe.count_steps(training.images)), state)
        try:
            run.finish(saver)
        except NotApplicable:
            raise
        except CellError as error:
            raise CellError(f"{error} The metrics are in {history_files(saver.weights)[0]}.") from None
        finally:
            if team.leads and not rehearsal.current():
                write_history(saver.weights, state.history)
    stepper.optimizer.zero_grad()
    return model.requires_grad_(False).float(), run.facts()


def prepare(
    original: Embedder,
    recipe: Recipe,
    dataset: Lessons,
    seed: int,
    team: Team,
    state: RunState,
    attach: Attach | None = None,
) -> tuple[Embedder, Training]:
    """The model to tune, and what its defense is given."""
    if recipe.precision == "fp64":
        original = copy.deepcopy(original).double()
    model, weight = original.clone(), next(original.tower.parameters())
    load = ImageLoader(model.resize, weight.device, weight.dtype)
    feed = ClassFeed(dataset, load, seed) if isinstance(dataset, Dataset) else QuestionFeed(dataset, load, seed)
    if attach:
        model = attach_to(model, attach, () if isinstance(dataset, Dataset) or model.token_width else feed.classes)
    else:
        tuned = add_token_prompt(model.tower, recipe.prompt_tokens) if recipe.tune == "vpt" else model.tower
        tuned.requires_grad_()
    example = feed.load(dataset.samples[:2])
    fast, frozen = (_on_fast_path(each, example, recipe) for each in (model, original))

    def task(model: Embedder, fast: Embedder) -> Any:
        if model.token_width or not isinstance(dataset, Dataset):
            return _NoClasses()
        # Captions that differ only past the model's context are the same text to it.
        return ZeroShot(model, feed.classes, dataset.templates, recipe.batch_size, may_tie=True).on(fast)

    backstage = Backstage(feed, team, state.found, heads=HeadLosses(model, feed) if model.token_width else None)
    tasks = task(model, fast), task(original, frozen)
    return model, Training(fast, frozen, original, *tasks, recipe, state.loss_state, backstage)


class _NoClasses:
    def __getattr__(self, name: str) -> NoReturn:
        raise NotApplicable("This defense needs zero-shot classes, and here there are only `training.losses`.")


def _on_fast_path(model: Embedder, example: Tensor, recipe: Recipe) -> Embedder:
    fast, dtype = accelerate(model, example), AUTOCAST.get(str(recipe.precision))
    return fast.with_tower(MixedTower(fast.tower, dtype)) if dtype else fast


class _Run:
    """The steps that are left, with their checks and saves."""

    def __init__(self, training: Training, stepper: Stepper, validation: Validation, state: RunState) -> None:
        self.training, self.stepper, self.validation, self.state = training, stepper, validation, state
        self.steps, self.team = validation.steps, training.backstage.team
        if state.step:
            _assign(stepper.parameters, state.weights)
            stepper.optimizer.load_state_dict(state.optimizer)
            stepper.scaler.load_state_dict(state.scaler)
            progress.say(f"Resuming after step {state.step} of {self.steps}.")
        else:
            state.history.append({"step": 0, "epoch": 0, "seconds": 0})

    def finish(self, saver: Saver) -> None:
        state, stepper, recipe = self.state, self.stepper, self.training.recipe
        if state.step == 0:
            with standing_for(1 + math.ceil(self.steps / self.validation.interval)):
                self._validate()
        batches = self.training.backstage.feed.steps(range(state.step, self.steps), recipe.batch_size, self.team)
        with progress.Bar("training", self.steps - state.step) as bar:
            started = time.perf_counter()
            for batch, seeds in abridged(batches, self.steps):
                if recipe.augment:
                    batch = replace(batch, images=augment(batch.images, seeds.fork("augment"))[:, 0])
                lr = recipe.learning_rate(state.step, self.steps)
                torch.manual_seed(seeds.fork("global").values[0])  # for a loss that draws from torch's own generator
                loss, norm = stepper.step(batch, seeds, lr)
                state.attacked |= stepper.attacked
                self._note(time.perf_counter() - started, lr=lr, loss=loss, gradient_norm=norm)
                self._validate()
                if self.team.leads and saver.is_due:
                    state.weights = [each.detach() for each in stepper.parameters]
                    state.optimizer, state.scaler = stepper.optimizer.state_dict(), stepper.scaler.state_dict()
                    saver.save(state)
                bar.advance(1)
                started = time.perf_counter()
        if not any(row.get("gradient_norm") for row in state.history):
            raise CellError("Training taught the model nothing: the loss has no gradient.")
        if state.best_weights:
            _assign(stepper.parameters, state.best_weights)

    def facts(self) -> dict[str, Any]:
        state, last = self.state, self.state.history[-1]
        chosen = state.history[state.best_step or -1]
        scores = {name: chosen[name] for name in ("clean", "robust") if name in chosen}
        return {
            "images": self.training.images,
            "steps": self.steps,
            "selected_step": chosen["step"],
            "validation": {"images": len(self.validation.samples), **scores},
            "seconds_per_epoch": round(last["seconds"] / last["epoch"], 3),
            "device": self.stepper.parameters[0].device.type,
            "processes": self.team.size,
            "precision": self.training.recipe.precision,
            "attacked": state.attacked,
            "found": state.found,
        }

    def _note(self, seconds: float, **metrics: float) -> None:
        state = self.state
        state.step += 1
        epoch = state.step * self.training.recipe.batch_size / self.training.images
        state.history.append({"step": state.step, "epoch": epoch, "seconds": state.history[-1]["seconds"] + seconds})
        state.history[-1] |= metrics

    def _validate(self) -> None:
        state, row, recipe = self.state, self.state.history[-1], self.training.recipe
        if not self.validation.is_due(state.step):
            return
        row |= self.validation.scores(state.step, min(self.stepper.micro_batch, recipe.batch_size))
        progress.say(f"Step {state.step}: held-out clean {row['clean']:.1%}, robust {row['robust']:.1%}")
        checks = [each for each in state.history if "clean" in each]
        self.validation.check_alive([check["clean"] for check in checks], state.step)
        # The first check is of the undefended model, which must never be chosen.
        if recipe.select == "best" and checks[1:] and self.validation.is_among_best(checks[1:]):
            state.best_step = state.step
            state.best_weights = [each.detach().to("cpu", copy=True) for each in self.stepper.parameters]


@torch.no_grad()
def _assign(parameters: list[nn.Parameter], values: list[Tensor]) -> None:
    for parameter, value in zip(parameters, values, strict=True):
        parameter.copy_(value)

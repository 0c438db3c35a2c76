"""Time each defense's training beside a plain autocast loop on open_clip, in one run.

python benchmarks/training.py --model ViT-B-32/openai --dataset data/tiny-imagenet/train
"""

import copy
import tempfile
import time
from pathlib import Path
from statistics import median

import pandas as pd
import torch
import torch.nn.functional as F
from measure import Row, parser, peak_memory, print_rows
from torch import Tensor

from robench.data.images import ImageLoader
from robench.grid.defended import load_model
from robench.grid.plan import Job, plan
from robench.grid.settings import read_settings
from robench.grid.trained import recipe_of, train
from robench.tasks.zeroshot import ZeroShot
from robench.training.history import history_files
from robench.training.loop import AUTOCAST

WITH_PEER = ("tecoa", "pmg", "fare")


def our_loop(job: Job) -> list[float]:
    """The seconds of each step, decoding included."""
    assert job.train_data
    with tempfile.TemporaryDirectory() as folder:
        weights = Path(folder, "weights")
        train(load_model(job).model, job.defenses[0], job, job.train_data.dataset, [], weights)
        return pd.read_csv(history_files(weights)[0]).seconds.diff().tolist()[1:]


def plain_loop(job: Job) -> float:
    """The median seconds of a step. Its prompts are encoded and its images decoded beforehand."""
    (defense,), frozen, device = job.defenses, load_model(job).model, job.device
    recipe, data = recipe_of(defense, job), job.train_data
    assert data and recipe.steps
    samples = data.dataset.take(recipe.batch_size, 0)
    images = ImageLoader(frozen.resize, device, torch.float32)(samples)
    labels = torch.tensor([sample.label for sample in samples], device=device)
    head = frozen.logit_scale * ZeroShot(frozen, data.dataset.classes, data.templates, 1).head
    tower = copy.deepcopy(frozen.tower).requires_grad_()
    optimizer = torch.optim.AdamW(tower.parameters(), recipe.lr)
    scaler = torch.amp.GradScaler(device.type, enabled=recipe.precision == "fp16")

    def log_p(embeddings: Tensor) -> Tensor:
        return (F.normalize(embeddings, dim=1) @ head.T).log_softmax(1)

    def harm(embeddings: Tensor, target: Tensor | None) -> Tensor:
        return F.nll_loss(log_p(embeddings), labels) if target is None else (embeddings - target).square().sum(1).mean()

    seconds, dtype = [], AUTOCAST.get(str(recipe.precision))
    for _ in range(recipe.steps):
        started = time.perf_counter()
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            target = frozen.tower(images) if defense.name == "fare" else None
            x = (images + recipe.eps * (2 * torch.rand_like(images) - 1)).clamp(0, 1)
            for _ in range(defense.options["attack_steps"]):
                (gradient,) = torch.autograd.grad(harm(tower(x.requires_grad_()), target), x)
                x = (x.detach() + recipe.eps * gradient.sign()).clamp(images - recipe.eps, images + recipe.eps)
                x = x.clamp(0, 1)
            loss = harm(embeddings := tower(x), target)
            for guide in (frozen.tower(x), tower(images)) if defense.name == "pmg" else ():
                loss = loss + F.kl_div(log_p(embeddings), log_p(guide), log_target=True, reduction="batchmean")
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        loss.item()  # waits for the device
        seconds.append(time.perf_counter() - started)
    return median(seconds[1:])


def compare(job: Job) -> Row:
    (defense,), steps = job.defenses, our_loop(job)
    size, warm, memory = defense.recipe["batch_size"], median(steps[1:]), peak_memory(job.device)
    theirs = plain_loop(job) if defense.name in WITH_PEER else None
    name = f"A step of `{defense.name}`, {job.model.label}, batch {size}"
    result = " / ".join(f"{size / each:.1f}" for each in (warm, theirs) if each) + " images/s"
    peer = "a plain autocast loop" if theirs else ""
    return Row(name, steps[0], warm, peer, theirs, result, memory=memory, per_second=size / warm)


def main() -> None:
    arguments = parser(__doc__, "--model", "--dataset", "--suite", "--device")
    arguments.add_argument("--defense", action="append", help="default: all four")
    arguments.add_argument("--options", default="steps=10", help="for every defense; it must set steps to 2 or more")
    flags = vars(arguments.parse_args())
    defenses, options, as_json = flags.pop("defense") or [*WITH_PEER, "maxexp"], flags.pop("options"), flags.pop("json")
    specs = [f"{defense}{',' if ':' in defense else ':'}{options}" for defense in defenses]
    given = [read_settings(None, flags | {"defense": spec, "train_dataset": flags["dataset"]}) for spec in specs]
    print_rows((compare(job) for each in given for job in plan(each, evaluate=False)), as_json)


if __name__ == "__main__":
    main()

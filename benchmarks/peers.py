"""Time `aa` beside the AutoAttack library, and `pgd20` and `cw` beside torchattacks' PGD, on the same samples.

Each side is timed from decoded images to verdicts. For robench that includes its checks, the clean pass and the judge.
The peers have frozen weights and their best batch size, and torchattacks takes robench's step of epsilon/4.
"""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

import torch
import torch.nn.functional as F
import torchattacks
from measure import Row, operations_per_second, parser, peak_memory, print_rows, timed
from pyautoattack import AutoAttack
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from robench.data.images import ImageLoader
from robench.grid.bench import Bench
from robench.grid.evaluate import Evaluation
from robench.grid.loaded import Loaded
from robench.grid.plan import Cell, plan
from robench.grid.settings import read_settings
from robench.grid.store import Store
from robench.grid.subject import Subject
from robench.models import Embedder
from robench.models.fast import FastTower
from robench.tasks.classification import Classification
from robench.units import show_number

PEER_MODELS = {"fp32": "fp32", "autocast": "under autocast", "fast": "on robench's fast model"}


class Classifier(nn.Module):
    """The zero-shot classifier as the peers' users write it."""

    def __init__(self, model: Embedder, head: Tensor, *, autocast: bool = False) -> None:
        super().__init__()
        self.model, self.head, self.autocast = model, head, autocast

    def forward(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, enabled=self.autocast):
            embeddings = self.model.encode_image(images)
        return self.model.logit_scale * F.normalize(embeddings.float(), dim=-1) @ self.head.T


def autoattack(model: Classifier, images: Tensor, labels: Tensor, eps: float, batch_size: int) -> Tensor:
    attack = AutoAttack(model, eps=eps, seed=0, device=images.device)
    return attack.run_standard_evaluation(images, labels, batch_size=batch_size)[0]


def pgd(model: Classifier, images: Tensor, labels: Tensor, eps: float, batch_size: int) -> Tensor:
    torch.manual_seed(0)
    attack, attacked = torchattacks.PGD(model, eps=eps, alpha=eps / 4, steps=20), []
    for x, y in zip(images.split(batch_size), labels.split(batch_size), strict=True):
        attacked.append(attack(x, y))
        with torch.no_grad():
            model(x), model(attacked[-1])  # its users' clean and robust accuracy
    return torch.cat(attacked)


PEERS = {"aa": ("AutoAttack library", autoattack), "pgd20": ("torchattacks PGD", pgd), "cw": ("torchattacks PGD", pgd)}


def ours(cell: Cell, subject: Subject, load: ImageLoader) -> int:
    with tempfile.TemporaryDirectory() as folder:
        evaluation = Evaluation(cell, Bench(subject, cell.data, load), Store(Path(folder)))
        shards = [shard for portion in cell.portions for shard in evaluation.shards(portion)]
    return sum(record.robust for shard in shards for record in shard.records)


def gradient(function: Callable[[Tensor], Tensor], images: Tensor) -> None:
    leaf = images.clone().requires_grad_()
    function(leaf).sum().backward()


def best_batch_size(model: Classifier, images: Tensor) -> int:
    """The largest that is within 5% of the fastest, since a peer's own bookkeeping favours large ones."""
    usual = (128, 256, 512) if images.is_cuda else (16, 32) if images.shape[-1] > 64 else (64, 256, 1024)
    gradient(model, images[:2])  # the first backward pass loads kernels
    if len(sizes := {min(size, len(images)) for size in usual}) == 1:
        return sizes.pop()
    rates = {size: size / min(timed(partial(gradient, model, images[:size]))[0] for _ in range(2)) for size in sizes}
    return max(size for size, rate in rates.items() if rate > 0.95 * max(rates.values()))


def operations(tower: FastTower, image: Tensor, passes: Counter[bool]) -> int:
    """Of these many images, by whether they took a gradient."""
    with FlopCounterMode(display=False) as forward, torch.no_grad():
        tower.lean(image)
    return forward.get_total_flops() * (passes[False] + 2 * passes[True])  # the input's gradient costs a second pass


def compare(cell: Cell, subject: Subject, peer_model: str, repeats: int) -> Row:
    samples, device, tower = cell.data.samples, subject.device, subject.fast.tower
    load = ImageLoader(subject.model.resize, device, subject.dtype)
    bound, images = Bench(subject, cell.data, load).task, load(samples)
    assert isinstance(bound, Classification), "the peers attack classifiers alone"
    assert isinstance(tower, FastTower), "the fast path does not know this model"

    passes: Counter[bool] = Counter()
    cold, standing = timed(partial(ours, cell, subject, load))
    with tower.register_forward_pre_hook(lambda _, given: passes.update({given[0].requires_grad: len(given[0])})):
        warm = median(timed(partial(ours, cell, subject, load))[0] for _ in range(repeats))
    memory, limit = peak_memory(device), operations_per_second(device, tower.lean.tower.visual.proj.dtype)  # type: ignore[arg-type]
    share = operations(tower, images[:1], passes) / repeats / warm / limit

    task, (name, peer) = bound.zero_shot, PEERS[cell.attack.name]
    with torch.no_grad():
        clean = task.exact_logits(images)
    # A class that repeats an earlier one's name is never right, so any wrong label will do for it.
    pairs = zip(samples, clean.argmin(1).tolist(), strict=True)
    labels = torch.tensor([task.column_of_label.get(sample.label, wrong) for sample, wrong in pairs], device=device)
    model = subject.fast if peer_model == "fast" else subject.model
    classifier = Classifier(model, task.head, autocast=peer_model == "autocast")
    size = best_batch_size(classifier, images)
    runs = [timed(partial(peer, classifier, images, labels, cell.budget.eps, size)) for _ in range(repeats)]
    with torch.no_grad():
        theirs = int(((clean.argmax(1) == labels) & (task.exact_logits(runs[0][1]).argmax(1) == labels)).sum())
    job = (
        f"`{cell.attack.label}`, {cell.job.model.label}, {cell.defense.name}, {len(samples):,} of "
        f"{cell.data.choice.label}, {show_number(cell.budget.eps)}"
    )
    result = f"{standing / len(samples):.1%} / {theirs / len(samples):.1%}"
    is_as_strong = standing <= theirs + max(1, 0.003 * len(samples))
    peer_name, peer_seconds = f"{name}, {PEER_MODELS[peer_model]}, batch {size}", median(each for each, _ in runs)
    return Row(job, cold, warm, peer_name, peer_seconds, result, is_as_strong, memory, share)


def main() -> None:
    names = ("--model", "--defense", "--dataset", "--train-dataset", "--eps", "-n", "--batch-size", "--device")
    arguments = parser(__doc__, *names)
    arguments.add_argument("--attack", choices=PEERS, action="append", help="default: aa and pgd20")
    arguments.add_argument("--compile", action="store_true", default=None, help="compile from the first pass")
    arguments.add_argument("--peer-model", choices=PEER_MODELS, default="fp32")
    arguments.add_argument("--repeats", type=int, default=1, help="warm runs of each side, for a median")
    flags = vars(arguments.parse_args())
    peer_model, repeats, as_json = flags.pop("peer_model"), flags.pop("repeats"), flags.pop("json")

    def rows() -> Iterator[Row]:
        loaded = Loaded()
        for job in plan(read_settings(None, flags | {"attack": flags["attack"] or ["aa", "pgd20"]})):
            for cell in job.cells():
                yield compare(cell, loaded.defense(cell), peer_model, repeats)

    print_rows(rows(), as_json)


if __name__ == "__main__":
    main()

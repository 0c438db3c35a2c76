"""Time every job that has a speed target beside its peer, on the GPU if there is one.

python benchmarks/targets.py --data FOLDER [--textattack PYTHON]

FOLDER has cifar10/test, tiny-imagenet/train and imagenet/val as class folders, and flickr8k. Each job has a process of
its own. Its exit status is 1 if a job fails or is weaker than its peer. A slow one is only marked.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from measure import HEADER, Row, line, print_header


class Target(NamedTuple):
    script: str
    arguments: list[str]
    ratio: float | None = None
    per_second: float | None = None


def gpu_targets(data: Path, robust: str, *, on_demo: bool) -> list[Target]:
    def real(*arguments: object) -> list[str]:
        return [] if on_demo else list(map(str, arguments))

    def size(n: int) -> list[str]:
        return ["-n", str(4 if on_demo else n)]

    train = data / "tiny-imagenet/train"
    undefended = ["--compile", *real("--dataset", data / "imagenet/val")]
    defended = [*undefended, "--defense", robust, *real("--train-dataset", train)]
    training = real("--model", "ViT-B-32/openai", "--dataset", train)
    steps, pgd = f"steps={2 if on_demo else 10}", ["--attack", "pgd20", "--repeats", "3", *size(1000)]
    return [
        Target("peers", [*defended, "--attack", "aa", *size(200)], 12),
        Target("peers", [*defended, "--attack", "aa", *size(200), "--peer-model", "fast"], 2),
        Target("peers", [*undefended, "--attack", "aa", *size(1000)], 30),
        Target("peers", [*defended, *pgd, "--attack", "cw"], 15),
        Target("peers", [*defended, *pgd, "--peer-model", "autocast"], 4),
        Target("training", [*training, "--options", steps, "--defense=tecoa", "--defense=pmg", "--defense=fare"], 2),
        Target("training", [*training, "--options", f"{steps},augmentations=20", "--defense=maxexp"], per_second=100),
        Target("words", [*(real("--dataset", data / "flickr8k") or ["--suite", "demo-retrieval"]), *size(100)], 20),
    ]


def cpu_targets(data: Path) -> list[Target]:
    """One sample that stands costs `aa` 18 minutes on ViT-B/32, so the robust model is the demo's."""
    return [
        Target("peers", ["--defense", "tecoa", "--attack", "aa", "-n", "200"], 1.3),
        Target("peers", ["--dataset", str(data / "cifar10/test"), "--attack", "aa", "-n", "16"], 8),
        Target("peers", ["--defense", "tecoa", "--attack=pgd20", "--attack=cw", "-n", "1000", "--repeats", "5"], 1.5),
        Target("words", ["--dataset", str(data / "flickr8k"), "-n", "3"], 2),
    ]


def verdict(row: Row, target: Target) -> list[str]:
    if target.ratio:
        goal, is_met = f"{target.ratio:g}x", (row.ratio or 0) >= target.ratio
    else:
        goal, is_met = f"{target.per_second:g} images/s", (row.per_second or 0) >= (target.per_second or 0)
    return [goal, "weaker" if not row.is_as_strong else "met" if is_met else "missed"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument(
        "--robust", default="tecoa", help="the GPU's robust model, as a defense; it is trained if need be"
    )
    parser.add_argument("--textattack", metavar="PYTHON", help="an interpreter with the extra `textattack`")
    parser.add_argument("--on-demo", action="store_true", help="try the GPU's jobs on the demo, to see that they run")
    given = parser.parse_args()
    on_gpu = torch.cuda.is_available()
    targets = (
        gpu_targets(given.data, given.robust, on_demo=given.on_demo)
        if on_gpu or given.on_demo
        else cpu_targets(given.data)
    )

    hardware = torch.cuda.get_device_name() if on_gpu else "CPU"
    print(f"{hardware}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    print_header([*HEADER, "Target", ""])
    is_sound = True
    for target in targets:
        if not (python := given.textattack if target.script == "words" else sys.executable):
            print("\nThe word search was not timed: it needs --textattack.")
            continue
        command = [python, str(Path(__file__).with_name(f"{target.script}.py")), *target.arguments, "--json"]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        rows = [Row(**json.loads(text)) for text in done.stdout.splitlines() if text.startswith('{"job"')]
        for row in rows:
            print(line([*row.cells(), *verdict(row, target)]), flush=True)
        is_sound &= done.returncode == 0 and all(row.is_as_strong for row in rows)
    sys.exit(not is_sound)


if __name__ == "__main__":
    main()

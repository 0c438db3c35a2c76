"""Time what users call, and rank it by the time that is not spent in an attack.

python benchmarks/features.py --data FOLDER [--only WORD]

FOLDER is as for targets.py, with caltech101/test and vqav2. Each job runs through the Python API in this process,
whose imports are done, or else through the command line. Each has a new cache, apart from downloads.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import open_clip
from measure import line, print_header, timed

import robench
from robench import progress
from robench.files import cache_dir

BLUR = Path(__file__).parents[1] / "examples/blur/robench_blur.py"
ON_IMAGES = ("pgd20", "cw", "apgd")
ON_TEXTS = ("bert-attack", "bae", "textbugger", "gbda", "co-attack", "sga")


def jobs(data: Path, scratch: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    for suite in ("demo", "demo-retrieval", "demo-vqa"):
        for attack in (*ON_IMAGES, *ON_TEXTS, *["aa", "square"] * (suite == "demo")):
            yield f"{suite}, {attack}", {"suite": suite, "attack": attack, "class_name": "typos"}
    for defense in ("tecoa", "pmg", "fare", "maxexp", "geodefend", "ttc", "tta"):
        yield f"demo, {defense}, with any training", {"defense": defense}
    yield "demo, a third party's blur", {"defense": "blur", "plugin": BLUR}
    for n in (16, 3000):
        yield f"demo, {n:,} samples", {"dataset": "demo:split=train", "model": "demo", "n": n}

    short = {"attack": "pgd20:steps=5", "n": 8, "dataset": data / "caltech101/test"}
    for model in ("ViT-B-32/openai", "ViT-B-16/openai"):
        yield f"{model}, 8 samples", short | {"model": model}
    for architecture in ("ViT-L-14", "RN50", "convnext_base"):
        yield f"{architecture}, random weights, 2 samples", {"model": partial(random_model, architecture, scratch)}
    yield "ViT-B-32/openai, a third party's blur", short | {"defense": "blur", "plugin": BLUR}
    yield "ViT-B-32/openai, 1,000 classes", short | {"dataset": f"{data / 'imagenet/val'}:classes=imagenet"}
    for name in ("cat", "dog"):
        (scratch / "pets").mkdir(exist_ok=True)
        (scratch / "pets" / name).symlink_to(data / "cifar10/test" / name)
    yield "ViT-B-32/openai, 2 classes", short | {"dataset": scratch / "pets"}
    yield "ViT-B-32/openai, retrieval among 300", short | {"dataset": data / "flickr8k", "n": 4}
    yield "ViT-B-32/openai, VQA", short | {"dataset": data / "vqav2"}


def random_model(architecture: str, scratch: Path) -> str:
    from safetensors.torch import save_model

    (folder := scratch / architecture).mkdir()
    save_model(open_clip.create_model(architecture), str(folder / "open_clip_model.safetensors"))
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": open_clip.get_model_config(architecture)}))
    return f"local-dir:{folder}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--only", default="", help="the jobs whose names hold this")
    given, downloads, rows = parser.parse_args(), cache_dir() / "downloads", []
    downloads.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name, progress.silence():
        scratch, data = Path(name), given.data.absolute()
        robench.run(n=2, out=scratch / "runs")
        for number, (job, settings) in enumerate(jobs(data, scratch)):
            if given.only not in job:
                continue
            if callable(settings.get("model")):  # retrieval attacks every sample, however wrong the model is
                pairs = scratch / "pairs.csv"
                files = sorted((data / "flickr8k/images").iterdir())[:2]
                pairs.write_text("path,caption\n" + "".join(f"{file},photo {file.stem}\n" for file in files))
                settings = {"model": settings["model"](), "dataset": pairs, "attack": "pgd20:steps=2"}
            (cache := scratch / f"cache-{number}").mkdir()
            (cache / "downloads").symlink_to(downloads)
            os.environ["ROBENCH_CACHE"] = str(cache)
            seconds, cells = timed(partial(robench.run, **settings, out=scratch / "runs"))
            rows.append((job, seconds, cells.seconds.sum(), cells.status[0]))
            print(rows[-1], file=sys.stderr)
        for arguments in ("--help", "list", "report runs", "status runs", "run -n 16 --out new", "run -n 16 --out new"):
            if given.only in (job := f"`robench {arguments}`"):
                command = [sys.executable, "-m", "robench", *arguments.split()]
                seconds, _ = timed(partial(subprocess.run, command, cwd=scratch, capture_output=True, check=True))
                rows.append((job, seconds, 0.0, "done"))

    print_header(["Job", "Seconds", "In the attack", "Elsewhere"])
    for job, seconds, attack, status in sorted(rows, key=lambda row: row[2] - row[1]):
        print(
            line(
                [
                    job if status == "done" else f"{job} ({status})",
                    *(f"{x:.1f}" for x in (seconds, attack, seconds - attack)),
                ]
            )
        )


if __name__ == "__main__":
    main()

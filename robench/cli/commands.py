"""The commands and their flags. Each imports what it needs, so that --help and list start at once."""

import os
import sys
from importlib.metadata import version as installed_version
from json import dumps
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from robench.errors import UsageError, suggest
from robench.plugins import KINDS, Registry

app = typer.Typer(
    help="Adversarial robustness of vision-language models. Try: robench run --defense maxexp --attack aa",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Many = list[str] | None
Suite = Annotated[Many, Option(help="A protocol that supplies the defaults: a name or a YAML file. They stack.")]
TrainingSet = Annotated[Many, Option(help="The training set: a name, or a path to classes or captions.")]
Seed = Annotated[int | None, Option(help="Seeds the choice of samples, attacks and training. Default: 0.")]
BatchSize = Annotated[int | None, Option(help="Images in one pass of an attack.")]
Folder = Annotated[Path, Argument(help="A folder written by `run`.")]
Moved = Annotated[str | None, Option(help="Where the dataset is now, if it has moved.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON in place of tables.")]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:1... Default: a GPU if there is one.")]
DataRoot = Annotated[Path | None, Option(help="A folder with copies of named datasets, each under its name.")]
Skip = Annotated[bool | None, Option("--skip-unreadable", help="Leave out images that cannot be read. n shows it.")]
Plugins = Annotated[list[Path] | None, Option(help="A Python file to load as a plugin.", metavar="FILE.py")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"robench {installed_version('robench')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None: ...


@app.command()
def run(
    context: typer.Context,
    grid: Annotated[Path | None, Argument(help="A YAML file with these flags as its keys.")] = None,
    suite: Suite = None,
    model: Annotated[
        Many, Option(help="demo, ViT-B-32/openai, hf-hub:ID, local-dir:FOLDER or transformers:ID.")
    ] = None,
    defense: Annotated[Many, Option(help="NAME or NAME:option=value,... Default: none.")] = None,
    attack: Annotated[Many, Option(help="NAME or NAME:option=value,... Default: pgd20.")] = None,
    dataset: Annotated[Many, Option(help="A name, or a path to labelled images, captions or questions.")] = None,
    view: Annotated[Many, Option(help="original (the default), or augmented: cropped and jittered first.")] = None,
    train_dataset: Annotated[str | None, Option(help="What a defense with no checkpoint is trained on.")] = None,
    data_root: DataRoot = None,
    skip_unreadable: Skip = None,
    eps: Annotated[Many, Option(help="The budget, on pixels from 0 to 1. Default: 1/255.")] = None,
    norm: Annotated[str | None, Option(help="linf (the default) or l2.")] = None,
    words: Annotated[Many, Option(help="The words that a text attack may change: 2, or 30%. Default: 15%.")] = None,
    class_name: Annotated[
        str | None, Option(help="In prompts it is protected (the default), or open to typos.")
    ] = None,
    masked_lm: Annotated[
        str | None, Option(help="Proposes words: a Hugging Face id or a folder. Default: BERT.")
    ] = None,
    sentence_encoder: Annotated[str | None, Option(help="Measures similarity, likewise. Default: MiniLM.")] = None,
    gallery: Annotated[
        Many, Option(help="In retrieval, the other samples are clean (the default) or attacked.")
    ] = None,
    n: Annotated[int | None, Option("-n", help="Samples from each dataset. Default: all.")] = None,
    template: Annotated[Many, Option(help="A prompt with {} for the class. Repeat for an ensemble.")] = None,
    seed: Annotated[Many, Option(help="Seeds the choice of samples, attacks and training. Default: 0.")] = None,
    unaware: Annotated[
        bool | None, Option("--unaware", help="Give defenses that only tune the tower an unaware score too.")
    ] = None,
    examples: Annotated[
        str | None, Option(help="Save the attacked images of this many samples, or all. Default: 20 MB a cell.")
    ] = None,
    batch_size: BatchSize = None,
    device: Device = None,
    precision: Annotated[str | None, Option(help="fp16 (default on a GPU), fp32 (on a CPU) or fp64.")] = None,
    compile: Annotated[bool | None, Option(help="Use torch.compile. Default: in long jobs on a GPU.")] = None,
    plugin: Plugins = None,
    out: Annotated[Path | None, Option(help="Where results are kept. Default: runs.")] = None,
    json: AsJson = False,
    devices: Annotated[Many, Option(help="One worker on each: 0,1,2,3, or all, or cpu,cpu.")] = None,
    shard: Annotated[str | None, Option(help="Run one part of the grid, such as 2/8.", metavar="I/N")] = None,
    slurm: Annotated[bool | None, Option(help="Run as Slurm job arrays, and wait for them.")] = None,
    sbatch: Annotated[Many, Option(help="An option for those jobs, such as partition=gpu. It repeats.")] = None,
    array: Annotated[int | None, Option(help="The most tasks in an array. Default: 16.")] = None,
    replay: Annotated[Path | None, Option(help="Repeat a run from its manifest, or a folder's latest.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List the cells, what is cached, and the time.")] = False,
    estimate: Annotated[bool, Option(help="Whether a dry run loads the model to measure the time.")] = True,
) -> None:
    """Attack every combination of model, defense, dataset, attack and budget, and print the tables.

    Those flags repeat, or take a comma list. Finished work is kept, so the same command resumes.
    """
    from robench.api import run_cells
    from robench.grid.settings import read_settings
    from robench.tables import render
    from robench.tables.runs import plan_text

    _refuse_torchrun()
    settings = {name: value for name, value in context.params.items() if name != "json" and value not in ((), [])}
    cells = run_cells(**settings)
    if dry_run and json:
        print(dumps(cells, indent=2))
    elif dry_run:
        sys.stdout.write(plan_text(cells))
    elif json or not read_settings(grid, {"shard": shard}).shard:  # a part's tables would pass for the whole grid's
        sys.stdout.write(render(cells, "json" if json else "markdown"))
    if any(cell.get("status") == "failed" for cell in cells):
        raise typer.Exit(1)


@app.command()
def status(folder: Folder = Path("runs"), json: AsJson = False) -> None:
    """Show which cells are done, running, failed or pending, and why."""
    from robench import api
    from robench.tables.runs import status_text

    cells = api.status(folder)
    sys.stdout.write(dumps(cells, indent=2) + "\n" if json else status_text(cells))


@app.command()
def train(
    defense: Annotated[list[str], Option(help="NAME or NAME:option=value,...")],
    model: Annotated[Many, Option(help="The model to fine-tune.")] = None,
    dataset: TrainingSet = None,
    out: Annotated[Path | None, Option(help="The safetensors file to write. Default: in the cache.")] = None,
    data_root: DataRoot = None,
    skip_unreadable: Skip = None,
    suite: Suite = None,
    seed: Seed = None,
    device: Device = None,
    plugin: Plugins = None,
) -> None:
    """Fine-tune a defense and print the path of its weights, for DEFENSE:checkpoint=FILE.

    The same command resumes a run that was stopped. For several GPUs: torchrun --nproc-per-node 8 -m robench train ...
    """
    from robench import api, progress

    settings: dict[str, Any] = {"model": model, "suite": suite, "seed": seed, "device": device, "plugin": plugin}
    settings |= {"data_root": data_root, "skip_unreadable": skip_unreadable}
    weights = api.train(defense, dataset=dataset, out=out, **settings)
    if progress.LEADS:
        print(weights)


@app.command()
def tune(
    defense: Annotated[list[str], Option(help="NAME or NAME:option=value,...")],
    search: Annotated[Many, Option(help="OPTION=LOW..HIGH or OPTION=a,b,c. It repeats. Default: the lr.")] = None,
    trials: Annotated[int, Option(help="How many settings to try.")] = 25,
    fraction: Annotated[float, Option(help="The share of the training set that each trial trains on.")] = 0.1,
    model: Annotated[Many, Option(help="The model to fine-tune.")] = None,
    dataset: TrainingSet = None,
    data_root: DataRoot = None,
    skip_unreadable: Skip = None,
    suite: Suite = None,
    seed: Seed = None,
    device: Device = None,
    plugin: Plugins = None,
    json: AsJson = False,
) -> None:
    """Search a trained defense's options on held-out training images, and print the trials, the best first."""
    from robench import api
    from robench.tables.trials import trials_table

    _refuse_torchrun()
    pairs = [item.partition("=") for item in search or []]
    space = {name.strip().replace("-", "_"): values for name, _, values in pairs}
    if len(space) < len(pairs) or not all(space.values()):
        raise UsageError("Give --search once for each option, as lr=1e-6..1e-4 or optimizer=adamw,sgd.")
    settings: dict[str, Any] = {"model": model, "suite": suite, "seed": seed, "device": device, "plugin": plugin}
    settings |= {"data_root": data_root, "skip_unreadable": skip_unreadable}
    found = api.tune(defense, search=space, trials=trials, fraction=fraction, dataset=dataset, **settings)
    print(found.to_json(orient="records", indent=2) if json else trials_table(found.to_dict("records")))


@app.command()
def export(
    checkpoint: Annotated[str, Argument(help="A file in any layout that checkpoint= reads.")],
    out: Annotated[Path, Option(help="The new folder to write.")],
    model: Annotated[str | None, Option(help="The model that it was tuned from. Default: its recipe's.")] = None,
    plugin: Plugins = None,
) -> None:
    """Write a tuned model as a folder that plain open_clip loads, as local-dir:FOLDER."""
    from robench import api

    print(api.export(checkpoint, out, model=model, plugin=plugin))


def _refuse_torchrun() -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise UsageError("Under torchrun, each process would repeat all of this work. Only `robench train` shares it.")


@app.command()
def audit(
    folder: Folder = Path("runs"),
    n: Annotated[int, Option("-n", help="Samples from each cell.")] = 64,
    strict: Annotated[bool, Option("--strict", help="Exit with status 1 if a check fails.")] = False,
    dataset: Moved = None,
    data_root: DataRoot = None,
    batch_size: BatchSize = None,
    device: Device = None,
    plugin: Plugins = None,
    json: AsJson = False,
) -> None:
    """Look for gradient masking in stored results, with checks that are too costly for every run."""
    from robench import api
    from robench.tables.findings import audit_tables

    audits = api.audit(
        folder, n=n, plugin=plugin, dataset=dataset, data_root=data_root, device=device, batch_size=batch_size
    )
    sys.stdout.write(dumps(audits, indent=2) + "\n" if json else audit_tables(audits))
    verdicts = {each["verdict"] for each in audits}
    if "failed to run" in verdicts or (strict and "signs of masking" in verdicts):
        raise typer.Exit(1)


@app.command()
def verify(
    folder: Folder = Path("runs"),
    dataset: Moved = None,
    data_root: DataRoot = None,
    plugin: Plugins = None,
    json: AsJson = False,
) -> None:
    """Score saved adversarial examples again on a CPU, measure their budget, and check the stored figures."""
    from robench import api
    from robench.tables.findings import verification_table

    results = api.verify(folder, plugin=plugin, dataset=dataset, data_root=data_root)
    sys.stdout.write(dumps(results, indent=2) + "\n" if json else verification_table(results))
    if any(each["verdict"] in ("failed", "not verified") for each in results):
        raise typer.Exit(1)


data = typer.Typer(help="Look at datasets.", no_args_is_help=True)
app.add_typer(data, name="data")


@data.command()
def check(
    datasets: Annotated[Many, Argument(help="Names or paths. Default: the suite's.")] = None,
    suite: Suite = None,
    data_root: DataRoot = None,
    template: Annotated[Many, Option(help="A prompt with {} for the class.")] = None,
    plugin: Plugins = None,
    json: AsJson = False,
) -> None:
    """Count each dataset's samples and classes, show its first prompts, and name every image that cannot be read."""
    from robench import api
    from robench.tables.findings import data_table

    results = api.check_data(datasets, suite=suite, data_root=data_root, template=template, plugin=plugin)
    sys.stdout.write(dumps(results, indent=2) + "\n" if json else data_table(results))
    if any(each["problems"] for each in results):
        raise typer.Exit(2)


@app.command("list")
def list_entries(
    kind: Annotated[str | None, Argument(help=f"One of: {', '.join(KINDS)}.")] = None, plugin: Plugins = None
) -> None:
    """Show what the installed plugins offer, and which of them are broken."""
    from robench.cli.listing import print_entries

    if kind and kind not in KINDS:
        raise UsageError(f"Cannot list '{kind}'. {suggest(kind, KINDS)}")
    print_entries(Registry(plugin or []), [kind] if kind else KINDS)

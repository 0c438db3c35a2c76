"""`robench plugin`: the commands for those who write a defense or an attack."""

import shlex
import sys
from json import dumps
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from robench import progress
from robench.cli.commands import AsJson, Many, Plugins

app = typer.Typer(help="Start a plugin, and check it against the contract.", no_args_is_help=True)


@app.command()
def new(
    kind: Annotated[str, Argument(help="defense or attack.")],
    name: Annotated[str, Argument(help="What users will type, such as my-defense.")],
    trained: Annotated[bool, Option("--trained", help="A defense that is fine-tuned, with a loss to edit.")] = False,
    out: Annotated[Path | None, Option(help="The folder to write. Default: robench-NAME.")] = None,
) -> None:
    """Write an installable package with a working example and its test, and print its folder."""
    from robench.scaffold import write_package

    print(folder := write_package(kind, name, out, trained=trained))
    path = str(folder) if folder.is_absolute() else f"./{folder}"  # or pip would look for it in an index
    progress.say(
        f"Next:\n  pip install -e {shlex.quote(path)}\n  robench plugin check {name}\n  robench run --{kind} {name}"
    )


@app.command()
def check(
    names: Annotated[Many, Argument(help="NAME or NAME:option=value,... Default: all but robench's own.")] = None,
    plugin: Plugins = None,
    json: AsJson = False,
) -> None:
    """Try defenses and attacks on the demo: budget kept, input unchanged, samples independent, seeds and gradients."""
    from robench import api
    from robench.tables.findings import contract_tables

    results = api.check_plugin(*names or [], plugin=plugin)
    sys.stdout.write(dumps(results, indent=2) + "\n" if json else contract_tables(results))
    if any(each["verdict"] == "failed" for each in results):
        raise typer.Exit(1)

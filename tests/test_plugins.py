"""Discovery through real entry points, and plugins' options."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import robench
from robench import UsageError

BLUR = (Path(__file__).parents[1] / "examples/blur/robench_blur.py").read_text()
HOOK = "from robench import Entry, hookimpl\n@hookimpl\ndef robench_defenses():\n    "
BROKEN = {
    "raises": "raise RuntimeError('on import')",
    "exits": "import sys; sys.exit('goodbye')",
    "syntax": "def (",
    "hook": HOOK + "raise KeyError('in the hook')",
    "junk": HOOK + "return ['blur']",
    "misspelt": HOOK.replace("defenses", "defences") + "return []",
    "unmarked": "def robench_defenses():\n    return []",
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lay a package out as pip would, in a folder on the path."""
    site = tmp_path / "site-packages"

    def write(name, source):
        info = site / f"{name}-1.0.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[robench]\n{name} = {name}\n")
        (site / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(site)

    yield write
    for file in site.glob("*.py"):
        sys.modules.pop(file.stem, None)


def test_an_installed_defense_runs_beside_broken_plugins(install, cli):
    install("robench_blur", "print('noise')\n" + BLUR)
    for name, source in BROKEN.items():
        install(f"robench_{name}", source)

    status, out, _ = cli("run", "--defense", "blur:sigma=0.7", "--defense", "none", "-n", 30, "--json")
    blurred, plain = json.loads(out)
    assert status == 0
    assert (blurred["defense"], blurred["defense_options"]) == ("blur", {"sigma": 0.7})
    assert blurred["robust"] < blurred["clean"]
    assert blurred["fingerprints"]["defense"] != plain["fingerprints"]["defense"]

    status, out, _ = cli("list")
    assert status == 0 and "Blur before the encoder" in out
    assert all(f"robench_{name}" in out.partition("Broken plugins")[2] for name in BROKEN)
    status, _, err = cli("run", "--defense", "theirs")
    assert status == 2 and "robench_raises" in err and "on import" in err


def test_a_target_that_does_not_import_stops_only_a_run_that_needs_it(install, cli):
    install("robench_lazy", HOOK + "return [Entry('lazy', 'not_installed:defense')]")
    assert cli("run", "-n", 2)[0] == 0
    status, _, err = cli("run", "--defense", "lazy")
    assert status == 2 and "robench_lazy" in err and "not_installed" in err


def test_a_name_claimed_twice_names_both_packages(install, cli):
    install("robench_first", BLUR)
    install("robench_second", BLUR)
    status, _, err = cli("run", "--defense", "blur")
    assert status == 2 and "robench_first" in err and "robench_second" in err
    assert cli("run", "-n", 2)[0] == 0


@pytest.mark.parametrize("arguments", [["--help"], ["run", "--help"], ["list"], ["report"]], ids=" ".join)
def test_light_commands_do_not_import_torch(arguments):
    robench.run(n=2)
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "robench", *arguments], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "typer" in imported
    assert not imported & {"torch", "pandas", "numpy"}


OPTIONS = """
from typing import Literal
def it(model, *, size: int = 1, rate=0.5, level=1, name="a", on: bool = False, mode: Literal["x", "y"] = "x",
       cap: "float | None" = None):
    return model
"""


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("size=3,rate=2/255", {"size": 3, "rate": 2 / 255}),
        ("size=1e3, level=1.5", {"size": 1000, "level": 1.5}),
        ("name=007,on=true,mode=y", {"name": "007", "on": True, "mode": "y"}),
        ("name=a,b:c,cap=1e-3", {"name": "a,b:c", "cap": 0.001}),
    ],
)
def test_options_take_their_declared_types(text, expected, plugin):
    (options,) = robench.run(
        defense=f"it:{text}", plugin=plugin("defenses", OPTIONS), dry_run=True, estimate=False
    ).defense_options
    assert {key: (options[key], type(options[key])) for key in expected} == {
        key: (value, type(value)) for key, value in expected.items()
    }


@pytest.mark.parametrize("text", ["size=1.5", "rate=nan", "rate=1/0", "on=maybe", "mode=z", "size=1,size=2", "sise=1"])
def test_a_bad_option_is_refused(text, plugin):
    with pytest.raises(UsageError, match=text[:2]):
        robench.run(defense=f"it:{text}", plugin=plugin("defenses", OPTIONS))


def test_defaults_that_json_cannot_hold_are_stored_as_text(plugin):
    file = plugin("defenses", "def it(model, *, cap=float('inf'), kind=torch.float32):\n    return model")
    assert robench.run(defense="it", n=2, plugin=file).defense_options[0] == {
        "cap": "Infinity",
        "kind": "torch.float32",
    }

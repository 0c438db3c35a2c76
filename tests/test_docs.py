"""The documentation's examples run."""

import re
from pathlib import Path

import pytest

import robench

DOCS = Path(__file__).parents[1] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


@pytest.mark.parametrize(
    ("index", "choice"),
    [(0, {"defense": "blur"}), (1, {"defense": "anchor"}), (2, {"defense": "adapter"}), (3, {"attack": "momentum"})],
)
def test_plugin_examples(index, choice):
    Path("example.py").write_text(blocks("plugins.md", "python")[index])
    (cell,) = robench.run(plugin="example.py", n=30, **choice).itertuples()
    assert cell.status == "done" and cell.flags == []
    assert 0 < cell.robust < cell.clean


@pytest.mark.parametrize("suite", ["demo", "demo-retrieval", "demo-vqa"])
@pytest.mark.parametrize(("index", "attack"), [(3, "momentum"), (4, "stutter")])
def test_attack_examples_serve_every_task(index, attack, suite):
    Path("example.py").write_text(blocks("plugins.md", "python")[index])
    (cell,) = robench.run(plugin="example.py", suite=suite, attack=attack, n=30, class_name="typos").itertuples()
    assert (cell.status, cell.flags) == ("done", []) and cell.robust < cell.clean


@pytest.mark.parametrize("page", [*DOCS.glob("*.md"), *DOCS.parent.glob("*.md")], ids=lambda page: page.name)
def test_links_lead_to_headings_that_exist(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert target.exists() and anchor in [
            "",
            *(re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings),
        ]


def test_grid_and_suite_examples(folders):
    for root in ("data/cifar10/test", "data/pets/test", "data/tiny-imagenet/train"):
        folders(root=root)
    for name, text in zip(("grid.yaml", "suite.yaml"), blocks("running.md", "yaml"), strict=True):
        Path(name).write_text(text)
    cells = robench.run("grid.yaml", suite="suite.yaml", dry_run=True, estimate=False)
    assert len(cells) == 8
    assert cells.attack_options[0]["step"] == 1 / 255
    assert cells.defense_options[7].items() >= {"epochs": 2, "lr": 1e-4}.items()

"""How a set of results was measured, as a paragraph for a paper's appendix."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from robench.tables import notes
from robench.tables.cells import Cell, grouped
from robench.tables.dimensions import by, values
from robench.tables.notes import listed
from robench.tables.table import Prose
from robench.units import show_budget, show_number

_RECIPE = ("optimizer", "lr", "batch_size")
_JUDGE = (
    "Each attacked input was checked against its budget and scored again on the defended model in full precision. A "
    "sample counts as robust only if it is right both clean and attacked."
)


def protocols(cells: Sequence[Cell]) -> Iterator[Prose]:
    """One for each model and metric."""
    for (model, metric), own in by(cells, "model", "metric").items():
        parts = (_data, notes.protocols, _attacks, _defenses, _checks, _statistics, notes.flags, notes.caveats)
        sentences = (text.removeprefix("(!) ") for part in parts for text in part(own))
        text = " ".join(each if each.endswith(".") else f"{each}." for each in sentences)
        yield Prose(f"Protocol for the {metric} of {model}", text)


def _data(cells: Sequence[Cell]) -> Iterator[str]:
    first, seeds = cells[0], sorted(values(cells, "seed"), key=int)
    robench, torch = (listed(cell["versions"][name] for cell in cells) for name in ("robench", "torch"))
    yield (
        f"We measured the {first['metric']} of {first['at']['model']} with robench {robench} (torch {torch}) on "
        f"{listed(values(cells, 'dataset'))}. The samples are the first n of a shuffle, with the "
        f"seed{'s' * (len(seeds) > 1)} {listed(seeds)}, which also fix{'es' * (len(seeds) == 1)} the attacks and the "
        "training."
    )


def _attacks(cells: Sequence[Cell]) -> Iterator[str]:
    attacks = grouped(by((cell for cell in cells if cell["status"] == "done"), "attack").values(), _budgets)
    for budgets, alike in attacks.items():
        names = [own[0]["at"]["attack"] + _settings(own[0]["attack_options"]) for own in alike]
        yield f"The attack{'s' * (len(names) > 1)} {listed(names)} ran at {budgets}."
    if any("image" in cell["edits"] for cell in cells):
        yield "Epsilon is on pixels in [0, 1], before normalisation."
    yield from notes.threats(cells)
    surrogates = values((cell for cell in cells if cell["surrogate"]), "attack")
    yield "Attacks had full access to the defended model" + (
        f", but for {listed(surrogates)}, made on a surrogate." if surrogates else "."
    )
    yield _JUDGE


def _budgets(cells: Sequence[Cell]) -> str:
    cells = sorted(cells, key=lambda cell: (cell["norm"], cell["eps"]))
    if any(cell["words"] for cell in cells) or cells[0]["norm"] != cells[-1]["norm"]:
        return "; ".join(dict.fromkeys(map(show_budget, cells)))
    return listed(
        [show_budget(cells[0]), *(show_number(cell["eps"]) for cell in cells if cell["eps"] > cells[0]["eps"])]
    )


def _defenses(cells: Sequence[Cell]) -> Iterator[str]:
    names = values(cells, "defense")
    yield f"The defense{'s are' if len(names) > 1 else ' is'} {listed(names)}."

    def recipe(cell: Cell) -> str:
        options = cell["training"]["options"]
        return notes.recipe(cell["training"]) + _settings({name: options.get(name) for name in _RECIPE})

    for how, own in grouped((cell for cell in cells if cell["training"]), recipe).items():
        names = values(own, "defense")
        yield f"{'Each of ' * (len(names) > 1)}{listed(names)} {how}."
    yield from notes.origins(cells)


def _checks(cells: Sequence[Cell]) -> Iterator[str]:
    done = [cell for cell in cells if cell["status"] == "done"]
    if half := sum(any("fp16" in path for path in cell["paths"]) for cell in done):
        yield f"In {half:,} of {len(done):,} cells the attack searched in half precision."
    for status, words in (("failed", "failed"), ("n/a", "did not apply")):
        if count := sum(cell["status"] == status for cell in cells):
            yield f"{count:,} of {len(cells):,} cells {words}, and {'have' if count > 1 else 'has'} no figure."
    verdicts = grouped((cell for cell in done if cell["audit"]), lambda cell: cell["audit"])
    counts = [f"{len(own):,} of {len(done):,} cells ({verdict})" for verdict, own in verdicts.items()]
    yield (
        f"An audit for gradient masking covered {listed(counts)}."
        if counts
        else "No audit for gradient masking was run."
    )


def _statistics(cells: Sequence[Cell]) -> Iterator[str]:
    if cells[0]["task"] == "multi-label":
        yield "An AUC is given with no interval and no test."
    elif cells[0]["task"] == "classification":
        yield "Intervals are Wilson's at 95%, and leads are tested on the same samples by the exact McNemar test."
    else:
        yield (
            "Intervals are Student's at 95% over the samples, and leads are tested by the paired t-test; where every "
            "score is 0 or 1, they are Wilson's and the exact McNemar test."
        )
    if len(by(cells, "dataset")) > 1:
        yield "Means weigh datasets equally. Their intervals are combined in squares, and their tests are stratified."
    if len(by(cells, "seed")) > 1:
        yield "Over seeds, we give the mean and the standard deviation, and a lead must be significant in each."


def _settings(options: Mapping[str, Any]) -> str:
    shown = [
        f"{name} {show_number(value) if isinstance(value, float) else value}"
        for name, value in options.items()
        if value is not None
    ]
    return f" ({', '.join(shown)})" if shown else ""

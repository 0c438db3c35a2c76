"""The notes under a table: why a figure is absent or in doubt, where a row comes from, and how it was measured."""

import re
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any

from robench.tables.cells import CLEAN, EXTERNAL, REIMPLEMENTED, WORST, Cell, external_layer, grouped, reimplemented
from robench.tables.dimensions import KINDS, by, code_of, main_draws, values
from robench.tables.flags import AUDIT_FAILED, MEANINGS
from robench.tables.pivot import MEAN, Pivot
from robench.tables.table import Piece, Styled
from robench.units import show_number

FLAGGED: Piece = ("mark", " (!)")
TRAINED_ON: Piece = ("mark", " (t)")
ORIGIN_MARKS: dict[str, Piece] = {REIMPLEMENTED: ("mark", " (r)"), EXTERNAL: ("mark", " (w)")}
_MOST_NAMED = 6
_WRITTEN = {
    "captioning": "CIDEr-D times 100, of greedy captions, with word frequencies from the whole dataset.",
    "generative-vqa": "the model's own greedy answers.",
}


def of_pivot(pivot: Pivot, is_overview: bool, is_marked: bool = True) -> list[str]:
    cells = pivot.measured
    found = [*_absent(pivot), *flags(cells), *_scope(pivot)]
    if is_marked and any(map(was_trained_on, cells)):
        where = "this dataset" if "dataset" in pivot.axes or len(by(cells, "dataset")) == 1 else "one of the datasets"
        found.append(note(TRAINED_ON, f"The defense was trained on {where}, so these figures are not zero-shot."))
    found += origins(cells, is_marked and not is_overview and "defense" in pivot.axes)
    if is_overview:
        found += [*trainings(cells), *slowdowns(cells), *protocols(cells), *threats(cells)]
    found += [
        f"The attack saw only {name}, undefended, so {'these' if pivot.has_pairs else 'its'} figures are no worst case."
        for name in (cell["surrogate"] for cell in cells)
        if name
    ]
    return list(dict.fromkeys([*found, *caveats(cells)]))


def note(mark: Piece, text: str) -> str:
    return Styled((mark[0], mark[1].strip()), f" {text}")


def listed(names: Iterable[str], most: int | None = None) -> str:
    *others, last = distinct = list(dict.fromkeys(names))
    if most and len(distinct) > most:
        others, last = distinct[: most - 1], f"{len(distinct) - most + 1} more"
    return f"{', '.join(others)} and {last}" if others else last


def flags(cells: Sequence[Cell]) -> Iterator[str]:
    for own in by(cells, "defense").values():
        for flag in dict.fromkeys(flag for cell in own for flag in cell["flags"]):
            flagged = [cell for cell in own if flag in cell["flags"]]
            checks = [check for cell in flagged for check in cell.get("failed_checks", []) if flag == AUDIT_FAILED]
            failed = f" (failed: {listed(checks)})" if checks else ""
            yield note(FLAGGED, f"{_subject(flagged, own)}: {MEANINGS.get(flag, flag)}{failed}.")


def caveats(cells: Sequence[Cell]) -> Iterator[str]:
    if any(code_of(cell, kind) for cell in cells for kind in KINDS):
        yield "A code in brackets tells apart entries of one name whose weights, code, images or prompts differ."
    for kind in ("model", "attack"):
        for (name,), own in by([cell for cell in cells if cell.get("code", {}).get(kind)], kind).items():
            if len({cell["code"][kind] for cell in own}) > 1:
                yield f"The entries were measured with different versions of the code of the {kind} {name}."
    yield from dict.fromkeys(text for cell in cells for text in cell["notes"])


def origins(cells: Sequence[Cell], is_marked: bool = False) -> Iterator[str]:
    papers = grouped((each for cell in cells for each in reimplemented(cell).items()), lambda each: each[1])
    names = "; ".join(f"{listed(name for name, _ in own)} after {paper}" for paper, own in papers.items())
    loaded = [cell["at"]["defense"] for cell in cells if external_layer(cell)]
    texts = {
        REIMPLEMENTED: names and f"Re-implemented, without the authors' code or weights: {names.removesuffix('.')}.",
        EXTERNAL: loaded and f"Released or other weights that robench did not train: {listed(loaded)}.",
    }
    yield from (note(ORIGIN_MARKS[kind], str(text)) if is_marked else str(text) for kind, text in texts.items() if text)


def trainings(cells: Sequence[Cell]) -> Iterator[str]:
    for (name,), own in by(cells, "defense").items():
        runs = [cell["training"] for cell in own if cell["training"]]
        for how, alike in grouped(runs, recipe).items():
            yield f"{name} {how}{_outcome(alike)}."


def recipe(training: dict[str, Any]) -> str:
    how = "prompt-tuned" if training["options"].get("tune") == "vpt" else "fine-tuned"
    text = f"on {training['dataset']} ({training['images']:,} images) for {training['steps']:,} steps"
    text = f"had its own layers trained {text}" if training.get("attached") else f"was {how} {text}"
    if training.get("attached") and not training["attacked"]:
        return f"{text} with no attack"
    return f"{text} at L-infinity epsilon {show_number(training['options']['eps'])}"


def slowdowns(cells: Sequence[Cell]) -> Iterator[str]:
    for (name,), own in by(cells, "defense").items():
        if (ratio := slowdown(own)) not in (None, 1):
            yield f"{name} takes {ratio:.1f}x the undefended model's time at inference."


def slowdown(cells: Iterable[Cell]) -> float | None:
    known = [ratio for cell in cells if (ratio := cell["metrics"].get("slowdown"))]
    return fmean(known) if known else None


def protocols(cells: Sequence[Cell]) -> Iterator[str]:
    groups = grouped(cells, _protocol)
    for (topic, text), own in groups.items():
        yield f"{topic}: {text}" if len(groups) == 1 else f"{topic} for {listed(values(own, 'dataset'))}: {text}"


def threats(cells: Sequence[Cell]) -> Iterator[str]:
    for threat, own in grouped((cell for cell in cells if cell["words"]), lambda cell: cell["threat"]).items():
        yield f"{'The attack' if len(by(cells, 'attack')) == 1 else listed(values(own, 'attack'))} may change {threat}."
    if models := [name for cell in cells for name in cell["language_models"].values()]:
        yield f"Language models: {', '.join(dict.fromkeys(models))}."


def was_trained_on(cell: Cell) -> bool:
    """By name: cifar10/train and cifar10 are one dataset. VQA's heads are always trained on it."""
    if not cell["training"] or cell["task"] == "vqa" or cell["status"] != "done":
        return False
    ours, theirs = (re.split("[/:]", name)[0] for name in (cell["dataset"], cell["training"]["dataset"]))
    return ours == theirs


def _absent(pivot: Pivot) -> Iterator[str]:
    escaped = [cell for cell in pivot.cells if cell["status"] == "incomplete"]
    for own in (*by(pivot.measured, "defense").values(), *by(escaped, "defense").values()):
        absent = (cell for cell in own if cell["status"] != "done")
        for (status, reason), alike in grouped(absent, lambda cell: (cell["status"], cell["reason"])).items():
            yield f"{_subject(alike, own)}: {status}. {reason}"
    for spot, score in pivot.scores.items() if "dataset" not in pivot.axes else ():
        at = pivot.measured[0]["at"] | pivot.at(spot)
        if score.lacks and at["attack"] != WORST:
            under = f" under {at['attack']}" * (at["attack"] != CLEAN)
            yield f"{at['defense']}{under}: incomplete. It lacks {listed(score.lacks, _MOST_NAMED)}."


def _subject(some: Sequence[Cell], every: Sequence[Cell]) -> str:
    """A defense, and what sets `some` of its cells apart from the others."""
    words = [some[0]["at"]["defense"]]
    for name, word in (
        ("model", "of"),
        ("dataset", "on"),
        ("attack", "under"),
        ("budget", "at"),
        ("seed", "with seed"),
    ):
        if len(own := values(some, name)) < len(values(every, name)):
            words.append(f"{word} {listed(own, _MOST_NAMED)}")
    return " ".join(words)


def _scope(pivot: Pivot) -> Iterator[str]:
    cells = pivot.measured
    used, draws = _in_means(pivot), values(cells, "dataset")
    if "dataset" not in pivot.axes and len(draws) > 1:
        groups = grouped(by(used, "attack").items(), lambda each: frozenset(values(each[1], "dataset")))
        for own in groups.values():
            whose = f" for {listed(attack for (attack,), _ in own)}" * (len(groups) > 1)
            yield f"Datasets{whose}: {listed(values(own[0][1], 'dataset'))}."
    if used and (unused := [name for name in draws if name not in values(used, "dataset")]):
        yield f"A dataset counts once in a mean, which leaves out {listed(unused)}."
    if "budget" in pivot.axes and any(cell["norm"] == "linf" and "image" in cell["edits"] for cell in cells):
        yield "ε is in the L-infinity norm" + ", unless marked L2" * any(cell["norm"] == "l2" for cell in cells) + "."
    if not pivot.has_pairs and any(cell["at"]["attack"] == WORST for cell in pivot.cells):
        yield "In the worst case, each sample counts its lowest score under the attacks of that budget."
    elif "attack" in pivot.axes and any(
        len(by(own, "dataset")) > len(main_draws(own)) and len(by(own, "attack")) > 1
        for own in by(cells, "budget").values()
    ):
        yield "Attacks that met different samples have no worst case."


def averaged(pivot: Pivot) -> list[str]:
    """The datasets that its means are over."""
    return values(_in_means(pivot) or pivot.measured, "dataset")


def _in_means(pivot: Pivot) -> list[Cell]:
    means = (score for spot, score in pivot.scores.items() if pivot.at(spot).get("dataset", MEAN) == MEAN)
    return [cell for score in means for cell in score.cells if cell["at"]["attack"] != WORST or pivot.has_pairs]


def _outcome(runs: Sequence[dict[str, Any]]) -> str:
    first, text = runs[0], ""
    if known := [seconds for run in runs if (seconds := run.get("seconds_per_epoch"))]:
        time = f"{fmean(known):.1f} s" if fmean(known) < 120 else f"{fmean(known) / 60:,.1f} min"
        text += f", at {time} an epoch on {first['processes']} x {first['device']}"
    if (kept := sorted({run.get("selected_step", run["steps"]) for run in runs})) != [first["steps"]]:
        text += f"; step {' or '.join(f'{step:,}' for step in kept)} did best on held-out images and was kept"
    return text


def _protocol(cell: Cell) -> tuple[str, str]:
    if gallery := cell["gallery"]:
        others = "the other samples clean" if gallery["state"] == "clean" else "all evaluated samples attacked at once"
        return "Gallery", f"{gallery['images']:,} images and {gallery['captions']:,} captions, with {others}."
    if cell["task"] in _WRITTEN:
        return "Scoring", _WRITTEN[cell["task"]]
    if cell["task"] == "multi-label":
        return "Prompts", " against ".join(cell["templates"])
    if not cell["templates"]:
        return "Answers", "from each defended model's own head, trained on the training questions."
    first, *more = cell["templates"]
    return "Prompt", f"{first} (and {len(more)} more, averaged)" if more else first

"""Per-sample records -> the row that `--json` prints and tables are made from."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import Any

from robench.data import Captions, Dataset
from robench.files import digest
from robench.grid.defended import Defended
from robench.grid.plan import Cell
from robench.grid.store import Record, Shard
from robench.tasks.diagnostics import summarise
from robench.tasks.task import Finding

Row = dict[str, Any]
Done = Mapping[str, tuple[Record, Shard]]

_BLACK_BOX_SHARE = 0.002  # as in AutoAttack's own warning
VERSIONS = {package: version(package) for package in ("robench", "torch", "open_clip_torch")}


def describe_cell(cell: Cell) -> Row:
    """The fields that are known before any work."""
    job, data, surrogate = cell.job, cell.data, cell.attack.surrogate
    choices = {"model": job.model, "defense": cell.defense, "attack": cell.attack, "dataset": data.choice}
    return {
        **{kind: choice.name for kind, choice in choices.items()},
        "eps": cell.budget.eps,
        "norm": cell.budget.norm,
        "words": str(cell.budget.words) if "text" in cell.attack.edits else None,
        "n": len(data.samples),
        "task": data.task.name,
        "metric": data.task.metric,
        "edits": sorted(cell.attack.edits),
        "threat": cell.threat,
        "surrogate": surrogate and surrogate.label,
        "seed": job.seed,
        "templates": data.templates,
        "view": data.view,
        "gallery": _gallery(cell),
        **{f"{kind}_options": choice.all_options for kind, choice in choices.items()},
        "labels": {kind: choice.label for kind, choice in choices.items()} | {"dataset": data.label},
        "notes": [layer.note for choice in choices.values() for layer in choice.layers if layer.note],
        "reimplements": {layer.name: layer.reimplements for layer in cell.defense.layers if layer.reimplements},
    }


def summary_key(cell: Cell) -> str:
    """What the user asked for. A later answer to the same request replaces the earlier one in reports."""
    fields, train_data = describe_cell(cell), cell.job.train_data
    request = [fields[name] for name in ("labels", "eps", "norm", "seed", "templates")]
    request.append(",".join(cell.job.settings.suite) or "None")
    if train_data and cell.defense.needs_training:
        request += [train_data.choice.label, train_data.choice.location]
    if "text" in cell.attack.edits:
        request += [fields["words"], cell.threat, _language_names(cell)]
    return digest([*request, cell.data.choice.location])


def unfinished(cell: Cell, defended: Defended | None, status: str, reason: str, flags: list[str]) -> Row:
    """A cell that failed or is n/a. It has no figures, so that none can be mistaken for a result."""
    return _row(cell, defended, {"status": status, "reason": reason, "flags": flags})


def finished(cell: Cell, defended: Defended, done: Done) -> Row:
    records, shards = zip(*(done[key] for key in cell.data.keys.values()), strict=True)
    distinct = list({id(shard): shard for shard in shards}.values())
    attacked = [record for record in records if record.attacked is not None]
    metrics = _figures(cell, records)
    main = {name: metrics.pop(name) for name in ("clean", "robust")}
    if stages := list(dict.fromkeys(stage for shard in distinct for stage in shard.stages)):
        broken = [record for record in attacked if cell.data.task.has_lost(*_findings([record]))]
        metrics["stages"] = {
            stage: {
                "attacked": sum(stage in record.stages for record in attacked),
                "broke": sum(stage == record.source for record in broken),
            }
            for stage in stages
        }
    if counts := [text["words"] for record in attacked for text in record.texts]:
        metrics["words_changed"] = sum(counts) / len(counts)

    if any(record.unaware is not None for record in records):
        metrics["unaware"] = _figures(cell, [replace(each, attacked=each.unaware) for each in records])["robust"]
    if diagnostics := summarise([record.diagnostics for record in attacked]):
        metrics["diagnostics"] = diagnostics
    metrics["slowdown"] = shards[0].slowdown

    flags = {flag for shard in distinct for flag in shard.flags} | _flags(cell, defended, attacked)
    if main["clean"] <= metrics.get("question_only", -1):
        flags.add("blind")
    by_black_box = sum(
        metrics["stages"][name]["broke"] for name in {name for each in distinct for name in each.black_box}
    )
    if by_black_box > max(1, _BLACK_BOX_SHARE * len(records)):
        flags.add("black-box-wins")
    used = {name for shard in distinct for name in shard.uses}
    figures = {
        **main,
        "status": "done",
        "flags": sorted(flags),
        "seconds": round(sum(shard.seconds / len(shard.records) for shard in shards), 6),
        "metrics": metrics,
        "paths": sorted({shard.path for shard in distinct} - {""}),
        "language_models": {role: name for role, name in _language_names(cell).items() if role in used},
    }
    return _row(cell, defended, figures)


def shares(cell: Cell, done: Done) -> list[float]:
    """Each sample's part in the robust figure, in the order of the shuffle."""
    return cell.data.task.shares(_findings([done[key][0] for key in cell.data.keys.values()]))


def clean_shares(cell: Cell, done: Done) -> list[float]:
    records = (done[key][0] for key in cell.data.keys.values())
    return cell.data.task.shares([Finding(record.label, record.clean, record.clean) for record in records])


def fingerprints(cell: Cell, defended: Defended | None) -> dict[str, str | None]:
    return {
        "model": defended.base if defended else None,
        "defense": defended.identity if defended else None,
        "attack": digest(cell.attack.identity | _language_names(cell)),
        "dataset": cell.data.fingerprint,
    }


def edited_texts(cell: Cell, done: Done) -> list[dict[str, Any]]:
    """Every text that the attack changed, with its sample's main metric before and after."""
    edited = []
    for key in cell.data.keys.values():
        record, _ = done[key]
        if changed := [text for text in record.texts if text["attacked"] != text["clean"]]:
            figures = _figures(cell, [record])
            scores = {"clean_score": figures["clean"], "robust_score": figures["robust"]}
            edited += [{"id": record.id, **text, **scores} for text in changed]
    return edited


def _figures(cell: Cell, records: Sequence[Record]) -> dict[str, Any]:
    return cell.data.task.figures(_findings(records))


def _findings(records: Sequence[Record]) -> list[Finding]:
    return [Finding(record.label, record.clean, record.attacked) for record in records]


def _flags(cell: Cell, defended: Defended, attacked: Sequence[Record]) -> set[str]:
    budget, dataset, train_data = cell.budget, cell.data.dataset, cell.job.train_data
    moved = any(record.size for record in attacked)
    edited = any(text["words"] for record in attacked for text in record.texts)
    # A joint attack may well have needed only one of the two, unless samples stand.
    stands = bool(attacked) and (len(cell.attack.edits) == 1 or _figures(cell, attacked)["robust"] > 0)
    trained_on = train_data.keys.values() if train_data and cell.defense.needs_training else ()
    conditions = {
        "unperturbed": budget.eps > 0 and stands and not moved,
        "unedited": bool(budget.words) and stands and not edited,
        "other-defense": defended.training and defended.training["defense"] != cell.defense.layers[-1].name,
        "trained-on-test": not set(cell.data.keys.values()).isdisjoint(trained_on),
        "numeric-classes": isinstance(dataset, Dataset) and all(name.isdigit() for name in dataset.classes),
    }
    return {flag for flag, holds in conditions.items() if holds}


def _gallery(cell: Cell) -> dict[str, Any] | None:
    if not isinstance(dataset := cell.data.dataset, Captions) or cell.data.generates:
        return None
    captions = sum(len(sample.texts) for sample in dataset.samples)
    return {"images": len(dataset.samples), "captions": captions, "state": cell.data.gallery}


def _language_names(cell: Cell) -> dict[str, str]:
    return cell.job.settings.language_models() if "text" in cell.attack.edits else {}


def _row(cell: Cell, defended: Defended | None, figures: dict[str, Any]) -> Row:
    fields = describe_cell(cell)
    leading = {name: fields[name] for name in ("model", "defense", "attack", "dataset", "eps", "n", "metric")}
    blank: dict[str, Any] = dict.fromkeys(("clean", "robust", "status", "flags", "seconds", "reason"))
    training = defended.training if defended else {}
    provenance = {
        "training": training,
        "fingerprints": fingerprints(cell, defended),
        "model_weights": _undefended(defended).fingerprint if defended else None,
        "defense_code": digest([[each.code, each.attach and each.attach.code] for each in cell.defense.layers]),
        "versions": VERSIONS,
    }
    return leading | blank | {"metrics": {}, "paths": [], "language_models": {}} | figures | fields | provenance


def _undefended(defended: Defended) -> Defended:
    return _undefended(defended.below) if defended.below else defended

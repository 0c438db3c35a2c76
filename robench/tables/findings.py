"""What an audit, a verification or a check of data or of a plugin found, as markdown."""

from collections.abc import Mapping, Sequence
from typing import Any

from robench.tables.markdown import markdown
from robench.tables.table import MISSING, Table

_CAVEAT = (
    "No sign of masking is no proof of robustness. An attack that is designed for the defense may still do better."
)


def audit_tables(audits: Sequence[Mapping[str, Any]]) -> str:
    tables = []
    for audit in audits:
        title = f"{audit['cell']}, on {audit['n']} samples: {audit['verdict']}"
        notes = [_CAVEAT] * (audit["verdict"] == "no sign of masking")
        tables.append(_checks(title, audit, notes))
    return "\n".join(tables)


def contract_tables(results: Sequence[Mapping[str, Any]]) -> str:
    return "\n".join(_checks(f"The {each['kind']} {each['name']}: {each['verdict']}", each, []) for each in results)


def _checks(title: str, result: Mapping[str, Any], notes: list[str]) -> str:
    rows = [[check["check"], check["answer"], check["finding"]] for check in result["checks"]]
    return markdown(Table(title, ["Check", "Answer", "Finding"], rows, notes, names=3))


def verification_table(results: Sequence[Mapping[str, Any]]) -> str:
    rows = [[each["cell"], each["verdict"], f"{each['rescored']} of {each['attacked']}"] for each in results]
    notes = [f"{each['cell']}: {line}" for each in results for line in (*each["problems"], *each["notes"])]
    header = ["Cell", "Verdict", "Attacked samples re-scored"]
    return markdown(Table("Stored results against their models and data", header, rows, notes, names=2))


def data_table(results: Sequence[Mapping[str, Any]]) -> str:
    rows = [
        [
            each["dataset"],
            each["task"] or MISSING,
            "; ".join(each["preview"]) or MISSING,
            *(MISSING if each[name] is None else f"{each[name]:,}" for name in ("samples", "classes")),
            str(len(each["problems"])),
        ]
        for each in results
    ]
    notes = [f"{each['dataset']}: {line}" for each in results for line in (*each["problems"], *each["notes"])]
    header = ["Dataset", "Task", "First texts", "Samples", "Classes", "Problems"]
    return markdown(Table("Datasets", header, rows, notes, names=3))

"""What a run would do, and how far one has come, as text."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from robench.units import show_duration, show_number

_STATES = ("done", "n/a", "failed", "running", "pending")
_MOST_PENDING = 10


def plan_text(cells: Sequence[Mapping[str, Any]]) -> str:
    lines = []
    for cell in cells:
        parts = [
            *cell["labels"].values(),
            *[f"{cell['norm']} {show_number(cell['eps'])}"] * ("image" in cell["edits"]),
            *[f"words {cell['words']}"] * ("text" in cell["edits"]),
            f"n={cell['n']}",
            *[f"seed {cell['seed']}"] * bool(cell["seed"]),
            ", ".join(f"{cell[kind]:,} {kind}" for kind in ("cached", "missing") if cell[kind]),
            *([f"about {show_duration(cell['estimate'])}"] if cell["estimate"] else []),
        ]
        lines.append("  ".join(parts) + "\n")
    return "".join(lines)


def plan_totals(cells: Sequence[Mapping[str, Any]], seconds: float | None, workers: int) -> str:
    cached, samples = sum(not cell["missing"] for cell in cells), sum(cell["missing"] for cell in cells)
    text = f"Cells: {len(cells):,}, of which {cached:,} cached and {len(cells) - cached:,} missing"
    text += f", with {samples:,} samples to attack." if samples else "."
    if seconds is None or not samples:
        return text
    return f"{text} Estimate: {show_duration(seconds)}" + (f" on {workers} workers." if workers > 1 else ".")


def status_text(cells: Sequence[Mapping[str, Any]]) -> str:
    counts = Counter(cell["status"] for cell in cells)
    shown = [f"{counts[state]:,} {state}" for state in _STATES if counts[state] or state != "n/a"]
    lines = [f"Cells: {len(cells):,}. {', '.join(shown)}."]
    for state in _STATES[1:]:
        own = sorted((cell for cell in cells if cell["status"] == state), key=lambda cell: not cell["reason"])
        for cell in own[: _MOST_PENDING if state == "pending" else None]:
            count = f", {cell['done']:,} of {cell['n']:,} samples done" if cell["done"] is not None else ""
            lines.append(f"{state:7}  {cell['name']}{count}. {cell['reason'] or ''}".rstrip())
    if counts["pending"] > _MOST_PENDING:
        lines.append(f"pending  {counts['pending'] - _MOST_PENDING:,} more, which --json lists.")
    if (counts["pending"] or counts["failed"]) and not counts["running"]:
        lines.append("Nothing is running. Unless jobs are queued, run the same command again to go on.")
    return "\n".join(lines) + "\n"

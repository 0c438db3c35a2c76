"""The trials of a hyper-parameter search, as markdown."""

from collections.abc import Mapping, Sequence
from typing import Any

from robench.tables.markdown import markdown
from robench.tables.table import Table


def trials_table(trials: Sequence[Mapping[Any, Any]]) -> str:
    rows, notes = [], []
    for trial in trials:
        failed = isinstance(trial["reason"], str)
        figures = ["failed" if failed else f"{100 * trial[name]:.1f}" for name in ("clean", "robust", "merit")]
        rows.append([trial["defense"], str(trial["trial"]), *figures])
        notes += [f"Trial {trial['trial']}: {trial['reason']}"] if failed else []
    notes.append("These scores chose the winner, under a short attack. Measure it with robench run.")
    title = "Accuracy (%) on held-out training images, the best trial first"
    return markdown(Table(title, ["Defense", "Trial", "Clean", "Robust", "Mean"], rows, notes))

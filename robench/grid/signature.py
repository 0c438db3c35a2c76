"""Hashes of what is known of a cell before a model is loaded.

They find a cell's records for `--dry-run` and `status`. A run never relies on them: it checks the weights as loaded.
"""

from robench.files import digest
from robench.grid import evaluate
from robench.grid.plan import Cell


def signature(cell: Cell) -> str:
    """The same for every -n."""
    job, settings, budget = cell.job, cell.job.settings, cell.budget
    choices = [job.model, *cell.defense.layers, cell.attack, cell.attack.surrogate]
    return digest(
        [
            [choice and choice.signature for choice in choices],
            job.train_data.fingerprint if job.train_data and cell.defense.needs_training else None,
            cell.data.scope,
            [budget.norm, budget.eps, str(budget.words), cell.threat],
            settings.language_models() if "text" in cell.attack.edits else None,
            [job.precision, job.seed, settings.unaware, settings.examples, evaluate.CODE],
        ]
    )


def question(cell: Cell) -> str:
    """With the very samples that are asked for."""
    return digest([signature(cell), cell.data.fingerprint])

"""What attacks are written with: the objective, the budget, per-sample randomness and the per-sample loop."""

from robench.search.budget import Budget, per_sample, pick
from robench.search.loop import Found, search
from robench.search.objective import Batch, Objective, Outcome
from robench.search.queries import Queries, State
from robench.search.seeds import Seeds

__all__ = [
    "Batch",
    "Budget",
    "Found",
    "Objective",
    "Outcome",
    "Queries",
    "Seeds",
    "State",
    "per_sample",
    "pick",
    "search",
]

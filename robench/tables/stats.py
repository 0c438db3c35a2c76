"""Intervals and paired tests on per-sample scores. SciPy is imported only where a closed form will not do."""

from collections import Counter
from collections.abc import Sequence
from math import fsum, hypot, sqrt
from operator import sub
from statistics import NormalDist, fmean
from typing import NamedTuple

ALPHA = 0.05
_Z = NormalDist().inv_cdf(1 - ALPHA / 2)

Interval = tuple[float, float]
Scores = Sequence[float]


class Paired(NamedTuple):
    p: float
    wins: int
    """The samples on which the first scores higher."""
    losses: int
    test: str


def wilson(rate: float, n: int) -> Interval:
    centre, reach = rate + _Z**2 / (2 * n), _Z * sqrt(rate * (1 - rate) / n + (_Z / (2 * n)) ** 2)
    low, high = ((centre + sign * reach) / (1 + _Z**2 / n) for sign in (-1, 1))
    return low if rate > 0 else 0.0, high if rate < 1 else 1.0


def interval(scores: Scores) -> Interval | None:
    """Of their mean: Wilson's if each is 0 or 1, and else Student's. None where they show no spread to go by."""
    if (counts := Counter(scores)).keys() <= {0, 1}:
        return wilson(counts[1] / len(scores), len(scores))
    if len(counts) == 1:
        return None
    from scipy.special import stdtrit

    mean, variance = _mean_and_its_variance(counts)
    reach = float(stdtrit(len(scores) - 1, 1 - ALPHA / 2)) * sqrt(variance)
    return mean - reach, mean + reach


def interval_of_mean(values: Scores, intervals: Sequence[Interval]) -> Interval:
    """Of the mean of independent estimates. Each side adds in squares (Zou and Donner's MOVER), so skew is kept."""
    below, above = (hypot(*map(sub, values, bounds)) / len(values) for bounds in zip(*intervals, strict=True))
    return fmean(values) - below, fmean(values) + above


def paired_test(datasets: Sequence[tuple[Scores, Scores]]) -> Paired:
    """Two-sided, of the difference between two methods' means over equally weighted datasets."""
    from scipy.special import bdtr, stdtr

    gaps, sizes = [Counter(map(sub, *pair)) for pair in datasets], [len(first) for first, _ in datasets]
    wins, losses = (sum(times for own in gaps for gap, times in own.items() if sign * gap > 0) for sign in (1, -1))
    is_count = len(set(sizes)) == 1 and all(own.keys() <= {-1, 0, 1} for own in gaps)
    if is_count or min(sizes) < 2 or all(len(own) == 1 for own in gaps):
        p = min(1.0, 2 * float(bdtr(min(wins, losses), wins + losses, 0.5)))
        return Paired(p, wins, losses, "exact McNemar" if is_count else "sign")
    means, variances = zip(*map(_mean_and_its_variance, gaps), strict=True)
    # Welch and Satterthwaite's degrees of freedom, which for one dataset are n - 1.
    freedom = sum(variances) ** 2 / sum(each**2 / (n - 1) for each, n in zip(variances, sizes, strict=True))
    return Paired(2 * float(stdtr(freedom, -abs(sum(means)) / sqrt(sum(variances)))), wins, losses, "paired t")


def holm(ps: Scores) -> list[float]:
    """Adjusted so that the chance of any false finding among them is at most the level."""
    adjusted, highest = [0.0] * len(ps), 0.0
    for rank, index in enumerate(sorted(range(len(ps)), key=ps.__getitem__)):
        adjusted[index] = highest = max(highest, min(1.0, (len(ps) - rank) * ps[index]))
    return adjusted


def _mean_and_its_variance(counts: Counter[float]) -> tuple[float, float]:
    n, mean = counts.total(), fmean(counts, list(counts.values()))
    return mean, fsum(times * (score - mean) ** 2 for score, times in counts.items()) / (n - 1) / n

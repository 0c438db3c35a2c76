"""Intervals and tests, against SciPy's on the stored records."""

import json
from pathlib import Path

import numpy as np
import pytest
from grids import all_records
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up import cell, failed, ones
from scipy import stats as scipy

import robench
from robench.tables import stats
from robench.tables.comparison import comparisons
from robench.tables.dimensions import located

quick = settings(max_examples=60, deadline=None, derandomize=True)


def wilson(scores):
    return tuple(scipy.binomtest(int(sum(scores)), len(scores)).proportion_ci(method="wilson"))


def mcnemar(first, second):
    wins, losses = (int((np.subtract(first, second) == gap).sum()) for gap in (1, -1))
    return scipy.binomtest(wins, wins + losses).pvalue if wins + losses else 1.0


def test_classification_agrees_on_the_records(cli):
    cells = robench.run(defense="none,tecoa", attack="pgd20:steps=3", eps="4/255", n=150)
    scores = {}
    for (labels, records), row in zip(all_records("runs"), cells.itertuples(), strict=True):
        own = [records[name] for name in sorted(records)]
        clean = [int(each["clean"] == each["label"]) for each in own]
        robust = [int(each["clean"] == each["attacked"] == each["label"]) for each in own]
        assert row.clean_interval == pytest.approx(wilson(clean)) and row.robust_interval == pytest.approx(
            wilson(robust)
        )
        assert "[{:.1f}, {:.1f}]".format(*np.multiply(100, wilson(robust))) in robench.report()
        scores[labels["defense"]] = clean, robust
    found = json.loads(cli("compare", "tecoa", "none", "--format", "json")[1])
    for row, first, second in zip(found, scores["tecoa"], scores["none"], strict=True):
        assert row["p"] == pytest.approx(mcnemar(first, second)) and 0 < row["p"] < 1
        assert row["difference"] == pytest.approx((row["wins"] - row["losses"]) / 150)
    assert list(robench.compare("tecoa", "none").p) == [row["p"] for row in found]


def test_retrieval_agrees_on_the_records(plugin):
    file = plugin("defenses", "def it(model):\n    return model.with_input(lambda x: x * 0.8)")
    cells = robench.run(
        suite="demo-retrieval", defense="none,it", attack="pgd20:steps=1", eps="6/255", n=30, plugin=file
    )
    scores = []
    for (_, records), row in zip(all_records("runs"), cells.itertuples(), strict=True):
        ranks = np.array([[each["clean"], each["attacked"] or each["clean"]] for _, each in sorted(records.items())])
        kept = ranks.max(1) == 1  # [images, the image and then its captions]
        scores.append((kept[:, 0] + kept[:, 1:].mean(1)) / 2)
        assert row.robust_interval == pytest.approx(tuple(scipy.ttest_1samp(scores[-1], 0).confidence_interval()))
    row = robench.compare("none", "it").iloc[1]
    assert row.test == "paired t" and row.p == pytest.approx(scipy.ttest_rel(*scores).pvalue)


@quick
@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 1)), min_size=1, max_size=80))
def test_counts(pairs):
    first, second = zip(*pairs, strict=True)
    assert stats.interval(first) == pytest.approx(wilson(first), abs=1e-12)
    assert stats.paired_test([(first, second)]).p == pytest.approx(mcnemar(first, second))


def test_a_mean_of_datasets_is_tested_by_strata():
    draw = np.random.default_rng(0)
    pairs = [(draw.random(size) < 0.6, draw.random(size) < 0.5) for size in (40, 300)]
    gaps = [first.astype(int) - second for first, second in pairs]
    found = stats.paired_test([(first.tolist(), second.tolist()) for first, second in pairs])
    # The sum of two means is the difference between one and the other's negative.
    assert found.p == pytest.approx(scipy.ttest_ind(gaps[0], -gaps[1], equal_var=False).pvalue)
    equal = [(first[:40].astype(int), second[:40].astype(int)) for first, second in pairs]
    assert stats.paired_test(equal).p == pytest.approx(mcnemar(*np.concatenate(equal, axis=1)))


def test_the_interval_of_a_mean_of_datasets_covers_it():
    rates, sizes = np.array([0.02, 0.4, 0.9]), [100, 50, 500]
    covered = []
    for counts in np.random.default_rng(0).binomial(sizes, rates, (3000, 3)):
        seen = (counts / sizes).tolist()
        low, high = stats.interval_of_mean(seen, list(map(stats.wilson, seen, sizes)))
        covered.append(low <= rates.mean() <= high)
    assert 0.935 < np.mean(covered) < 0.965


def test_scores_with_no_spread_claim_no_certainty():
    assert stats.interval([0.5] * 3) is None and stats.interval([0.3]) is None
    assert stats.paired_test([([0.5] * 3, [0.25] * 3)])[::3] == (0.25, "sign")


def test_holm():
    assert stats.holm([0.01, 0.04, 0.03, 0.005, 0.6]) == pytest.approx([0.04, 0.09, 0.09, 0.025, 0.6])


def compared(cells):
    (found,) = comparisons(located(cells), "a", "b")
    assert len(found.table().rows) == len(found.records)
    return found.records


def test_a_lead_must_hold_in_every_seed():
    def runs(*counts):
        pairs = enumerate(zip(counts[::2], counts[1::2], strict=True))
        return [
            cell(name, robust=ones(k, 100), seed=seed) for seed, own in pairs for name, k in zip("ab", own, strict=True)
        ]

    assert compared(runs(60, 30, 50, 40))[1].items() >= {"p": 2 / 2**10, "verdict": "a leads"}.items()
    assert compared(runs(90, 10, 30, 50))[1].items() >= {"p": 1, "verdict": "not significant"}.items()


def test_only_the_same_samples_are_compared(cli):
    assert compared([cell("a"), cell("b"), cell("a", attack="q"), failed("b", "x", "q")])[2]["verdict"] == "b: failed"
    assert compared([cell("a"), failed("b")])[1]["verdict"] == "b: failed"
    assert compared([cell("a", shares=None), cell("b")])[1]["verdict"] == "cannot be tested"
    other_images = {"fingerprints": cell("b")["fingerprints"] | {"dataset": "other"}}
    for change in ({"robust": ones(1, 5)}, {"seed": 1}, other_images):
        with pytest.raises(robench.UsageError, match="no result on the same samples"):
            compared([cell("a"), cell("b", **change)])
    status, _, err = cli("compare", "tecoa", "tecao", Path(__file__).with_name("stored") / "format-1")
    assert status == 2 and "Did you mean 'tecoa'" in err

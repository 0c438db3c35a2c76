"""What tables say, and what they refuse to."""

import json
from pathlib import Path
from statistics import stdev

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up import SKIPPED, cell, failed, ones

import robench
from robench.tables import render, tables
from robench.tables.table import pieces_of
from robench.tables.view import View


def made(cells, **options):
    return tables(cells, View.of(options))


def one(cells, **options):
    return made(cells, **options)[0]


def figures(table):
    """Its rows without small print or marks."""
    return [
        ["".join(piece for style, piece in pieces_of(text) if style not in ("small", "mark")) for text in row]
        for row in table.rows
    ]


def styled(table, wanted):
    return [
        (row[0], piece) for row in table.rows for text in row for style, piece in pieces_of(text) if style == wanted
    ]


def test_defenses_are_rows_and_datasets_are_columns_with_their_mean():
    cells = [
        cell("a", "x", robust=ones(1, 10), clean=ones(9, 10)),
        cell("a", "y", robust=ones(200, 500), clean=ones(300, 500)),
        cell("b", "x", robust=ones(0, 10)),
        cell("b", "y", robust=ones(0, 500), clean=ones(0, 500)),
    ]
    table = one(cells)
    assert table.header == ["Defense", "x (n=10)", "y (n=500)", "Mean"]
    assert figures(table) == [
        ["a", "90.0 / 10.0", "60.0 / 40.0", "75.0 / 25.0"],
        ["b", "100.0 / 0.0", "0.0 / 0.0", "50.0 / 0.0"],
    ]
    assert table.rows[1][1] == "100.0† / 0.0 [0.0, 27.8]"


def test_missing_failed_and_inapplicable_are_told_apart_and_leave_no_mean():
    cells = [cell(name) for name in "abcd"] + [failed("b", "y"), failed("c", "y", status=SKIPPED), cell("d", "y")]
    table = one(cells)
    assert [row[2:] for row in figures(table)][:3] == [["-", "-"], ["failed", "-"], ["n/a", "-"]]
    assert "b on y (n=4): failed. Why." in table.notes and "c on y (n=4): n/a. Why." in table.notes
    averaged = one(cells, table="attacks")
    assert [row[2] for row in figures(averaged)] == ["incomplete", "failed", "incomplete", "25.0"]
    assert "a under pgd20: incomplete. It lacks y (n=4)." in averaged.notes


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.dictionaries(
        st.tuples(st.sampled_from("ab"), st.sampled_from("xyz"), st.sampled_from("pq"), st.integers(0, 1)),
        st.integers(-1, 4),
        min_size=1,
    ),
    st.permutations(["defense", "attack", "dataset", "seed", "budget"]),
    st.integers(1, 2),
    st.integers(1, 3),
)
def test_a_figure_is_the_mean_of_every_dataset_and_seed_of_its_table_or_is_absent(grid, order, down, across):
    cells = [
        cell(*names, ones(count, 4), seed=seed) if count >= 0 else failed(*names, seed=seed)
        for (*names, seed), count in grid.items()
    ]
    view = View.of({"rows": order[:down], "columns": order[down:][:across]})
    records, seen = json.loads(render(cells, "json", view)), set()
    for record in (each for each in records if each["attack"] in "pq"):
        table = [each for each in records if each["table"] == record["table"]]
        every = {name[0] for each in table for name in each["dataset"].split("; ")} - {"M"}
        datasets = (
            [record["dataset"][0]] if "dataset" in order[: down + across] and record["dataset"] != "Mean" else every
        )
        keys = [
            (record["defense"], name, record["attack"], int(seed))
            for name in datasets
            for seed in record["seed"].split("; ")
        ]
        counts = [grid.get(key, -1) for key in keys]
        assert record["value"] == (None if -1 in counts else pytest.approx(sum(counts) / 4 / len(counts)))
        seen |= set(keys)
    assert seen >= grid.keys() and made(cells, **view.model_dump())


def test_an_attack_may_have_fewer_samples_but_a_rival_may_not():
    cells = [cell(name, dataset, "pgd20", ones(4, 8)) for name in "ab" for dataset in "xy"]
    cells += [cell("a", "x", "aa"), cell("a", "y", "aa"), cell("b", "x", "aa"), cell("b", "y", "aa")]
    table = one(cells, table="attacks")
    assert table.header == ["Defense", "Clean", "pgd20", "aa"] and figures(table)[1] == ["b", "100.0", "50.0", "25.0"]
    assert {"Datasets for aa: x (n=4) and y (n=4).", "Attacks that met different samples have no worst case."} < {
        *table.notes
    }
    cells[-1] = cell("b", "y", "aa", ones(1, 2))
    assert [row[3] for row in figures(one(cells, table="attacks"))] == ["25.0", "incomplete"]


@pytest.mark.parametrize("table", ["overview", "attacks", "datasets"])
@pytest.mark.parametrize("change", [{"eps": 0.5}, {"norm": "l2"}, {"seed": 1}, {"model": "other"}, {"metric": "AUC"}])
def test_protocols_are_never_mixed_in_a_table(change, table):
    assert len({each.title for each in made([cell("a"), cell("b", **change)], table=table)}) == 2


def test_a_pilot_beside_the_full_run_does_not_count_its_samples_twice():
    full = [cell("none", robust=ones(10, 30)), cell("d", robust=ones(15, 30))]
    pilot = [cell("none", robust=ones(5, 20)), cell("d", robust=ones(10, 20))]
    alone, both = (one(cells, table="attacks", baseline="none") for cells in (full, full + pilot))
    assert both.rows == alone.rows and both.title == alone.title and both.rows[1][2].endswith("‡")
    assert "A dataset counts once in a mean, which leaves out x (n=20)." in both.notes
    assert figures(one(full + pilot, table="datasets"))[0] == ["Clean", "none", "100.0", "100.0"]


def test_sorting_puts_flagged_rows_after_sound_ones_and_gaps_last():
    cells = [
        cell("masked", robust=ones(4, 4), flags=["no-gradient"]),
        failed("crashed"),
        cell("low"),
        cell("high", robust=ones(2, 4)),
    ]
    cells += [failed(each["defense"], "x", "broken") for each in cells]
    assert [row[0] for row in one(cells, table="attacks", sort=True).rows] == ["high", "low", "masked", "crashed"]


def test_other_weights_or_images_under_one_name_are_told_apart():
    prints = [{"defense": "1111", "dataset": "3333"}, {"defense": "2222", "dataset": "4444"}]
    table = one([cell("a", fingerprints=each | {"model": "m", "attack": "a"}) for each in prints])
    assert [row[0] for row in table.rows] == ["a [1111]", "a [2222]"]
    assert table.header[1:3] == ["x (n=4) [3333]", "x (n=4) [4444]"]


def seeded(defense, seed, count, **changes):
    made = cell(defense, robust=ones(count, 100), seed=seed, **{"defense_code": "code"} | changes)
    return made | {"fingerprints": made["fingerprints"] | {"defense": f"{seed}{defense}", "dataset": f"{seed}x"}}


def test_severity_has_the_gain_over_the_baseline_and_the_spread_over_seeds():
    counts = {("none", 4): [10, 12, 17], ("none", 1): [50, 50, 50], ("d", 4): [40, 44, 45], ("d", 1): [49, 52, 52]}
    cells = [
        seeded(name, seed, count, eps=eps / 255)
        for (name, eps), own in counts.items()
        for seed, count in enumerate(own)
    ]
    (table,) = made(cells, table="severity")
    assert table.title.endswith("seeds 0, 1 and 2") and table.header == ["Attack", "Budget", "none", "d"]
    assert table.rows[1:] == [
        ["pgd20", "ε=1/255", "50.0 ± 0.0", f"51.0† ± {stdev([49, 52, 52]):.1f} (+1.0)‡"],
        ["pgd20", "ε=4/255", f"13.0 ± {stdev([10, 12, 17]):.1f}", f"43.0 ± {stdev([40, 44, 45]):.1f} (+30.0)"],
    ]


@pytest.mark.parametrize(
    "change", [{"templates": ["a {}"]}, {"defense_options": {"lr": 1}}, {"defense_code": "edited"}]
)
def test_seeds_with_other_settings_are_not_averaged(change):
    assert len(made([seeded("d", 0, 10), seeded("d", 1, 20, **change)], table="attacks")) == 2


def test_seeds_are_averaged_only_with_those_that_ran_the_same_cells():
    cells = [seeded(name, seed, 10) for name in "ab" for seed in range(3)][:-1]
    assert [table.title.rpartition("255, ")[2] for table in made(cells, table="attacks")] == ["seeds 0 and 1", "seed 2"]


def test_the_best_is_bold_the_second_underlined_and_a_lead_by_chance_marked():
    counts = {"a": (50, 10), "b": (52, 30), "c": (20, 50)}
    cells = [
        cell(name, "x", attack, ones(count, 100))
        for name in counts
        for attack, count in zip("pq", counts[name], strict=True)
    ]
    table = one(cells, table="attacks")
    assert table.header == ["Defense", "Clean", "p", "q", "Worst case"]
    assert styled(table, "best") == [("b", "52.0"), ("b", "30.0"), ("c", "50.0")]
    assert styled(table, "second") == [("a", "50.0"), ("b", "30.0"), ("c", "20.0")]
    assert styled(table, "mark") == [("b", "†")] and table.rows[1][2].startswith("52.0†")


def test_a_tie_is_bold_twice_and_a_lead_with_no_records_is_not_claimed():
    assert len(styled(one([cell("a"), cell("b"), cell("c", robust=ones(0, 4))]), "best")) == 2
    table = one([cell("a", robust=ones(90, 100), shares=None), cell("b", robust=ones(0, 100))])
    assert styled(table, "mark") == [("a", "†")] and any("cannot be tested" in note for note in table.notes)


def test_a_flagged_figure_is_never_the_best_and_its_footnote_names_the_check():
    flagged = {"flags": ["audit-failed"], "failed_checks": ["budget curve"]}
    cells = [cell("masked", "x", robust=ones(4, 4), **flagged), cell("masked", "y", robust=ones(4, 4))]
    cells += [cell(name, dataset, robust=ones(count, 4)) for name, count in (("a", 2), ("b", 1)) for dataset in "xy"]
    table = one(cells)
    assert [text.endswith("(!)") for text in table.rows[0][1:]] == [True, False, True]
    assert [name for name, _ in styled(table, "best")] == ["masked", "a", "a"]
    assert any(note.startswith("(!) masked on x (n=4): the audit") and "budget curve" in note for note in table.notes)


def test_an_ablation_has_a_column_for_each_option_that_varies():
    cells = [cell("other")] + [
        cell(f"m:beta={beta},kind={kind}", defense_options={"beta": beta, "kind": kind, "lr": 1}, robust=ones(beta, 10))
        for beta, kind in ((10, "u"), (3, "u"), (3, "v"))
    ]
    (table,) = made(cells, table="ablation")
    assert table.header == ["beta", "kind", "Clean", "pgd20"] and " with m on " in table.title
    assert figures(table) == [["3", "u", "100.0", "30.0"], ["3", "v", "100.0", "30.0"], ["10", "u", "100.0", "100.0"]]
    # An option that is in neither the rows nor the columns must not be averaged away.
    split = made(cells[1:], rows="defense.beta", columns="attack")
    assert [each.title.split(" with ")[1].split()[0] for each in split] == ["m:kind=u", "m:kind=v"]


def test_attacks_on_images_and_on_text_stand_side_by_side_with_their_budgets():
    text = {"edits": ["text"], "eps": 0.0, "words": "15%", "threat": "the captions"}
    table = one([cell(attack="pgd20"), cell(attack="bert", **text)], table="attacks", eps="8/255")
    assert table.header == ["Defense", "Clean", "pgd20, ε=8/255", "bert, 15% of words"]


def test_selection_orders_renames_and_sorts():
    cells = [cell(name, robust=ones(count, 4)) for name, count in (("a", 1), ("b:k=1,j=2", 2), ("b", 3), ("c", 0))]

    def names(**options):
        return [row[0] for row in one(cells, table="attacks", **options).rows]

    assert names(defense="c,a") == ["c", "a"] and names(defense="b") == ["b", "b:k=1,j=2"]
    assert names(defense="b:k=1,j=2", rename="b:k=1,j=2=Ours (k=1)") == ["Ours (k=1)"]
    assert names(defense="a,c", rename="a=A, or so,c=C") == ["A, or so", "C"]
    assert names(sort=True, rename={"a": "A"}) == ["b", "b:k=1,j=2", "A", "c"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"defense": "aa"}, "no defense 'aa'. Did you mean 'a'"),
        ({"eps": "4/255"}, "no eps '4/255'"),
        ({"table": "sevrity"}, "table cannot be"),
        ({"rows": "datset"}, "Did you mean 'dataset'"),
        ({"rows": "defense", "columns": "defense"}, "once"),
        ({"table": "ablation"}, "several settings"),
        ({"baseline": "nobody"}, "baseline must be"),
        ({"rows": "attack", "columns": "dataset", "baseline": "a"}, "needs the defenses"),
        ({"table": "severity", "sort": True}, "as rows"),
        ({"rename": "a=b"}, "taken"),
        ({"rename": "a"}, "OLD=NEW"),
        ({"colums": "attack"}, "Did you mean 'columns'"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(robench.UsageError, match=message):
        made([cell("a"), cell("b")], **options)


def test_a_row_says_whether_it_is_released_weights_or_a_reimplementation(tecoa):
    from safetensors.torch import load_file, save_file

    save_file(load_file(tecoa), "theirs.safetensors")  # with no recipe
    loaded = "tecoa:checkpoint=theirs.safetensors"
    cells = robench.run(defense=["none", "tecoa", loaded, f"ttc:steps=1,base={loaded}"], attack="pgd20:steps=1", n=2)
    assert list(cells.origin) == [
        [],
        ["re-implementation"],
        ["external-weights"],
        ["external-weights", "re-implementation"],
    ]
    report = robench.report(table="attacks")
    assert (
        "| tecoa (r) (t) " in report
        and "theirs.safetensors (w) " in report
        and "tecoa after Mao et al., 2023" in report
    )
    assert f"robench did not train: {loaded}" in robench.report(table="protocol")


def test_quoted_figures_stand_apart_with_their_source(cli):
    robench.run(n=4)
    Path("quoted.yaml").write_text(
        "- {defense: theirs, source: 'Doe, Table 1', setting: ImageNet, figures: {AA: 99.5}}"
    )
    measured = cli("report", "--table", "attacks")[1]
    before, _, after = cli("report", "--table", "attacks", "--quoted", "quoted.yaml")[1].partition(
        "\n**Quoted from papers"
    )
    assert before == measured and "| theirs  | (1)    | 99.5 |" in after and "(1) Doe, Table 1. ImageNet." in after
    assert cli("report", "--format", "csv", "--quoted", "quoted.yaml")[0] == 2
    Path("quoted.yaml").write_text("- {defense: theirs, setting: ImageNet, figures: {AA: 99.5}}")
    assert "item 1, source: Field required" in cli("report", "--quoted", "quoted.yaml")[2]


def test_the_protocol_states_what_was_run():
    robench.run(defense="none,tecoa", attack="pgd20:steps=3", eps="2/255,8/255", n=4)
    text = robench.report(table="protocol")
    for part in ("demo (n=4)", "steps 3", "epsilon 2/255 and 8/255", "for 169 steps", "Wilson", "No audit", "seed 0"):
        assert part in text


def test_report_joins_folders_and_writes_a_file(cli, folders):
    robench.run(n=4, out="first")
    robench.run(model="demo", dataset=folders(), out="second")
    assert [cli("report", "first", "--out", out)[0] for out in ("table.pdf", "second")] == [2, 2]
    assert cli("report", "first", "second", "--out", "paper/table.tex")[:2] == (0, "")
    assert "Defense & demo & clothes & Mean" in (text := Path("paper/table.tex").read_text())
    assert r"$n$} & {\scriptsize 4} & {\scriptsize 12} & " in text

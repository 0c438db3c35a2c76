"""Leaderboards: entries, and the tables that must not drift from them."""

import json
import shutil
from pathlib import Path

import pytest
from made_up import cell, failed

import robench
from robench.publish.board import Board
from robench.tables.entries import entry_name

BOARDS = sorted(each.parent for each in (Path(__file__).parents[1] / "leaderboards").glob("*/entries"))


def test_the_published_tables_are_those_of_their_entries(cli):
    assert len(BOARDS) >= 4 and cli("board", "build", "--check", *BOARDS)[:2] == (0, "")


def snapshot():
    return {file: file.read_bytes() for file in Path("board").rglob("*") if file.is_file()}


def test_an_entry_keeps_its_results_whole_and_none_of_the_paths(cli, tecoa):
    robench.run(defense=["none", f"tecoa:checkpoint={tecoa}"], attack=["pgd20:steps=2", "cw:steps=2"], n=20)
    robench.run(suite="demo-retrieval", attack="pgd20:steps=1", n=5)
    assert cli("board", "add", "board", "runs")[0] == 0 and len(list(Path("board/entries").iterdir())) == 3
    assert not any(
        str(tecoa.parent).encode() in text or str(Path.cwd()).encode() in text for text in snapshot().values()
    )
    for options in ({"table": "attacks"}, {"table": "overview"}, {"table": "protocol"}):
        direct = robench.report(**options, rename={f"tecoa:checkpoint={tecoa}": f"tecoa:checkpoint={tecoa.name}"})
        assert sorted(robench.report("board", **options).split("\n")) == sorted(direct.split("\n"))
    assert robench.compare("tecoa", "none", "board").p.equals(robench.compare("tecoa", "none").p)
    assert robench.report("board") in Path("board/README.md").read_text("utf-8")
    assert cli("board", "add", "board", "runs")[:2] == (0, "")


def test_drift_is_found_either_way(cli):
    Board.at(Path("board")).add([cell("a")])
    readme, entry = Path("board/README.md"), Path("board/entries/demo--a.json")
    whole = readme.read_text("utf-8")
    readme.write_text(whole.replace("25.0", "75.0"), "utf-8")
    assert cli("board", "build", "board", "--check")[:2] == (1, f"{readme}\n") and "75.0" in readme.read_text("utf-8")
    assert cli("board", "build", "board")[0] == 0 and readme.read_text("utf-8") == whole

    # As an editor on Windows saves them.
    for file in (readme, entry):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert cli("board", "build", "board", "--check")[0] == 0
    stored = json.loads(entry.read_bytes())
    for change, message in (
        ({"shared": stored["shared"] | {"robust": 0.75}}, "was edited"),
        ({"shared": stored["shared"] | {"flags": ["random"]}}, "was edited"),
        ({"shared": []}, "not a leaderboard's entry"),
        ({"format": 99}, "newer robench"),
    ):
        entry.write_text(json.dumps(stored | change))
        status, _, err = cli("board", "build", "board", "--check")
        assert status == 2 and message in err


def test_what_cannot_be_compared_or_would_lose_a_result_changes_nothing():
    board = Board.at(Path("board"))
    board.add([cell("a")])
    before, other_images = snapshot(), cell("b")["fingerprints"] | {"dataset": "other"}
    for new, message in (
        (cell("b", attack="cw", robust=[1, 0]), "where the board has 4"),
        (cell("b", fingerprints=other_images), "other images"),
        (failed("a"), "would replace one"),
    ):
        with pytest.raises(robench.UsageError, match=message):
            board.add([cell("c"), new])
    assert snapshot() == before
    board.add([cell("a", attack="cw")])
    assert [each["attack"] for each in json.loads(robench.report("board", format="json"))] == ["pgd20", "cw"]

    shutil.rmtree("board/entries")
    Path("board/README.md").write_text("My own.")
    with pytest.raises(robench.UsageError, match="would be lost"):
        board.add([cell("a")])


def test_entries_of_other_releases_share_a_table_if_the_weights_agree():
    def later(name, weights):
        return cell(
            name, model_weights=weights, fingerprints=cell(name)["fingerprints"] | {"model": "new", "attack": "new"}
        )

    Board.at(Path("board")).add([cell("a", model_weights="same"), later("b", "same"), later("c", "other")])
    first, second = robench.report("board", table="attacks").split("\n**Clean and")
    assert "| a " in first and "| b " in first and "| c " in second and "different versions of the code" in first


def test_a_new_run_of_the_baseline_joins_its_row_of_the_published_board():
    (row,) = robench.run(attack="pgd20:steps=1", n=500).itertuples()
    report = robench.report(BOARDS[0], "runs", table="attacks", seed=0, eps="8/255", defense="none")
    (line,) = (each for each in report.splitlines() if each.startswith("| none"))
    assert f"| {100 * row.robust:.1f} [" in line and " - " not in line and "code in brackets" not in report


def test_names_that_a_file_system_would_confuse_get_files_of_their_own():
    names = [entry_name(cell(name)) for name in ("a-b", "a_b", "A-b", "a:b", "../a/b", "猫", "狗", "a" * 300)]
    assert len(set(names)) == len(names) and all(Path(name).name == name and len(name) < 140 for name in names)

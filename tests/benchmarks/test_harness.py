"""The benchmarks' harness does real rounds and judges honestly. No time is asserted."""

import json

import pytest

from benchmarks import figures, page
from benchmarks.contenders import LATTICE, PLAIN, SECAGG, SECRET_SHARING
from benchmarks.figures import Figure, Sheet
from benchmarks.race import Race


@pytest.fixture(autouse=True)
def _restore_flowers_log_level(caplog):
    caplog.set_level("WARNING", "flwr")


def test_every_contender_reaches_the_mean_in_one_federation():
    laps = Race.local([PLAIN, SECAGG, SECRET_SHARING, LATTICE], sites=4, values=2000).run(1)
    assert all(0 < each.error < 1e-4 for each in laps.values())
    assert all(each.median("bytes_up") > 4 * 2000 for each in laps.values())


def test_a_round_with_dropout_is_compared_with_the_mean_of_the_rest():
    race = Race.local([SECRET_SHARING], sites=5, values=2000)
    race.run(1)
    assert race.lap(SECRET_SHARING, dropped=2).error < 1e-6
    with pytest.raises(RuntimeError, match="no model"):
        race.lap(SECRET_SHARING, dropped=3)


@pytest.mark.parametrize(
    ("value", "missed"), [(1, True), (2, False), (4, True), (float("nan"), True)]
)
def test_a_figure_outside_its_target_is_missed(value, missed):
    assert Figure("ratio", value, "×", at_most=3, at_least=2).missed == missed


def test_a_missed_target_is_saved_and_fails_the_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(figures, "OUT", tmp_path)
    sheet = Sheet("trial")
    sheet.add("ratio", 2.5, "×", at_most=2)
    with pytest.raises(SystemExit, match="1"):
        sheet.finish()
    assert "ratio: 2.5×  [at most 2×: MISSED]" in capsys.readouterr().out
    assert json.loads((tmp_path / "trial.json").read_text())["figures"][0]["missed"]


@pytest.mark.parametrize("name", [*figures.BENCHMARKS, "machine"])
def test_the_page_has_a_block_for_each_table(name):
    text = page.replace_block(page.PAGE.read_text(encoding="utf-8"), name, ["new"])
    assert f"<!-- {name} -->\nnew\n\n<!-- end -->" in text


def test_a_table_keeps_its_rows_and_an_empty_one_gets_all():
    measured = {"a": "1 s", "b": "2 s"}
    assert page.table("", measured)[2:] == ["| a | 1 s |", "| b | 2 s |"]
    block = "| Figure | Measured |\n|---|---|\n| b | 9 s |\n"
    assert page.table(block, measured)[2:] == ["| b | 2 s |"]
    with pytest.raises(SystemExit, match="no benchmark gives"):
        page.table(block, {"a": "1 s"})

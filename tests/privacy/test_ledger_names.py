"""Spellings of one name share a budget. The names are made up."""

import hmac
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from flower_secure.clients.dp.budget import Budget, BudgetSettings
from flower_secure.errors import Refusal
from flower_secure.privacy.accounting import GaussianEvent, spent_epsilon
from flower_secure.privacy.ledger import Ledger
from flower_secure.privacy.ledger_file import content_digest
from flower_secure.privacy.ledger_statement import describe, read_statements
from flower_secure.sums.gate import Gate
from flower_secure.sums.rules import SiteRules

SPEND = GaussianEvent(4.0)
NAME = "Süd ward"
ALIKE = [
    "SÜD WARD",
    " Süd  ward\t",
    "Su\u0308d ward",
    "Su\u200b\u0308d\u00a0ward",
    "\ufeffSüd wa\u00adrd\ufe0f\u3164",
    "\uff33üd ward",
]


def charge(path, name, cap=1.0, unit="patient"):
    Ledger(path, name, cap, unit=unit).charge(1, [SPEND], unit=unit, mode="local")


@pytest.mark.parametrize("other", ALIKE, ids=ascii)
def test_another_spelling_gets_no_fresh_budget_and_no_fresh_rounds(other, tmp_path):
    charge(path := tmp_path / "ledger.db", NAME)
    with pytest.raises(Refusal, match="budget-spent"):
        charge(path, other)
    for name, patient, pool in [(NAME, NAME, [0]), (other, other, [0]), (NAME, other, [])]:
        with Ledger(path, name, 1.0).transaction() as account:
            assert account.admit([patient], 2) == pool


def test_names_that_look_different_stay_apart(tmp_path):
    for name in (names := ["Sud ward", "Süd ward", "Süd ward 2", "Südward"]):
        charge(tmp_path / "ledger.db", name)
    assert [each.dataset for each in read_statements(tmp_path / "ledger.db")] == names


def test_two_spellings_of_an_id_in_one_table_count_as_one_round(tmp_path):
    with Ledger(tmp_path / "ledger.db", "a", 1.0).transaction() as account:
        assert [account.admit(["p1", "P1 "], 2) for _ in range(3)] == [[0, 1], [0, 1], []]


def format_1(folder, units=("patient", "patient"), progress="1"):
    """Give a ledger of format 1 in which run 9 and patient "P1" had a round under two spellings."""
    path = Path(shutil.copy(Path(__file__).parents[1] / "formats/1/ledger.db", folder))
    path.chmod(0o600)
    with closing(sqlite3.connect(path)) as database, database:
        (key,) = database.execute("SELECT key FROM tag_key").fetchone()
        for name, unit, cap in zip(["LAB", "lab "], units, [3.0, 1.5], strict=True):
            tag = hmac.digest(hmac.digest(key, name.encode(), "sha256"), b"P1", "sha256")[:16]
            database.execute("INSERT INTO datasets VALUES (?, ?, ?, 1e-5)", (name, unit, cap))
            database.execute(
                "INSERT INTO events VALUES (NULL, ?, '9', 'local', '2026', 4, 1, 1)", [name]
            )
            database.execute("INSERT INTO patients VALUES (?, ?, 1)", (name, tag))
            database.execute("INSERT INTO runs VALUES (?, '9', ?)", (name, progress))
        database.execute("UPDATE seal SET digest = ?", [content_digest(database, 1)])
    return path


def test_the_spellings_in_an_old_ledger_add_up(tmp_path):
    lab, _ = read_statements(path := format_1(tmp_path))
    assert (lab.epsilon, lab.cap, len(lab.runs)) == (spent_epsilon([SPEND] * 2, 1e-5), 1.5, 1)
    assert list(describe(lab))[:2] == ["Data set 'lab '", "  Also spelt 'LAB'"]
    with pytest.raises(Refusal, match="budget-spent"):
        charge(path, "Lab", cap=1.5)
    with Ledger(path, "Lab", 1.5).transaction() as account:
        assert [account.admit([id], 3) for id in ("P1", "p1", "P1")] == [[0], [], []]


def test_so_do_the_rounds_of_a_run(tmp_path):
    def take_round(ledger):
        plan = BudgetSettings(1.0, 1e-5, 4, 1, 1.0, 5, "constant")
        budget = Budget(plan, Gate(SiteRules(ledger=ledger), 9), 9, False, None, 1)
        with budget.gate.account() as run:
            return budget.round_price(run, 5)[1].rounds

    take_round(first := Ledger(tmp_path / "a", "a", 9.0))
    with first.transaction() as account:
        stored = json.loads(account.progress(9))
    del stored["part"], stored["plan"]["batch_size"]
    ledger = Ledger(format_1(tmp_path, progress=json.dumps(stored)), "Lab", 9.0)
    assert [take_round(ledger) for _ in range(2)] == [3, 4]


def test_spellings_in_two_units_are_shown_apart_and_spend_no_more(tmp_path):
    path = format_1(tmp_path, units=("patient", "site"))
    assert [each.unit for each in read_statements(path)] == ["patient", "site", "patient"]
    with pytest.raises(Refusal, match=r"ledger-unit: .*'lab '"):
        charge(path, "LAB", cap=9.0)

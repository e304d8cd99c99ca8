"""What a ledger holds beside its spends: exact figures, and answers that may be sent again."""

import math
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

from flower_secure.errors import Refusal, SettingError
from flower_secure.privacy.accounting import GaussianEvent, calibrate_noise, spent_epsilon
from flower_secure.privacy.ledger import Ledger
from flower_secure.privacy.ledger_statement import ExactFigure, read_statements

ANSWER = b"a noised vector " * 4096


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "ledger.db", "ward", 1.0)


def test_a_repeated_exact_figure_is_one_entry_with_a_count(ledger, monkeypatch):
    monkeypatch.setattr("flower_secure.privacy.ledger.now", iter("12345").__next__)
    ledger.note_exact(1, "evaluation", ["loss", "auc"])
    ledger.note_exact(2, "evaluation", ["loss", "auc"])
    ledger.note_exact(1, "refusal")
    ledger.note_exact(1, "evaluation", ["auc", "loss"])
    replace(ledger, dataset="x-ray").note_exact(1, "refusal")
    ward, _ = read_statements(ledger.path)
    assert ward.exact == (
        ExactFigure(1, "evaluation", ("auc", "loss"), 2, "1", "4"),
        ExactFigure(2, "evaluation", ("auc", "loss"), 1, "2", "2"),
        ExactFigure(1, "refusal", (), 1, "3", "3"),
    )
    assert (ward.runs, ward.epsilon) == ((), 0)


def test_an_exact_figure_stores_the_terms_only_as_the_first_entry(ledger):
    replace(ledger, unit="site").note_exact(1, "clear")
    replace(ledger, cap=9).note_exact(1, "clear")
    (ward,) = read_statements(ledger.path)
    assert (ward.unit, ward.cap, ward.exact[0].times) == ("site", 1.0, 2)


@pytest.mark.parametrize(
    ("kind", "names", "fault"),
    [("other", [], "kind"), ("evaluation", "loss", "names"), ("evaluation", [0.731], "names")],
)
def test_a_bad_exact_figure_is_named_without_its_value(ledger, kind, names, fault):
    with pytest.raises(SettingError, match=f"^{fault} = ") as raised:
        ledger.note_exact(1, kind, names)
    assert "0.731" not in str(raised.value)


def test_a_budget_spent_in_shares_fills_a_cap_of_just_its_size(ledger):
    noise = calibrate_noise(1.0, 1e-5, 1.0, 1)
    ledger = replace(ledger, cap=spent_epsilon([GaussianEvent(noise)], 1e-5))
    shares = [GaussianEvent(noise / math.sqrt(part / 666)) for part in range(1, 37)]
    with ledger.transaction() as account:
        for step, share in enumerate(shares):
            account.charge(1, [share], unit="patient", mode="local", reserve=shares[step + 1 :])
        with pytest.raises(Refusal, match="budget-spent"):
            account.charge(1, [GaussianEvent(1e4)], unit="patient", mode="local")
    assert read_statements(ledger.path)[0].epsilon == ledger.cap


def test_an_answer_is_kept_for_its_data_set_and_only_with_its_charge(ledger):
    def answer(value):
        with ledger.transaction() as account:
            account.keep("step", value)
            account.charge(1, [GaussianEvent(6.0)], unit="patient", mode="local")

    answer(b"first")
    answer(ANSWER)
    with pytest.raises(Refusal, match="budget-spent"):
        answer(b"not paid for")
    with ledger.transaction() as account:
        assert (account.recall("step"), account.recall("other")) == (ANSWER, None)
    with replace(ledger, dataset="lab").transaction() as account:
        assert account.recall("step") is None


@pytest.mark.parametrize(
    "harm", ["UPDATE kept_values SET value = x'00'", "DELETE FROM kept_values"]
)
def test_a_damaged_answer_is_found_on_recall_and_not_read_before(ledger, harm):
    with ledger.transaction() as account:
        account.keep("step", ANSWER)
    with closing(sqlite3.connect(ledger.path, isolation_level=None)) as database:
        database.execute(harm)
    ledger.note_exact(1, "refusal")
    with pytest.raises(Refusal, match="ledger-damaged"), ledger.transaction() as account:
        account.recall("step")

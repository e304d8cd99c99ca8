"""The ledger of format 1 migrates whole, and the sample of format 2 opens. Their data are made up.

Never write a sample again.
"""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from flower_secure.errors import Refusal
from flower_secure.privacy.accounting import GaussianEvent
from flower_secure.privacy.ledger import Ledger
from flower_secure.privacy.ledger_file import content_digest
from flower_secure.privacy.ledger_repair import LedgerRepair
from flower_secure.privacy.ledger_statement import ApprovedJob, Spend, describe, read_statements

TRAINING, SPEND = GaussianEvent(2.0, 0.1, 10), GaussianEvent(9.0)


def sample(version, folder):
    shutil.copyfile(Path(__file__).parent / str(version) / "ledger.db", folder / "ledger.db")
    return Ledger(folder / "ledger.db", "ward", 4.0)


def query(ledger, statement):
    with closing(sqlite3.connect(ledger.path)) as database:
        return database.execute(statement).fetchall()


def test_format_1_is_read_without_a_change(tmp_path):
    ledger = sample(1, tmp_path)
    before = ledger.path.read_bytes()
    assert (ledger.events(7, "train"), ledger.events(7, "evaluate")) == ([TRAINING], [])
    (ward,) = read_statements(ledger.path)
    assert [(s.purpose, s.colluders, s.has_ids) for s in ward.spends] == [("train", None, None)]
    assert "Whether exact figures left is unknown" in "\n".join(describe(ward))
    assert ledger.path.read_bytes() == before


def test_the_first_write_migrates_all_of_format_1(tmp_path):
    ledger = sample(1, tmp_path)
    tables = ("datasets", "runs", "patients", "tag_key")
    before = {table: query(ledger, f"SELECT * FROM {table}") for table in (*tables, "events")}
    assert all(before.values())
    ledger.note_exact(8, "refusal")
    assert query(ledger, "PRAGMA user_version") == [(2,)]
    for table in tables:
        assert query(ledger, f"SELECT * FROM {table}") == before[table]
    events = [(*row, "train", None, None) for row in before["events"]]
    assert query(ledger, "SELECT * FROM events") == events
    (ward,) = read_statements(ledger.path)
    assert ward.exact_since <= ward.exact[0].first


def test_a_refused_first_write_leaves_format_1_as_it_was(tmp_path):
    ledger = sample(1, tmp_path)
    before = ledger.path.read_bytes()
    with pytest.raises(Refusal, match="budget-spent"):
        ledger.charge(8, [GaussianEvent(0.5)], unit="patient", mode="local")
    assert ledger.path.read_bytes() == before


def test_colluders_that_format_1_did_not_store_are_shown_as_unknown(tmp_path):
    ledger = sample(1, tmp_path)
    with closing(sqlite3.connect(ledger.path)) as database, database:
        database.execute("UPDATE events SET mode = 'distributed'")
        database.execute("UPDATE seal SET digest = ?", [content_digest(database, 1)])
    ledger.charge(8, [SPEND], unit="patient", mode="distributed", colluders=2)
    total, old, new = [line for line in describe(*read_statements(ledger.path)) if "holds" in line]
    assert "an unknown number of other sites" in total
    assert "an unknown number of other sites" in old
    assert "at most 2 other sites" in new


def test_the_sample_of_format_2_opens(tmp_path):
    ledger = sample(2, tmp_path)
    (ward,) = read_statements(ledger.path)
    assert ward.spends == (
        Spend("train", "distributed", 2, True, (TRAINING,)),
        Spend("evaluate", "local", 0, False, (SPEND,)),
    )
    assert [(f.run_id, f.kind, f.names, f.times) for f in ward.exact] == [
        (8, "evaluation", ("auc", "loss"), 2)
    ]
    with ledger.transaction(create=False) as account:
        assert (account.progress(7), account.recall("step 0")) == ("1", b"noised")
        assert account.admit(["p1", "p2"], limit=1) == [1]


def test_a_runs_job_is_read_from_the_sample_and_from_its_witness(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "3" / "named-job", tmp_path / "site")
    ledger = Ledger(folder / "ledger.db", "ward", 4.0, witness=folder / "ledger.db.witness")
    ((run,),) = (each.runs for each in read_statements(ledger.path))
    assert run.jobs == (ApprovedJob("5e" * 32, "Deaths by arm", ("arm", "died"), True),)
    ledger.path.unlink()
    LedgerRepair([ledger]).carry_out(whole_cap=False)
    assert read_statements(ledger.path)[0].runs == (run,)

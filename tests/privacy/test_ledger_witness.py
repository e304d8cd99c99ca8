import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from flower_secure.errors import Refusal
from flower_secure.privacy.account import Allowance
from flower_secure.privacy.accounting import GaussianEvent
from flower_secure.privacy.ledger import Ledger
from flower_secure.privacy.ledger_repair import LedgerRepair
from flower_secure.privacy.witness import witness_file

SAMPLES = Path(__file__).parents[1] / "formats"


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "ledger.db", "ward", 9.0, witness=tmp_path / "audit")


def charge(ledger, run=1):
    ledger.charge(run, [GaussianEvent(50.0)], unit="patient", mode="local")


def note_exact(ledger):
    ledger.note_exact(1, "refusal")


@pytest.mark.parametrize("write", [charge, note_exact])
@pytest.mark.parametrize("harm", ["deleted", "restored"])
def test_a_ledger_that_is_behind_is_refused_until_the_witness_is_removed(ledger, write, harm):
    write(ledger)
    left = ledger.path.read_bytes() if harm == "restored" else None
    write(ledger)
    ledger.path.write_bytes(left) if left else ledger.path.unlink()
    with pytest.raises(Refusal, match="ledger-damaged") as refusal:
        charge(ledger, run=2)
    assert (ledger.path.read_bytes() if ledger.path.exists() else None) == left
    Path(re.search("remove (.*) to go on", refusal.value.detail)[1]).unlink()
    charge(ledger, run=2)
    assert len(ledger.events(2)) == 1


def test_a_copy_with_every_spend_is_refused_if_it_lacks_a_kept_answer(ledger):
    def keep(value):
        with ledger.transaction() as account:
            account.keep("occasion", value)

    charge(ledger)
    keep(b"paid")
    copy = ledger.path.read_bytes()
    keep(b"paid")
    ledger.path.write_bytes(copy)
    keep(b"a noised answer")
    ledger.path.write_bytes(copy)
    with pytest.raises(Refusal, match="ledger-damaged"):
        keep(b"fresh noise")


def test_a_repair_closes_an_exact_execution_that_the_backup_never_knew(ledger):
    def begin(approval):
        with ledger.transaction() as account:
            Allowance(approval, 0, 1e-5, "rows").hold_to(account, 7, begins=True)

    charge(ledger)
    copy = ledger.path.read_bytes()
    begin("first")
    ledger.note_exact(1, "analysis")
    ledger.path.write_bytes(copy)
    LedgerRepair([ledger]).carry_out(whole_cap=False)
    with pytest.raises(Refusal, match="data-changed"):
        begin("second")


def test_an_older_copy_is_refused_even_after_it_has_grown_unwitnessed(ledger):
    charge(ledger)
    copy = ledger.path.read_bytes()
    charge(ledger)
    ledger.path.write_bytes(copy)
    for _ in range(3):
        charge(replace(ledger, witness=None), run=2)
    with pytest.raises(Refusal, match="ledger-damaged"):
        charge(ledger)


def test_writers_that_share_a_ledger_or_a_folder_raise_no_alarm(ledger, tmp_path):
    other = replace(ledger, path=tmp_path / "other.db")
    elsewhere = replace(ledger, witness=tmp_path / "elsewhere")
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(charge, [ledger, ledger, elsewhere, other] * 8))
    assert (len(ledger.events()), len(other.events())) == (24, 8)


def test_a_line_that_was_cut_short_neither_stops_nor_blinds_the_site(ledger):
    charge(ledger)
    copy = ledger.path.read_bytes()
    with witness_file(ledger.witness, ledger.path).open("ab") as file:
        file.write(b'\n{"format": 1, "spe\0\0')
    charge(ledger)
    ledger.path.write_bytes(copy)
    with pytest.raises(Refusal, match="ledger-damaged"):
        charge(ledger)


def test_an_unwritable_witness_is_found_before_the_spend(ledger):
    ledger.witness.touch()
    with pytest.raises(Refusal, match=r"ledger-unwritable: .*witness"):
        charge(ledger)
    assert ledger.events() == []


def test_the_sample_witness_knows_its_ledger_from_another(ledger):
    ledger.witness.mkdir()
    shutil.copyfile(SAMPLES / "2/ledger.witness", witness_file(ledger.witness, ledger.path))
    shutil.copyfile(SAMPLES / "1/ledger.db", ledger.path)
    with pytest.raises(Refusal, match="ledger-damaged"):
        charge(ledger)
    shutil.copyfile(SAMPLES / "2/ledger.db", ledger.path)
    charge(ledger)
    assert len(ledger.events(1)) == 1

"""A site's folder that release 0.1.0 made goes on, and a later witness of it opens.

The site has answered one sum on made-up rows, and its keys are throwaway. Never write it again.
"""

import shutil
from pathlib import Path

import pytest

from flower_secure.consortium.folders import SiteFolder
from flower_secure.consortium.joining import ledger_of, open_policy
from flower_secure.consortium.restoring import Repair
from flower_secure.consortium.status import About, require_current
from flower_secure.errors import Refusal
from flower_secure.flower.uplink import Uplink
from flower_secure.privacy.accounting import GaussianEvent
from flower_secure.privacy.ledger_statement import read_statements
from flower_secure.privacy.witness import witness_file
from flower_secure.trust.policy import load_policy

SAMPLES = Path(__file__).parent / "3"
SPENT = 0.11818012657


@pytest.fixture
def restore(tmp_path, monkeypatch):
    def put_back():
        shutil.rmtree(site.folder, ignore_errors=True)
        shutil.copytree(SAMPLES / "site-of-0.1.0", site.folder)
        (site.folder / "ledger.witness").rename(witness_file(site.folder, site.ledger))
        return site

    site = SiteFolder(tmp_path / "north")
    monkeypatch.setenv("FLWR_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(Uplink, "about", lambda _: About(time=0).model_dump_json())
    return put_back


def spent_after_repair(site):
    Repair(site, whole_cap=False).carry_out()
    require_current(open_policy(site), {})
    return read_statements(site.ledger)[0].epsilon


def test_it_gets_a_witness_that_knows_what_it_had_spent(restore, tmp_path):
    policy = open_policy(site := restore())
    assert policy.witness.is_relative_to(tmp_path / "home")
    assert not list(site.folder.glob("*.witness"))
    require_current(policy, {})
    site.ledger.unlink()
    assert spent_after_repair(site) == pytest.approx(SPENT)


def test_its_backup_from_before_the_upgrade_is_noticed(restore):
    ledger = ledger_of(open_policy(site := restore()))
    ledger.charge(7, [GaussianEvent(9.0)], unit="patient", mode="local")
    spent = read_statements(site.ledger)[0].epsilon
    with pytest.raises(Refusal, match="site repair"):
        require_current(open_policy(restore()), {})
    assert spent_after_repair(site) == spent > SPENT


def test_a_ledger_that_was_lost_before_the_upgrade_costs_the_cap(restore):
    (site := restore()).ledger.unlink()
    assert spent_after_repair(site) >= 3


def test_the_sample_witness_and_signed_head_open(restore, monkeypatch):
    about = About(time=0, head=(SAMPLES / "signed-head").read_text())
    monkeypatch.setattr(Uplink, "about", lambda _: about.model_dump_json())
    witness = open_policy(site := restore()).witness
    assert not Repair(site, whole_cap=False).is_known
    shutil.copytree(SAMPLES / "witness", witness, dirs_exist_ok=True)
    assert 2 < spent_after_repair(site) < 2.05


def test_a_policy_and_a_ledger_with_two_data_sets_open(restore, tmp_path):
    site = restore()
    for sample in (SAMPLES / "data-sets").iterdir():
        shutil.copyfile(sample, site.folder / sample.name)
    policy = load_policy(site.policy)
    assert policy.witness.resolve() == tmp_path / "witness"
    assert (policy.proxy, policy.dp.one_row_per_patient) == ("http://proxy.example:3128", True)
    assert policy.data_sets == {"north": site.folder / "north.csv", "xrays": site.folder / "xrays"}
    first, second = (policy.rules({}, name).ledger for name in policy.data_sets)
    assert (first.cap, second.cap, second.shared_cap) == (3, 1, None)
    assert first.events(7) == second.events(8) == [GaussianEvent(9.0)]
    assert [figure.kind for figure in read_statements(site.ledger)[1].exact] == ["update"]
    with first.transaction(create=False) as account:
        assert account.recall("step 0") == b"noised"

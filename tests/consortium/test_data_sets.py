"""A site's named data sets, their own caps, and the cap that they share."""

from contextvars import copy_context

import pytest
from flwr.app import Message, RecordDict

from flower_secure.clients.node import worker
from flower_secure.consortium.joining import ledger_of, open_policy
from flower_secure.errors import FileError, Refusal, SettingError
from flower_secure.privacy.accounting import GaussianEvent, calibrate_noise
from flower_secure.privacy.ledger_statement import read_statements
from flower_secure.training.images.reading import read_images
from flower_secure.trust.approval import JOB_KEY, DataFile
from tests.consortium.parties import ODDS, write_patients
from tests.consortium.test_approvals import Coordinator
from tests.consortium.worker_grid import task_of
from tests.images import write_listing

NORTH = ["north"]


def add_set(parties, name, cap, top=""):
    write_patients(parties.folder / f"{name}.csv", len(name), 300)
    policy = parties.site("north").policy
    table = f'\n[data-sets.{name}]\ndata = "../{name}.csv"\nepsilon-cap = {cap}\n'
    policy.write_text(top + policy.read_text() + table)


def spend(parties, data_set, epsilon):
    ledger = ledger_of(open_policy(parties.site("north")), data_set)
    event = GaussianEvent(calibrate_noise(epsilon, 1e-5, 1.0, 1))
    ledger.charge(1, [event], unit="patient", mode="local")


def test_a_job_reads_and_charges_the_data_set_that_its_approval_names(parties):
    add_set(parties, "wards", 2)
    parties.approve(plan := parties.plan(ODDS))
    assert "300 of its 300 rows" in parties.approve(plan, "--data-set", "wards", at=NORTH)
    coordinator = Coordinator(parties, plan)
    coordinator.add_up(coordinator.first_asks())
    first, wards = read_statements(parties.site("north").ledger)
    assert (first.epsilon, wards.dataset, wards.cap) == (0, "wards", 2)
    assert wards.epsilon > 0
    # The execution cannot go on with the rows of another.
    parties.approve(plan, at=NORTH)
    assert Coordinator(parties, plan).refused("data-changed") == 1


def test_the_death_of_a_jobs_process_is_recorded_for_its_own_data_set(parties, tmp_path):
    add_set(parties, "wards", 2)
    parties.approve(plan := parties.plan(ODDS), "--data-set", "wards", at=NORTH)
    job, policy = Coordinator(parties, plan).job.terms.job, parties.site("north").policy
    task = task_of(Message(RecordDict(), 101, "query"), b"", override_config={JOB_KEY: job})
    config = {"secure-policy": str(policy)}
    order = worker.Order(policy=policy, node_config=config, folder=tmp_path, failed_start=0)
    copy_context().run(worker.answer, order.model_dump_json(), task.to_bytes(), len)
    statements = read_statements(parties.site("north").ledger)
    assert [each.dataset for each in statements if each.exact] == ["wards"]


def test_a_data_set_keeps_to_its_own_cap(parties):
    add_set(parties, "wards", 0.5)
    with pytest.raises(Refusal, match=r"past its cap of 0\.5"):
        parties.approve(parties.plan(), "--data-set", "wards", at=NORTH)
    with pytest.raises(Refusal, match=r"cap of 0\.5"):
        spend(parties, "wards", 1)


def test_data_sets_share_the_sites_cap_even_with_one_that_has_left_the_policy(parties):
    before = (policy := parties.site("north").policy).read_text()
    add_set(parties, "wards", 3)
    spend(parties, "wards", 2.9)
    policy.write_text(before)
    with pytest.raises(Refusal, match="the total of all data sets"):
        parties.approve(parties.plan(), at=NORTH)
    with pytest.raises(Refusal, match="shared cap of 3"):
        spend(parties, "", 1)


def test_disjoint_data_sets_each_have_their_cap_and_none_has_more_than_the_site(parties):
    add_set(parties, "wards", 9, top="disjoint-data-sets = true\n")
    spend(parties, "wards", 2.9)
    assert "Approved" in parties.approve(parties.plan(epsilon=2.9), at=NORTH)
    spend(parties, "", 2.9)
    with pytest.raises(Refusal, match="cap of 3"):
        spend(parties, "wards", 1)


def test_a_data_set_must_be_named_once_and_rightly(parties):
    add_set(parties, "wards", 1)
    for flags in (["--data-set", "ward"], ["--data", parties.folder / "wards.csv"]):
        with pytest.raises(SettingError, match="--data-set"):
            parties.approve(parties.plan(), *flags, at=NORTH)
    add_set(parties, "North", 1)
    with pytest.raises(FileError, match="two data sets of one name"):
        open_policy(parties.site("north"))


def test_a_folder_of_images_is_data_and_changes_with_any_file_in_it(tmp_path):
    listing = write_listing(tmp_path / "xrays.csv", 4)
    assert read_images(tmp_path).captions == read_images(listing).captions
    data = DataFile.at(tmp_path)
    assert data.is_unchanged
    next(tmp_path.rglob("*.png")).write_bytes(b"another")
    assert not data.is_unchanged

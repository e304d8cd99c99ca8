"""The files of a consortium, a study and a training on images open. Never write them again."""

import json
import shutil
from pathlib import Path

import pytest

from flower_secure.analyses import rehearse_study
from flower_secure.consortium.folders import CoordinatorFolder
from flower_secure.consortium.founding import AUTHORITY_CONTEXT
from flower_secure.consortium.records import CoordinatorWitness, JobRecord, all_records
from flower_secure.consortium.running import read_job
from flower_secure.errors import FileError
from flower_secure.tables.database import read_query
from flower_secure.tables.schema import load_schema
from flower_secure.tables.snapshot import load_features, load_table
from flower_secure.training.images.backbone import load_stored
from flower_secure.trust.approval import Approval
from flower_secure.trust.documents import read
from flower_secure.trust.identity import AuthorityKey
from flower_secure.trust.roster import Invitation, Roster, SiteCard
from tests.consortium.parties import write_patients
from tests.consortium_files import PASSPHRASE

SAMPLES = Path(__file__).parent / "2" / "consortium"
KINDS = {
    "approval.json": Approval,
    "ca-key.json": AuthorityKey,
    "card.json": SiteCard,
    "invitation.json": Invitation,
    "job.json": JobRecord,
    "roster.json": Roster,
}


@pytest.mark.parametrize("name", KINDS)
def test_a_document_opens_and_a_newer_one_is_refused(name, tmp_path):
    fields = json.loads((SAMPLES / name).read_bytes())
    assert read(SAMPLES / name, KINDS[name]).fingerprint == fields["fingerprint"]
    (tmp_path / name).write_text(json.dumps(fields | {"format": 2}))
    with pytest.raises(FileError, match="upgrade"):
        read(tmp_path / name, KINDS[name])


def test_a_record_says_that_its_job_was_exact():
    assert read(SAMPLES.parents[1] / "3/exact-job.json", JobRecord).exact


def test_the_authoritys_key_unlocks():
    lock = read(SAMPLES / "ca-key.json", AuthorityKey).lock
    assert b"PRIVATE KEY" in lock.open(AUTHORITY_CONTEXT, PASSPHRASE)


def test_the_plans_still_are_the_jobs_that_were_approved():
    roster, approval = (
        read(SAMPLES / "roster.json", Roster),
        read(SAMPLES / "approval.json", Approval),
    )
    assert read_job(SAMPLES / "plan.toml", roster).terms.job == approval.terms.job
    assert read_job(SAMPLES / "training.toml", roster).settings.rounds == 2


def test_a_studys_results_keep_their_keys(tmp_path):
    folder = shutil.copytree(SAMPLES, tmp_path / "study")
    files = [write_patients(tmp_path / f"{seed}.csv", seed) for seed in range(3)]
    rehearse_study(folder / "plan.toml", files, out=tmp_path / "out")
    for name, folder in {"results.json": "out", "outside-epsilon.json": "out/private"}.items():
        then, now = (json.loads((f / name).read_bytes()) for f in (SAMPLES, tmp_path / folder))
        assert then["format"] == now["format"]
        assert then.keys() <= now.keys()


def test_features_open():
    rows, encoding = load_stored(SAMPLES.with_name("features.safetensors"))
    assert (rows.features.trace(), rows.labels.tolist(), rows.count_patients()) == (3, [0, 1, 1], 2)
    assert encoding == "0" * 64


@pytest.mark.parametrize(
    ("keys", "job"),
    [("", "cfa2ebab24a6610a"), ('noise = "distributed"\npublic-size = 1000\n', "4c96afbfe1e5233c")],
)
def test_a_trainings_hash_is_the_one_that_was_approved(keys, job, tmp_path):
    plan = shutil.copytree(SAMPLES, tmp_path / "job") / "training.toml"
    plan.write_text(plan.read_text() + keys)
    assert read_job(plan, read(SAMPLES / "roster.json", Roster)).terms.job.startswith(job)


def test_an_approval_keeps_the_sites_own_keys():
    old, new = (
        read(path / "approval.json", Approval) for path in (SAMPLES, SAMPLES.parents[1] / "3")
    )
    assert [(a.reply_seconds, a.one_row_per_patient) for a in (old, new)] == [
        (None, False),
        (5, True),
    ]


def test_an_approval_and_a_record_keep_their_members():
    folder = SAMPLES.parents[1] / "3" / "members"
    approval, record = (
        read(folder / "approval.json", Approval),
        read(folder / "job.json", JobRecord),
    )
    assert approval.terms.members == record.members == ("north", "south", "west")
    assert (approval.data_set, record.columns) == ("wards", ("age",))


def test_an_approval_keeps_its_max_weight():
    assert read(SAMPLES.parents[1] / "3/max-weight.json", Approval).terms.max_weight == 50_000


def test_an_approval_opens_with_its_snapshot():
    (path,) = (folder := SAMPLES.parents[1] / "3" / "approvals").glob("*.json")
    approval = read(path, Approval)
    approval.require_valid(approval.roster, folder)
    table = load_table(folder / approval.snapshot.path, load_schema(SAMPLES / "schema.toml"))
    assert table.numbers("age")[:2].tolist() == [61, 47.5]
    assert (table.codes("died").tolist(), table.count_patients()) == ([1, 0, -1], 2)
    assert approval.allowance.data == approval.snapshot.digest


def test_a_snapshot_of_features_opens():
    rows, encoding = load_features(SAMPLES.parents[1] / "3" / "features.snapshot")
    assert (rows.features.trace(), rows.labels.tolist(), rows.count_patients()) == (3, [0, 1, 1], 2)
    assert encoding == "0" * 64


def test_a_query_runs(tmp_path):
    query = Path(shutil.copy(SAMPLES.parents[1] / "3" / "query.sql", tmp_path))
    for name in ("ward.db", "password"):
        (tmp_path / name).touch()
    rows = [column.by_row() for column in read_query(query).columns]
    assert rows == [["9007199254740993"], ["61.5"], ["A"], [""]]


def test_a_coordinators_witness_puts_back_its_roster_and_its_record(tmp_path):
    copy = shutil.copytree(SAMPLES.parents[1] / "3/coordinator", tmp_path / "copy")
    (hub := CoordinatorFolder(tmp_path / "hub")).folder.mkdir()
    hub.witness_path.write_text((copy / "witness-path").read_text().replace("/srv", str(copy)))
    assert CoordinatorWitness(hub).repair()
    assert hub.read_roster() == read(SAMPLES / "roster.json", Roster)
    assert [record.columns for record in all_records(hub.jobs)] == [("age",)]

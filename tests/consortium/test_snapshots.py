"""An approval reads the data once. Its run reads only the snapshot, which goes when it goes."""

import os
import shutil
import sys
from contextlib import suppress
from dataclasses import replace
from io import StringIO
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from flwr.app import Message, RecordDict

from flower_secure.analyses import rehearse_study
from flower_secure.clients.node import study_app
from flower_secure.clients.node.supernode import Node
from flower_secure.consortium import status
from flower_secure.consortium.jobs import study as study_job
from flower_secure.consortium.running import read_job
from flower_secure.errors import FileError, MismatchError, RoundError
from flower_secure.flower.fab import Bundle
from flower_secure.flower.uplink import Uplink
from flower_secure.tables import limits
from flower_secure.tables.lots import draw_lots
from flower_secure.tables.snapshot import load_features, load_table
from flower_secure.training.coordinator import coordinate_deployment
from flower_secure.trust import documents
from flower_secure.trust.approval import DataFile, all_approvals, approval_file
from tests.consortium.parties import NAMES, ODDS, TABLE, command, write_patients
from tests.consortium.test_approvals import (
    DECLARED,
    TRAINING,
    Coordinator,
    grid_for,
    hub_files,
    nothing_left,
    without_ids,
)
from tests.consortium.worker_grid import WorkerGrid
from tests.databases import KINDS, new_database
from tests.deployment.marking_app import MarkingApp

RISK = {"name": "risk", "kind": "prediction", "outcome": "died"}
NORTH = ["north"]


def snapshots(parties, name="north"):
    return list(parties.site(name).approvals.glob("*.snapshot"))


def stored_table(parties, plan):
    parties.approve(plan, at=NORTH)
    schema = read_job(plan, parties.hub.read_roster()).study.schema
    table = load_table(*snapshots(parties), schema)
    command("site", "withdraw", approval_of(parties).terms.job, "--dir", parties.folder / "north")
    return table


def approval_of(parties, name="north"):
    (approval,) = all_approvals(parties.site(name).approvals)
    return approval


def rewrite(parties, name="north", **fields):
    approval = approval_of(parties, name).model_copy(update=fields)
    documents.replace({approval_file(parties.site(name).approvals, approval.terms.job): approval})


def train(parties, plan, grid=None):
    job = read_job(plan, parties.hub.read_roster())
    own = {"out": str(parties.folder / "out"), **hub_files(parties)}
    coordinate_deployment(grid or grid_for(parties, job), replace(job.settings, **own))


@pytest.fixture
def problems(parties, monkeypatch):
    monkeypatch.setattr(Uplink, "about", lambda _: "not a SuperLink")
    return lambda: " ".join(status.of_site(parties.site("north")).problems)


@pytest.mark.slow
def test_a_study_gives_the_rehearsals_result_after_the_exports_changed_or_vanished(parties):
    plan = parties.plan(ODDS, RISK, epsilon="exact", include={"age": ">50"})
    expected = rehearse_study(plan, [parties.data(name) for name in NAMES]).findings
    parties.approve(plan, "--exact")
    parties.data("north").unlink()
    parties.data("south").write_text("mrn,age\n1,old\n")
    coordinator = Coordinator(parties, plan)
    found = coordinator.study.run(coordinator.add_up)
    assert {name: each.data for name, each in found.items()} == {
        name: each.data for name, each in expected.items()
    }


def test_a_training_needs_no_export_and_is_too_large_only_in_private(parties, monkeypatch):
    parties.approve(plan := parties.plan(training=TRAINING))
    parties.data("south").unlink()
    train(parties, plan)
    assert parties.statement("south").epsilon > 0.9
    monkeypatch.setattr(limits, "FEATURE_VALUES", 1000)
    with pytest.raises(FileError, match="values when encoded"):
        parties.approve(plan, at=NORTH)


def test_a_snapshot_holds_only_what_the_job_reads(parties):
    rows = pd.read_csv(parties.data("north"))
    table = stored_table(parties, parties.plan(TABLE | {"columns": ["age"]}, include={"arm": "A"}))
    assert list(table.values()) == ["age", "arm"]
    np.testing.assert_array_equal(table.numbers("age"), rows["age"].where(rows["arm"] == "A"))
    assert sorted(table.patients) == list(range(400))
    assert table.rows.tolist() == list(range(2, 402))
    with pytest.raises(AssertionError, match="draws_lots"):
        draw_lots(table, "held out")


def test_a_snapshot_is_private_and_no_wider_than_its_source(parties):
    parties.site("north").approvals.mkdir(0o755)
    parties.data("south").chmod(0o444)
    parties.approve(parties.plan())
    paths = parties.site("north").approvals, *snapshots(parties), *snapshots(parties, "south")
    assert [path.stat().st_mode & 0o777 for path in paths] == [0o700, 0o600, 0o400]


def test_a_snapshot_goes_with_its_approval(parties):
    plan, north = parties.plan(), parties.folder / "north"
    command("site", "approve", plan, "--dir", north, answer="n\n")
    assert not snapshots(parties)
    parties.approve(plan, at=NORTH)
    (first,) = snapshots(parties)
    parties.approve(plan)
    assert [path == first for path in snapshots(parties)] == [False]
    command("site", "withdraw", approval_of(parties).terms.job[:8], "--dir", north)
    assert not snapshots(parties)
    assert snapshots(parties, "south")
    parties.admit(parties.join("east"))
    parties.accept("south")
    assert not snapshots(parties, "south")


def test_a_failed_or_killed_approval_leaves_the_earlier_one_and_no_rows(parties, monkeypatch):
    parties.approve(plan := parties.plan(), at=NORTH)
    folder, killed = parties.site("north").approvals, parties.folder / "killed"
    before = {path.name: path.read_bytes() for path in folder.iterdir()}

    def fail(_documents):
        shutil.copytree(folder, killed)
        raise FileError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(documents, "replace", fail)
        with pytest.raises(FileError, match="is full"):
            parties.approve(plan, at=NORTH)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before
    shutil.copytree(killed, folder, dirs_exist_ok=True)
    for ending in ("lock", "draft"):
        (folder / f".flower-secure-{'0' * 16}.{ending}").write_text("half a snapshot")
    assert len(snapshots(parties)) == 2
    parties.accept("north")
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


def test_an_export_that_is_rewritten_while_it_is_read_is_not_approved(parties, monkeypatch):
    read = study_job.read_columns
    monkeypatch.setattr(
        study_job,
        "read_columns",
        lambda p, *more, **keys: read(write_patients(p, 9), *more, **keys),
    )
    with pytest.raises(FileError, match="changed while it was read"):
        parties.approve(parties.plan(), at=NORTH)


def test_an_execution_goes_on_under_a_new_approval_only_with_the_same_rows(parties):
    parties.approve(plan := parties.plan(ODDS))
    first = Coordinator(parties, plan)
    first.add_up(first.first_asks())
    pd.read_csv(data := parties.data("north")).assign(note="unread").to_csv(data, index=False)
    parties.approve(plan, at=NORTH)
    Coordinator(parties, plan).add_up(first.first_asks())
    write_patients(data, seed=99)
    parties.approve(plan, at=NORTH)
    assert Coordinator(parties, plan).refused("data-changed") == 1


@pytest.mark.slow
def test_a_training_keeps_to_the_rows_that_it_began_on(parties):
    parties.approve(plan := parties.plan(training=TRAINING | {"rounds": 3}))
    grid = grid_for(parties, read_job(plan, parties.hub.read_roster()))
    deliver, spent = grid.send_and_receive, []

    def approving_anew(messages, timeout=None):
        if parties.statement("north").runs and not spent:
            spent.append(parties.statement("north").epsilon)
            write_patients(parties.data("north"), seed=99)
            parties.approve(plan, at=NORTH)
        return deliver(messages)

    grid.send_and_receive = approving_anew
    with suppress(RoundError):
        train(parties, plan, grid)
    assert "data-changed" in parties.refusals("north")
    assert [parties.statement("north").epsilon] == spent


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(b"other")])
def test_a_lost_snapshot_stops_the_job_before_any_charge(parties, problems, harm):
    parties.approve(plan := parties.plan(ODDS))
    write_patients(parties.data("north"), seed=5)
    assert "approve" not in problems()
    harm(*snapshots(parties))
    assert Coordinator(parties, plan).refused("data-changed") == 1
    assert nothing_left(parties)
    assert "is lost or damaged: approve it again" in problems()


@pytest.mark.parametrize("keys", [{}, {"training": TRAINING}], ids=str)
def test_a_snapshot_that_the_disk_altered_is_not_used(parties, keys):
    parties.approve(plan := parties.plan(ODDS, **keys))
    (path,), snapshot = snapshots(parties), approval_of(parties).snapshot
    path.write_bytes(path.read_bytes()[:-4] + (1 ^ path.read_bytes()[-4]).to_bytes(4, "little"))
    rewrite(parties, snapshot=snapshot.model_copy(update={"stamp": DataFile.at(path).stamp}))
    if keys:
        with pytest.raises((RoundError, MismatchError)):
            train(parties, plan)
    else:
        assert Coordinator(parties, plan).refused("data-changed")
    assert parties.refusals("north") == ["data-changed"]


def test_a_study_loads_its_rows_only_after_it_has_paid(parties, monkeypatch):
    parties.approve(plan := parties.plan(ODDS))
    paid = []

    def load(path, schema):
        paid.append(parties.statement(path.parents[1].name).epsilon)
        return load_table(path, schema)

    monkeypatch.setattr(study_app, "load_table", load)
    first = Coordinator(parties, plan)
    first.add_up([])
    first.add_up(first.first_asks())
    Coordinator(parties, plan).add_up(first.first_asks())
    assert Coordinator(parties, plan, execution=2).refused("approval-used") == 3
    assert [epsilon > 0 for epsilon in paid] == [True] * 3


APP = """
from pathlib import Path
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()

@app.query()
def query(message, context):
    text = (data := Path(context.node_config["data"])).read_text()
    if data.with_suffix(".exporting").exists():
        data.write_text(text + text)
    return Message(RecordDict({"found": ConfigRecord({"text": text})}), reply_to=message)
"""


def ask_app(parties, app):
    grid = WorkerGrid([parties.site("north").policy], Bundle.build(app.folder).content, 77)
    try:
        return grid.send_and_receive([Message(RecordDict(), 101, "query")])[0]
    finally:
        sys.modules.pop("marking_client", None)


def test_an_app_answers_only_while_its_file_is_the_approved_one(parties, problems):
    (app := MarkingApp(parties.folder / "app")).client.write_text(APP)
    parties.approve(app.folder, "--epsilon", 1, at=NORTH)
    parties.data("north").touch()
    assert ask_app(parties, app).content["found"]["text"].startswith("mrn,")
    parties.data("north").with_suffix(".exporting").touch()
    for _during_and_after in range(2):
        assert "data-changed" in ask_app(parties, app).error.reason
    assert "north.csv has changed: approve" in problems()


@pytest.mark.parametrize("kind", KINDS)
def test_a_query_is_approved_like_its_rows_and_leaves_no_trace_of_itself(parties, kind):
    (app := MarkingApp(parties.folder / "app")).client.write_text(APP)
    of_file, rows = (
        stored_table(parties, plan := parties.plan(ODDS)),
        pd.read_csv(parties.data("north")),
    )
    with new_database(kind, parties.folder) as database:
        types = {"mrn": "BIGINT", "age": "REAL", "arm": "TEXT", "died": "TEXT"}
        database.create("admissions", types, rows.to_numpy().tolist())
        query, policy = database.query("SELECT * FROM admissions"), parties.site("north").policy
        policy.write_text(policy.read_text().replace("north.csv", query.name))
        assert "query.sql fits the schema" in parties.approve(plan, at=NORTH)
        assert load_table(*snapshots(parties), of_file.schema).values().equals(of_file.values())
        assert "the 400 rows of" in parties.approve(app.folder, "--epsilon", 1, at=NORTH)
    query.unlink()
    assert pd.read_csv(StringIO(ask_app(parties, app).content["found"]["text"])).equals(
        rows.astype({"age": int})
    )
    kept = b"".join(p.read_bytes() for p in (parties.folder / "north").rglob("*") if p.is_file())
    for private in ("admissions", f"{kind}:", database.engine.url.password or "ward.db"):
        assert private.encode() not in kept


def test_a_url_is_not_taken_for_a_sites_data(parties):
    url = f"postgresql://ann:hunter2@/ward?host={parties.folder}"
    policy = parties.site("south").policy
    policy.write_text(policy.read_text().replace(str(parties.data("south")), url))
    joining = ["--dir", parties.folder / "east", "--name", "east", "--epsilon-cap", 1]
    for words in (
        ["join", parties.hub.invitation, *joining, "--data", url],
        ["approve", parties.plan(), "--dir", parties.folder / "north", "--data", url],
        ["status", "--dir", parties.folder / "south"],
    ):
        with pytest.raises(FileError, match="password-file") as failure:
            command("site", *words)
        assert "hunter2" not in str(failure.value)


def as_released(parties, name="north"):
    """Make a site's approval what release 0.1.0 stored."""
    rewrite(parties, name, snapshot=None, rows=None, reply_seconds=None)
    os.unlink(*snapshots(parties, name))


@pytest.fixture
def start(parties, monkeypatch):
    """Do what `site start` does before its node connects."""
    monkeypatch.setattr(Node, "__init__", lambda *_: None)
    monkeypatch.setattr(Node, "run", lambda *_: None)
    monkeypatch.setattr("flower_secure.flower.uplink.Uplink.about", lambda _: '{"time": 0}')
    return lambda name="north": command("site", "start", "--dir", parties.folder / name)


@pytest.mark.slow
def test_an_earlier_approval_gets_its_snapshot_and_its_execution_goes_on(parties, start, problems):
    parties.approve(plan := parties.plan(ODDS))
    rewrite(parties, rows=None)
    first = Coordinator(parties, plan)
    totals, seconds = first.add_up(first.first_asks()), approval_of(parties).reply_seconds
    spent = parties.statement("north").epsilon
    as_released(parties)
    assert "restart the node" in problems()
    start()
    parties.data("north").unlink()
    resumed = Coordinator(parties, plan)
    np.testing.assert_array_equal(resumed.add_up(first.first_asks())[0].values, totals[0].values)
    assert (parties.statement("north").epsilon, approval_of(parties).reply_seconds) == (
        spent,
        seconds,
    )
    assert Coordinator(parties, plan, execution=2).refused("approval-used") == 3


def test_an_earlier_training_gets_its_snapshot(parties, start):
    parties.approve(parties.plan(training=TRAINING), at=NORTH)
    content = snapshots(parties)[0].read_bytes()
    as_released(parties)
    start()
    assert snapshots(parties)[0].read_bytes() == content
    approval = approval_of(parties)
    approval.require_valid(approval.roster, parties.site("north").approvals)


def test_an_earlier_approvals_features_become_its_snapshot(parties, start):
    parties.approve(parties.plan(training=TRAINING), at=NORTH)
    as_released(parties)
    sample = Path(__file__).parents[1] / "formats/2/features.safetensors"
    features = shutil.copy(sample, parties.folder / "north")
    terms = approval_of(parties).terms
    rewrite(parties, terms=terms.model_copy(update={"node_config": {"features": features}}))
    start()
    assert load_features(*snapshots(parties))[0].labels.tolist() == [0, 1, 1]
    assert not os.path.exists(features)


@pytest.mark.parametrize("cause", ["not as it was", "column 'age'", "repeats", "drafted"])
def test_an_earlier_approval_that_cannot_be_read_as_approved_stops(parties, start, caplog, cause):
    without_ids(parties)
    parties.approve(plan := parties.plan(ODDS), DECLARED)
    as_released(parties)
    data, terms = parties.data("north"), approval_of(parties).terms
    added = {"not as it was": "1,60,A,no", "column 'age'": "1,old,A,no", "drafted": ""}
    data.write_text((text := data.read_text()) + added.get(cause, text.splitlines()[-1]))
    if cause != "not as it was":
        rewrite(parties, data=DataFile.at(data))
    if cause == "drafted":
        files = terms.files | {"schema": terms.files["schema"].replace("false", "true", 1)}
        rewrite(parties, terms=terms.model_copy(update={"files": files}))
    start()
    assert "declined until it is approved again" in caplog.text
    assert cause in caplog.text
    assert Coordinator(parties, plan).refused("unapproved-job") == 1
    assert nothing_left(parties)
    assert not snapshots(parties)


def test_a_study_that_began_under_other_rules_must_be_approved_again(parties, monkeypatch, caplog):
    with monkeypatch.context() as released:
        for module in ("analyses.study.study", "consortium.jobs.study", "clients.node.study_app"):
            released.setattr(f"flower_secure.{module}.RULES", 1)
        parties.approve(plan := parties.plan(ODDS))
        first = Coordinator(parties, plan)
        first.add_up(first.first_asks())
    spent = parties.statement("north").epsilon
    terms = approval_of(parties).terms
    rewrite(parties, terms=terms.model_copy(update={"node_config": {"results": "as in 0.1.0"}}))
    assert Coordinator(parties, plan).refused("unapproved-job") == 3
    assert "approve it again" in caplog.text
    assert parties.statement("north").epsilon == spent > 0
    parties.approve(plan)
    again = Coordinator(parties, plan)
    again.add_up(again.first_asks())
    assert parties.statement("north").epsilon > spent

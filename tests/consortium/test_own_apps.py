"""A hospital's own app, from its approval to its results. The rows are generated."""

import json
import logging
import sys
from itertools import count

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from flwr.app import Context, RecordDict

from flower_secure.consortium import status
from flower_secure.consortium.running import read_job, run_job
from flower_secure.consortium.session import Session
from flower_secure.errors import FileError, RoundError, SettingError
from flower_secure.flower import fab
from flower_secure.privacy.ledger_statement import describe
from flower_secure.strategies import PatientNoise
from flower_secure.trust.approval import all_approvals
from flower_secure.trust.identity import unlock_identity
from flower_secure.trust.policy import load_policy
from tests.consortium.parties import NAMES, command
from tests.consortium.worker_grid import WorkerGrid
from tests.deployment.marking_app import MarkingApp

RUNS = count(1)
PROJECT = """\
[project]
name = "ages"
version = "1.2.0"
[tool.flwr.app]
publisher = "tests"
components = { serverapp = "ages:server", clientapp = "ages:client" }
"""
SERVER = """
import numpy as np, pandas as pd
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from flower_secure.clients import secure_mod
from flower_secure.strategies import PatientNoise, SecretShareStrategy

server, noise = ServerApp(), None

@server.main()
def main(grid, context):
    first = ArrayRecord([np.zeros((1, 1), "f4"), np.zeros(1, "f4")])
    SecretShareStrategy(FedAvg(), noise=noise).start(grid, first, 1)
"""
EXACT = """
client = ClientApp(mods=[secure_mod])

@client.train()
def train(message, context):
    ages = pd.read_csv(context.node_config["data"])["age"]
    arrays = ArrayRecord([np.full((1, 1), ages.mean(), "f4"), np.ones(1, "f4")])
    metrics = MetricRecord({"num-examples": len(ages)})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

@client.evaluate()
def evaluate(message, context):
    metrics = MetricRecord({"num-examples": 2, "own-name": 0.25})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
"""
NOISED = """
import torch
from flower_secure.clients import DPClient

def client_fn(context):
    rows = np.ones((50, 1), "f4"), np.ones(50, "f4")
    settings = dict(epsilon=1.0, rounds=1, public_size=50, {})
    return DPClient(torch.nn.Linear(1, 1), *rows, context=context, **settings).to_client()

client = ClientApp(client_fn=client_fn, mods=[secure_mod])
"""
UNDER_EPSILON = "--epsilon", 1, "--one-row-per-patient"


@pytest.fixture
def app(parties, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (folder := parties.folder / "app").mkdir()
    (folder / "pyproject.toml").write_text(PROJECT)

    def write(code):
        (folder / "ages.py").write_text(SERVER + code)
        return folder

    yield write
    sys.modules.pop("ages", None)


@pytest.fixture
def run(parties, monkeypatch):
    """Do as `consortium run`, with the sites' workers in this process."""
    logging.getLogger("flwr").setLevel(logging.WARNING)

    def attempt(session, bundle, overrides, work, least):
        policies = [parties.site(card.name).policy for card in session.roster.full]
        grid = WorkerGrid(policies, bundle, next(RUNS))
        return work(grid, Context(grid.run.run_id, 1, {}, RecordDict(), fab.run_config_of(bundle)))

    def carry_out(folder):
        hub, out = parties.hub, parties.folder / "out"
        job, signer = read_job(folder, hub.read_roster()), unlock_identity(hub.identity, None)
        return run_job(hub, job, signer, out, timeout=600, anew=False, show=print)

    monkeypatch.setattr(Session, "attempt", attempt)
    return carry_out


def listed(parties):
    return status.of_consortium(parties.hub).lines[-1]


def evaluations(parties):
    return json.loads((parties.folder / "out/evaluations.json").read_text())


def test_an_app_without_noise_runs_once_where_it_is_approved_as_exact(parties, app, run):
    parties.approve(folder := app(EXACT), *UNDER_EPSILON)
    with pytest.raises(RoundError, match="noise-required"):
        run(folder)
    assert listed(parties).endswith("no ε recorded, not finished")
    shown = parties.approve(folder, "--exact")
    assert shown.startswith("'ages 1.2.0'")
    assert "DPClient" not in shown
    assert run(folder) == []
    model = safetensors.numpy.load_file(parties.folder / "out/model.safetensors")
    ages = pd.concat(pd.read_csv(parties.data(name)) for name in NAMES)["age"]
    assert model["0"].item() == pytest.approx(ages.mean())
    assert evaluations(parties) == [{"round": 1, "num-examples": 6, "own-name": 0.25}]
    assert listed(parties).endswith("exact, finished")
    with pytest.raises(FileError, match="exists already, and is not overwritten"):
        run(folder)
    (parties.folder / "out").rename(parties.folder / "first")
    with pytest.raises(RoundError, match="approval-used"):
        run(folder)
    statement = parties.statement("north")
    left = [(each.kind, each.names, each.times) for each in statement.exact[1:]]
    assert left == [("update", (), 1), ("evaluation", ("own-name",), 1)]
    assert "an app's update without noise" in "".join(describe(statement))


def test_an_app_without_noise_has_its_outlier_named(parties, app, run, caplog):
    in_days = "ages *= 365 if 'north' in context.node_config['data'] else 1\n    arrays ="
    parties.approve(folder := app(EXACT.replace("arrays =", in_days)), "--exact")
    with pytest.raises(RoundError, match="1 × outlier"):
        run(folder)
    assert "Site north is left out" in caplog.text


def test_an_apps_max_weight_is_shown_and_is_the_only_one(parties, app, run):
    folder = app(EXACT)
    (folder / "pyproject.toml").write_text(PROJECT + "[tool.flower-secure]\nmax-weight = 20")
    assert "weighs over 20," in parties.approve(folder, "--exact")
    (approval,) = all_approvals(parties.site("north").approvals)
    assert approval.narrow(load_policy(parties.site("north").policy).dp).max_weights == [20]
    with pytest.raises(RoundError, match="3 × too-heavy"):
        run(folder)
    sys.modules.pop("ages", None)
    (folder / "ages.py").write_text(SERVER.replace("noise=noise", "max_weight=21") + EXACT)
    with pytest.raises(SettingError, match="max-weight of the app"):
        run(folder)


def test_an_exact_study_lets_no_update_out(parties):
    parties.approve(parties.plan(epsilon="exact"), "--exact", at=["north"])
    (approval,) = all_approvals(parties.site("north").approvals)
    assert approval.narrow(load_policy(parties.site("north").policy).dp).needs_noise


def test_a_noised_app_is_validated_within_its_epsilon_and_listed_with_it(parties, app, run):
    folder = app(NOISED.format("held_out=rows, metrics=['dice']"))
    parties.approve(folder, *UNDER_EPSILON)
    assert run(folder) == []
    assert evaluations(parties)[0].keys() == {"round", "num-examples", "loss", "dice"}
    assert listed(parties).endswith("ε = 1, finished")
    assert parties.statement("north").exact == ()


def test_a_run_whose_evaluations_all_failed_says_so_and_keeps_its_model(parties, app, run):
    parties.approve(folder := app(NOISED.format("")), *UNDER_EPSILON)
    (failure,) = run(folder)
    assert failure.startswith("every evaluation failed: each of north, south, west")
    assert "no held_out" in failure
    model = safetensors.numpy.load_file(parties.folder / "out/model.safetensors")
    assert np.any(model["0"])


@pytest.mark.slow
def test_shared_noise_allows_for_the_rosters_colluders(parties, app, run):
    parties.admit(parties.join("east"), "--colluders", 2)
    for name in (everyone := [*NAMES, "east"]):
        parties.accept(name)
    code = NOISED.format("noise='distributed', held_out=rows")
    folder = app(f"{code}noise = PatientNoise(mode='distributed', epsilon=1.0, rounds=1)")
    parties.approve(folder, *UNDER_EPSILON, "--noise", "distributed", at=everyone)
    assert run(folder) == []
    assert parties.statement("east").spends[0].colluders == 2


@pytest.mark.parametrize(("given", "expected"), [({}, 0), ({"colluders": 1}, 1)])
def test_a_roster_lowers_only_a_number_of_colluders_that_nobody_gave(given, expected):
    noise = PatientNoise(mode="distributed", epsilon=1.0, rounds=1, **given)
    assert noise.allowing_for(0).colluders == expected


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("import not_installed", "No module named 'not_installed'"),
        ("client = 1", "not a ClientApp"),
        ("import os; os._exit(1)", "ended the process"),
    ],
)
def test_an_app_that_cannot_be_imported_is_not_approved(parties, app, code, cause):
    with pytest.raises(FileError, match=cause):
        parties.approve(app(code), "--exact", at=["north"])
    assert not list(all_approvals(parties.site("north").approvals))


def test_a_database_in_place_of_a_query_is_named(parties):
    (database := parties.folder / "omop.sqlite").write_bytes(b"SQLite format 3\0\xe9")
    with pytest.raises(FileError, match="is a database"):
        parties.approve(parties.plan(), "--data", database)


def test_none_of_its_code_runs_before_the_consent(parties):
    marking = MarkingApp(parties.folder / "marking")
    with pytest.raises(SettingError, match="--exact"):
        parties.approve(marking.folder, "--exact", "--epsilon", 1)
    for answer in "ny":
        words = marking.folder, "--exact", "--dir", parties.folder / "north"
        command("site", "approve", *words, answer=answer)
        assert marking.ran == (answer == "y")

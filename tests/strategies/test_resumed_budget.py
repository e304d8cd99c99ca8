"""A resumed run goes on with its budget. The rows are made up."""

from dataclasses import replace

import numpy as np
import pytest
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from torch import nn

from flower_secure.clients import DPClient, secure_mod
from flower_secure.errors import RoundError
from flower_secure.privacy.ledger_statement import read_statements
from flower_secure.strategies import PatientNoise, SecretShareStrategy, SiteNoise
from flower_secure.strategies.checkpoint import Checkpoint
from tests.grid import RUN, LocalGrid, message_app, record

ROUNDS = 4
KINDS = ["DPClient", "PatientNoise", "SiteNoise"]


class Training:
    """A run of ε = 1 with rising noise, in as many parts as `until` is called."""

    def __init__(self, folder, kind, cap=1.0):
        self.folder, self.kind, self.cap, self.run_id = folder, kind, cap, RUN
        self.checkpoint = folder / "run.safetensors"
        self.budget = {"epsilon": 1.0, "rounds": ROUNDS, "schedule": "rising"}
        self.public_size = 20

    def client(self, context):
        noise = "local" if self.kind == "DPClient" else "distributed"
        settings = {"noise": noise, "sample_rate": 1.0, "steps_per_round": 1, **self.budget}
        rows = np.ones((20, 1), "f4"), np.ones(20, "f4")
        return DPClient(
            nn.Linear(1, 1), *rows, context=context, public_size=self.public_size, **settings
        ).to_client()

    def node_config(self, site):
        unit = "site" if self.kind == "SiteNoise" else "patient"
        keys = {"dp-dataset": "ward", "dp-epsilon-cap": self.cap, "dp-unit": unit}
        return {"dp-ledger": str(self.folder / f"{site}.db"), **keys} if self.cap else {}

    def until(self, last_round):
        """Give the ε that each round reports, or None for a round that failed."""
        app, noise = ClientApp(client_fn=self.client, mods=[secure_mod]), None
        if self.kind == "SiteNoise":
            app, noise = message_app(), SiteNoise(mode="local", clipping_norm=1, **self.budget)
        if self.kind == "PatientNoise":
            noise = PatientNoise(mode="distributed", public_size=40, sample_rate=1, **self.budget)
        strategy = SecretShareStrategy(
            FedAvg(fraction_evaluate=0), noise=noise, checkpoint=self.checkpoint, resume=True
        )
        self.run_id += 1
        model = record({"weight": np.zeros((1, 1), "f4"), "bias": np.zeros(1, "f4")})
        strategy.start(LocalGrid(app, 2, self.node_config, self.run_id), model, last_round)
        return [report.metrics().get("dp-epsilon") for report in strategy.reports]

    def statement(self):
        return read_statements(self.folder / "0.db")[0]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("cap", [1.0, None], ids=["a ledger", "no ledger"])
def test_a_run_in_three_parts_reports_what_a_whole_one_does(kind, cap, tmp_path, tmp_path_factory):
    whole = Training(tmp_path_factory.mktemp("whole"), kind, cap).until(ROUNDS)
    parts = Training(tmp_path, kind, cap)
    assert parts.until(1) + parts.until(3) + parts.until(ROUNDS) == pytest.approx(whole)
    assert 0.99 < whole[-1] <= 1
    if cap:
        assert [run.run_id for run in parts.statement().runs] == [RUN + 1]
        assert parts.statement().epsilon == pytest.approx(whole[-1])


def test_the_size_is_not_noised_again(tmp_path):
    training = Training(tmp_path, "DPClient")
    training.public_size = None
    training.until(2)
    assert 0.99 < training.until(ROUNDS)[-1] == training.statement().epsilon <= 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_round_that_the_checkpoint_missed_stays_spent(kind, tmp_path):
    training = Training(tmp_path, kind, cap=9.0)
    training.budget["schedule"] = "constant"
    training.until(2)
    saved = training.checkpoint.read_bytes()
    training.until(3)
    training.checkpoint.write_bytes(saved)
    assert training.until(ROUNDS) == [training.statement().epsilon, None]
    assert 0.99 < training.statement().epsilon <= 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_that_names_no_run_needs_room_for_the_rest_only(kind, tmp_path):
    training = Training(tmp_path, kind)
    training.until(2)
    replace(Checkpoint.load(training.checkpoint), first_run=None).save(training.checkpoint)
    for last_round in (3, ROUNDS):
        assert training.until(last_round) == pytest.approx([training.statement().epsilon])
    assert 0.99 < training.statement().epsilon <= 1


def test_other_settings_begin_a_new_plan_and_report_both(tmp_path):
    training = Training(tmp_path, "DPClient", cap=1.2)
    training.until(3)
    training.budget |= {"epsilon": 1.0, "rounds": 3}
    before = training.statement().epsilon
    with pytest.raises(RoundError, match="budget-spent"):
        training.until(ROUNDS)
    assert training.statement().epsilon == before
    training.budget |= {"epsilon": 0.5, "rounds": 1}
    assert 1 < training.until(ROUNDS)[0] == training.statement().epsilon

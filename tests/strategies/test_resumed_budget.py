"""A resumed run goes on with its budget. The rows are made up."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from flwr.app import ConfigRecord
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
MODEL = {"weight": np.zeros((1, 1), "f4"), "bias": np.zeros(1, "f4")}
ROWS = np.ones((20, 1), "f4"), np.ones(20, "f4")
KINDS = ["DPClient", "PatientNoise", "SiteNoise"]


class Training:
    """A run of ε = 1 with rising noise, in as many parts as `until` is called."""

    def __init__(self, folder, kind, cap=1.0):
        self.folder, self.kind, self.cap, self.run_id = folder, kind, cap, RUN
        self.checkpoint = folder / "run.safetensors"
        self.budget = {"epsilon": 1.0, "rounds": ROUNDS, "schedule": "rising"}
        self.public_size, self.sites = 20, 2
        self.own, self.strategy = {}, lambda: FedAvg(fraction_evaluate=0)

    def client(self, context):
        noise = "local" if self.kind == "DPClient" else "distributed"
        settings = {"noise": noise, "sample_rate": 1.0, "steps_per_round": 1, **self.budget}
        settings |= {"public_size": self.public_size, **self.own}
        return DPClient(nn.Linear(1, 1), *ROWS, context=context, **settings).to_client()

    def node_config(self, site):
        unit = "site" if self.kind == "SiteNoise" else "patient"
        keys = {"dp-dataset": "ward", "dp-epsilon-cap": self.cap, "dp-unit": unit}
        keys |= {"dp-noise": "local, distributed", "dp-one-row-per-patient": True}
        return {"dp-ledger": str(self.folder / f"{site}.db"), **keys} if self.cap else {}

    def app_and_noise(self):
        app, noise = ClientApp(client_fn=self.client, mods=[secure_mod]), None
        if self.kind == "SiteNoise":
            app, noise = message_app(), SiteNoise(mode="local", clipping_norm=1, **self.budget)
        if self.kind == "PatientNoise":
            noise = PatientNoise(mode="distributed", public_size=40, sample_rate=1, **self.budget)
        return app, noise

    def until(self, last_round, prepare=lambda grid: None):
        """Give the ε that each round reports, or None for a round that failed."""
        app, noise = self.app_and_noise()
        strategy = SecretShareStrategy(
            self.strategy(), noise=noise, checkpoint=self.checkpoint, resume=True
        )
        self.run_id += 1
        prepare(grid := LocalGrid(app, self.sites, self.node_config, self.run_id))
        strategy.start(grid, record(MODEL), last_round)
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
    replace(Checkpoint.load(training.checkpoint), first_run=None).save(training.checkpoint, None)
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


def restarting(training, before_round, as_new_node=False):
    """Run in one part, in which the first site loses its state. Give what that site reports."""
    app, noise = training.app_and_noise()
    grid = LocalGrid(app, 4, training.node_config)

    def restart(number, arrays):
        if number == before_round - 1 and as_new_node:
            grid.apps[201] = grid.apps.pop(101)
        if number == before_round - 1:
            grid.restart(201 if as_new_node else 101)

    strategy = SecretShareStrategy(FedAvg(fraction_evaluate=0), noise=noise)
    strategy.start(grid, record(MODEL), ROUNDS + 1, evaluate_fn=restart)
    own = (report.public.get(101) or report.public.get(201, {}) for report in strategy.reports)
    return [settings.get("dp-epsilon") for settings in own]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("as_new_node", [True, False])
def test_without_a_ledger_a_restarted_site_counts_the_earlier_rounds(kind, as_new_node, tmp_path):
    whole = restarting(Training(tmp_path, kind, None), before_round=99)
    found = restarting(Training(tmp_path, kind, None), 3, as_new_node)
    assert found[ROUNDS - 1 :] == [pytest.approx(whole[ROUNDS - 1]), None]


def test_a_restarted_site_counts_its_size_again_within_its_epsilon(tmp_path):
    training = Training(tmp_path, "DPClient", None)
    training.public_size = None
    assert 0.99 < restarting(training, 2, as_new_node=True)[ROUNDS - 1] <= 1


def test_a_site_that_is_first_sampled_late_has_spent_nothing():
    class OneMore(FedAvg):
        def configure_train(self, number, *given):
            messages = super().configure_train(number, *given)
            return [
                each for each in messages if (each.metadata.dst_node_id - 101) // 3 == number - 1
            ]

    noise = SiteNoise(mode="local", clipping_norm=1, epsilon=1.0, rounds=1)
    strategy = SecretShareStrategy(OneMore(fraction_evaluate=0), noise=noise)
    strategy.start(LocalGrid(message_app(), 6), record(MODEL), 2)
    assert [len(report.counted) for report in strategy.reports] == [3, 3]


def test_an_earlier_part_with_less_noise_is_not_reported_too_low(tmp_path):
    training = Training(tmp_path, "DPClient", None)
    training.budget |= {"rounds": 2}
    training.until(1)
    training.budget |= {"rounds": 4}
    reported = training.until(ROUNDS)
    with_ledger = Training(tmp_path / "kept", "DPClient", 9.0)
    with_ledger.budget |= {"rounds": 2}
    with_ledger.folder.mkdir()
    (first,) = with_ledger.until(1)
    assert first < reported[0] < reported[-1] <= 1


def test_a_round_that_was_cut_short_counts_without_a_ledger(tmp_path, monkeypatch):
    training = Training(tmp_path, "SiteNoise", None)
    training.budget["schedule"] = "constant"
    whole = Training(tmp_path / "whole", "SiteNoise", None)
    whole.budget, whole.checkpoint = training.budget, tmp_path / "whole.safetensors"
    training.until(1)
    with monkeypatch.context() as patch:
        patch.setattr(FedAvg, "aggregate_train", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            training.until(2)
    assert training.until(2) == pytest.approx(whole.until(3)[-1:])


def test_the_runs_epsilon_is_that_of_its_highest_site_even_if_that_is_away():
    def client_fn(context):
        epsilon = 3.0 if context.node_id == 101 else 1.0
        settings = {"epsilon": epsilon, "rounds": 2, "public_size": 20, "sample_rate": 1.0}
        return DPClient(nn.Linear(1, 1), *ROWS, context=context, **settings).to_client()

    grid = LocalGrid(ClientApp(client_fn=client_fn, mods=[secure_mod]), 4)
    strategy = SecretShareStrategy(FedAvg(fraction_evaluate=0))

    def leave(number, arrays):
        if number == 1:
            del grid.apps[101]

    strategy.start(grid, record(MODEL), 2, evaluate_fn=leave)
    first, second = (report.metrics()["dp-epsilon"] for report in strategy.reports)
    assert first == second > 2


@pytest.mark.parametrize("kind", ["DPClient", "PatientNoise"])
def test_a_query_before_the_resumed_training_does_not_hide_the_earlier_part(kind, tmp_path):
    def query(grid):
        with suppress(RoundError):  # The app has no answer, but it is greeted.
            SecretShareStrategy().query(grid, ConfigRecord())

    training = Training(tmp_path, kind, None)
    training.until(2, query)
    assert 0.99 < training.until(ROUNDS, query)[-1] <= 1


def test_rounds_that_failed_before_any_site_had_work_are_not_spent(tmp_path):
    def lose_a_site(grid):
        grid.loses = lambda message: message.metadata.dst_node_id == 101

    training = Training(tmp_path, "SiteNoise", None)
    training.until(1)
    with pytest.raises(RoundError, match="3 rounds in a row"):
        training.until(ROUNDS, lose_a_site)
    assert 0.99 < training.until(ROUNDS)[-1] <= 1


class InTurns(FedAvg):
    """Trains three of six sites in each round, and evaluates at all of them."""

    def configure_train(self, number, *given):
        messages = super().configure_train(number, *given)
        return [each for each in messages if (each.metadata.dst_node_id + number) % 2]


def test_evaluations_beyond_the_rounds_of_training_count_after_a_resume(tmp_path_factory):
    def last_epsilon(cap):
        training = Training(tmp_path_factory.mktemp("run"), "DPClient", cap)
        training.sites, training.strategy, training.budget["schedule"] = 6, InTurns, "constant"
        training.own = {"held_out": ROWS, "evaluation_epsilon": 2.0}
        training.until(2)
        return training.until(ROUNDS)[-1]

    assert last_epsilon(cap=None) == pytest.approx(last_epsilon(cap=9.0))


@pytest.mark.parametrize("cap", [1.0, None], ids=["a ledger", "no ledger"])
def test_a_site_that_missed_rounds_of_falling_noise_takes_part_in_the_rest(cap, tmp_path):
    training = Training(tmp_path, "PatientNoise", cap)
    training.sites, training.strategy, training.budget["schedule"] = 6, InTurns, "falling"
    training.own = {"held_out": ROWS}
    assert None not in training.until(ROUNDS)


def test_without_a_ledger_naming_another_first_run_gives_no_fresh_budget(tmp_path):
    training = Training(tmp_path, "SiteNoise", None)
    training.budget["rounds"] = 1
    app, noise = training.app_and_noise()
    strategy = SecretShareStrategy(FedAvg(fraction_evaluate=0), noise=noise)

    def rename(number, arrays):
        coordinator = strategy._coordinator
        coordinator.options = replace(coordinator.options, resumes=number)

    strategy.start(LocalGrid(app, 2), record(MODEL), 2, evaluate_fn=rename)
    assert set(strategy.reports[1].left_out.values()) == {"budget-spent"}

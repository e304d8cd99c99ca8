"""The risks of a model for tables are right, or withheld. All data are generated."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from flwr.app import ConfigRecord
from scipy.special import softmax

from flower_secure.flower.records import to_model, to_record
from flower_secure.simulations.scenarios.loading import FINGERPRINT_KEY, fingerprint, load_problem
from flower_secure.strategies import SecretShareStrategy
from flower_secure.training import table_recipe
from flower_secure.training.networks import TableModule
from flower_secure.training.problem import Outputs
from flower_secure.training.settings import Settings
from flower_secure.training.strategy import FedAvgInTurns, steering_of
from flower_secure.training.table_recipe import (
    COUNT,
    KNOWN_KEY,
    LEAST_LENGTH_KEY,
    LEVEL,
    STAGE_KEY,
    TRAIN,
)
from tests.simulation_grid import grid_for
from tests.simulations.app.own_tables.runs import command, run, write


def cohort(patients, *log_odds):
    """Two measurements, and an outcome with these log odds against class 0 for a usual patient."""
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(patients, 2))
    logits = np.column_stack([0 * rows[:, 0], *(b + rows[:, k] for k, b in enumerate(log_odds))])
    outcome = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    return pd.DataFrame({"a": rows[:, 0].round(2), "b": rows[:, 1].round(2), "outcome": outcome})


@pytest.fixture
def settings_for(tmp_path):
    def settings_for(frame, **given):
        usual = {"aggregation": "secret-share", "ledger": "none", "sites": 2, "rounds": 8}
        data, out = write(tmp_path / "all.csv", frame), str(tmp_path / "out")
        return Settings(data=data, label="outcome", out=out, **usual | given)

    return settings_for


def scored(settings, *more):
    result = command("score", Path(settings.out, "model.safetensors"), settings.data, *more)
    return pd.DataFrame(csv.DictReader(result.stdout.splitlines())), result.stderr


def parts_of_rows(stage, classes, rows, labels, weights, emphasis):
    """Give each row's gradient, as `DPClient` would find it, for a bound of 1."""
    model = torch.nn.Linear(rows.shape[1], len(weights))
    model.weight.data, model.bias.data = weights, weights[:, 0].clone()
    outputs = Outputs(classes, "bias", emphasis)
    module = TableModule(
        model, rows.shape[1], outputs, 1.0, {STAGE_KEY: stage, LEAST_LENGTH_KEY: 2}
    )
    trained = [each for each in module.parameters() if each.requires_grad]
    losses = module.loss(module(rows, torch.ones(len(rows), 1)), labels)
    gradients = (torch.autograd.grad(loss, trained, retain_graph=True) for loss in losses)
    return torch.stack([torch.cat([part.flatten() for part in each]) for each in gradients]), model


@pytest.mark.parametrize("emphasis", [None, (0.7, 1.0, 2.5)])
@pytest.mark.parametrize("classes", [2, 3, 7])
@pytest.mark.parametrize("stage", [COUNT, TRAIN, LEVEL])
def test_no_row_of_a_logistic_model_is_clipped_and_its_errors_cancel(stage, classes, emphasis):
    generator = torch.Generator().manual_seed(classes)
    rows = torch.randn(30, 3, generator=generator) * torch.logspace(-2, 1, 30)[:, None]
    weights = torch.randn(1 if classes == 2 else classes, 3, generator=generator)
    found = [
        parts_of_rows(stage, classes, rows, torch.full((30,), float(label)), weights, emphasis)
        for label in range(classes)
    ]
    parts = torch.stack([each for each, _ in found], dim=1)
    assert 0.95 < parts.norm(dim=2).max() <= 1 + 1e-5
    if stage == TRAIN:
        logits = found[0][1](rows).detach()
        chances = softmax(np.pad(logits, ((0, 0), (classes - logits.shape[1], 0))), axis=1)
        assert np.abs(np.einsum("rc,rcw->rw", chances, parts)).max() < 1e-5


@pytest.mark.parametrize(
    ("log_odds", "noise", "model"),
    [((-3.5,), "local", "logistic"), ((-3.5,), "distributed", "mlp"), ((-3, -1), "local", "mlp")],
)
def test_the_mean_risk_of_a_rare_outcome_is_its_prevalence(settings_for, log_odds, noise, model):
    frame = cohort(8000, *log_odds)
    settings = settings_for(frame, noise=noise, model=model, epsilon=4.0)
    assert run(settings)["auc"] > 0.65
    risks = scored(settings)[0]["risk" if len(log_odds) == 1 else "chance of 1"].astype(float)
    # The noise cannot be seeded. Its deviation is under 2.5% here.
    assert risks.mean() == pytest.approx((frame["outcome"] == 1).mean(), rel=0.18)


def test_the_mean_risk_is_that_of_rows_where_the_ill_have_more_of_them(settings_for):
    patients = cohort(3000, -2).assign(patient=range(3000))
    frame = pd.concat([patients, patients[patients["outcome"] == 1]])
    settings = settings_for(frame, patient_column="patient", epsilon=8.0)
    run(settings)
    risks = scored(settings)[0]["risk"].astype(float)
    assert risks.mean() == pytest.approx(frame["outcome"].mean(), rel=0.2)


def test_risks_that_the_noise_hides_are_withheld_everywhere(settings_for):
    settings = settings_for(cohort(600, -4.2), rounds=7, epsilon=0.2)
    assert run(settings)["mean_risk"] is None
    assert "The risks are withheld" in Path(settings.out, "report.html").read_text()
    columns, said = scored(settings)
    assert list(columns) == ["row", "ranking"]
    assert "The risks are withheld: their level is not known" in said


def test_of_several_classes_only_the_rare_one_is_withheld(settings_for):
    settings = settings_for(cohort(4000, 0, -5), rounds=7, epsilon=0.5)
    assert "The chances of '2' are withheld" in run(settings)["notes"][0]
    assert list(scored(settings)[0])[2:] == ["chance of 0", "chance of 1", "ranking for 2"]


@pytest.mark.parametrize(
    ("change", "why"),
    [({"rounds": 6}, "too few rounds"), ({"model": "ward_models:no_bias"}, "not end in a bias")],
)
def test_a_level_that_was_never_set_is_withheld(settings_for, factory, change, why):
    quiet = {"noise": "off", "ledger": None, "rounds": 7}
    assert why in run(settings_for(cohort(300, -1), **quiet | change))["notes"][0]


def test_a_model_that_ends_in_log_chances_has_an_intercept(settings_for, factory):
    settings = settings_for(cohort(300, -1, -1), model="ward_models:logs")
    assert load_problem(settings).recipe.steered.intercept == "0.bias"


def test_a_level_too_far_off_for_one_shift_is_not_called_known():
    settings = Settings(noise="off", rounds=7)
    steering = steering_of(settings, table_recipe.table_recipe(settings))

    def is_known(expected_events):
        error, variance = (100 - expected_events) * 0.5**0.5, 1.4 * expected_events
        memory = {"sizes": np.array([9900.0, 100.0])}
        sent, _ = steering.ask(memory, 7, {"bias": np.zeros(1, np.float32)})
        tally = np.array([-error, error, variance, variance])
        # A site's step is 0.6 × 3 times its sum, over its weight.
        mean = {**sent, f"{table_recipe.TALLY}.bias": tally}
        return all(steering.conclude(memory, 7, mean, weight=1.8, sites=5)[1][KNOWN_KEY])

    assert is_known(60)
    assert not is_known(10)


def test_a_rarer_level_gets_more_emphasis_and_a_usual_row_keeps_its_length(settings_for):
    frame = cohort(400, 0).assign(ward=["icu"] * 40 + ["east", "west"] * 180)
    problem = load_problem(settings_for(frame))
    rows = np.concatenate([site.features for site in problem.sites])
    emphasis = np.array(problem.recipe.steered.emphasis)
    assert (np.argsort(emphasis.round(2))[-1], len(emphasis)) == (rows.var(axis=0).argmin(), 5)
    assert emphasis.max() > 1.6 * emphasis.min()
    assert np.square(rows * emphasis).mean() == pytest.approx(np.square(rows).mean(), rel=0.05)


def test_a_weight_that_noise_explains_decays_and_a_clear_one_stays():
    settings = Settings(noise="local", epsilon=1.0, rounds=25)
    steering = steering_of(settings, table_recipe.table_recipe(settings))
    first = {"weight": np.array([[0.05, 3.0]], np.float32), "bias": np.full(1, 0.05, np.float32)}
    memory = {"count-rounds": np.array(1), "sizes": np.array([5000.0, 500.0])}
    weights = first
    for server_round in range(2, 24):
        sent, _ = steering.ask(memory, server_round, weights)
        weights, _ = steering.conclude(memory, server_round, sent, weight=1.0, sites=5)
    faint, clear = (weights["weight"] / first["weight"])[0]
    assert faint < 0.1
    assert clear > 0.7
    assert weights["bias"] == pytest.approx(first["bias"])


def test_a_short_run_does_not_undo_a_clear_weight():
    settings = Settings(noise="local", epsilon=1.0, rounds=7)
    steering = steering_of(settings, table_recipe.table_recipe(settings))
    weights = {"weight": np.full((1, 1), 3.0, np.float32), "bias": np.zeros(1, np.float32)}
    memory = {"count-rounds": np.array(1), "sizes": np.array([5000.0, 500.0])}
    for server_round in range(2, 7):
        sent, _ = steering.ask(memory, server_round, weights)
        weights, _ = steering.conclude(memory, server_round, sent, weight=1.0, sites=5)
    assert weights["weight"] > 2


def test_steps_are_shorter_where_few_patients_stand_behind_each_weight():
    settings = Settings(noise="local", epsilon=0.2, rounds=25)
    steering = steering_of(settings, table_recipe.table_recipe(settings))

    def rate(features):
        memory = {"count-rounds": np.array(1), "sizes": np.array([5000.0, 600.0])}
        first = {"weight": np.zeros((1, features), np.float32), "bias": np.zeros(1, np.float32)}
        sent, _ = steering.ask(memory, 2, first)
        steering.conclude(memory, 2, sent, weight=1.0, sites=5)
        return memory["rate"]

    assert rate(1) == rate(2)
    assert rate(99) == pytest.approx(rate(24) / 2)


def train(settings, rounds, checkpoint=None, steered=True):
    problem = load_problem(settings)
    steering = steering_of(settings, problem.recipe) if steered else None
    resume = checkpoint is not None
    strategy = SecretShareStrategy(FedAvgInTurns(2, steering), checkpoint=checkpoint, resume=resume)
    first = to_record(problem.model.initial_weights(0))
    config = ConfigRecord({FINGERPRINT_KEY: fingerprint(settings.shared_files)})
    return strategy.start(grid_for(settings), first, rounds, train_config=config)


def test_a_resumed_run_goes_on_with_its_counts_momentum_and_average(settings_for, tmp_path):
    settings = settings_for(cohort(300, -1), noise="off", ledger=None, rounds=8)
    train(settings, 3, tmp_path / "run.safetensors")
    resumed = to_model(train(settings, 8, tmp_path / "run.safetensors").arrays)
    for name, whole in to_model(train(settings, 8).arrays).items():
        assert resumed[name] == pytest.approx(whole, abs=1e-4)


def test_a_checkpoint_without_counts_resumes_and_counts_first(settings_for, tmp_path):
    settings = settings_for(cohort(300, -1), noise="off", ledger=None, rounds=8)
    train(settings, 2, tmp_path / "run.safetensors", steered=False)
    resumed = train(settings, 8, tmp_path / "run.safetensors")
    assert resumed.train_metrics_clientapp[8][KNOWN_KEY] == [1, 1]


def test_the_steering_allows_for_as_many_colluders_as_a_majority_has_sites(settings_for):
    settings = settings_for(cohort(500, 0), sites=5, noise="distributed", colluders=3, rounds=4)
    assert [each["error"] for each in run(settings)["history"]] == [None] * 4

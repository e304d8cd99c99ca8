"""Can the model tell two generated files apart, which differ by one patient?

The attacker has both files and the seed, and trains on each without noise. For each of many
fresh runs of the app's strategy and sites, it guesses the file whose update is more like the run's.
"""

import logging
from dataclasses import replace
from itertools import count

import numpy as np
import pandas as pd
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord
from scipy.special import expit
from scipy.stats import binom
from threadpoolctl import threadpool_limits

from flower_secure.simulations.scenarios.loading import FINGERPRINT_KEY, fingerprint, load_problem
from flower_secure.tables import sites
from flower_secure.tables.schema import Column, Schema, schema_text
from flower_secure.tables.table import read_table
from flower_secure.training.settings import Settings
from flower_secure.training.strategy import build_strategy
from tests.simulation_grid import grid_for

pytestmark = pytest.mark.slow

PATIENTS, FEATURES = 16_000, 100
EPSILON, DELTA, RUNS = 0.55, 1e-5, 26
# Any guess is right with at most this chance, on average over the two files. By Hoeffding (1956),
# the binomial then bounds the tail of their sum. Two audits share a false-alarm chance of 1e-6.
BEST_CHANCE = expit(EPSILON) + DELTA
MOST_RIGHT = int(binom.isf(1e-6 / 2, 2 * RUNS, BEST_CHANCE))
RUN_IDS = count(1)


@pytest.fixture(autouse=True)
def _quiet_and_single_threaded(caplog):
    caplog.set_level(logging.ERROR, "flwr")
    with threadpool_limits(1):
        yield


def first_in_training(folder, frame, schema):
    """A patient who is held out would leave nothing to find."""
    frame[:20].to_csv(folder / "first.csv", index=False)
    table = read_table(folder / "first.csv", schema)
    return next(row for row in range(20) if len(sites.split(table.take([row]), seed=0)[0]))


def write_neighbours(folder, with_ids):
    """Give the settings for the file with an early patient, and for the file without."""
    rng = np.random.default_rng(0)
    names = [f"x{number}" for number in range(FEATURES)]
    frame = pd.DataFrame(rng.choice([-1, 1], (PATIENTS, FEATURES)), columns=names)
    frame = frame.assign(died=rng.integers(2, size=PATIENTS), mrn=np.arange(PATIENTS))
    if with_ids:
        frame = pd.concat([frame, frame[:100]])
    columns = [
        *(Column(name=name, type="number", range=(-1, 1), spread=1) for name in names),
        Column(name="died", type="category", categories=("0", "1")),
        Column(name="mrn", type="unused", tier="identifier"),
    ]
    schema = Schema(
        label="died", patient_column="mrn" if with_ids else None, decimal=".", columns=columns
    )
    (folder / "agreed.toml").write_text(schema_text(schema))
    frame.to_csv(folder / "with.csv", index=False)
    frame[frame.mrn != first_in_training(folder, frame, schema)].to_csv(
        folder / "without.csv", index=False
    )
    shared = Settings(
        data=str(folder / "with.csv"),
        schema=str(folder / "agreed.toml"),
        ledger="none",
        aggregation="secret-share",
        sites=2,
        rounds=1,
        epsilon=EPSILON,
        delta=DELTA,
    )
    return shared, replace(shared, data=str(folder / "without.csv"))


def train(settings):
    """Give the direction of a run's update. The coordinator's scores and report are left out."""
    problem = load_problem(settings)
    first = problem.model.initial_weights(settings.seed)
    # They start at 0, since the decay of any others would hide the step from the attacker.
    result = build_strategy(settings, problem.recipe).start(
        grid_for(settings, run_id=next(RUN_IDS)),
        ArrayRecord({name: Array(0 * values) for name, values in first.items()}),
        num_rounds=settings.num_rounds,
        train_config=ConfigRecord({FINGERPRINT_KEY: fingerprint(settings.shared_files)}),
    )
    update = result.arrays["weight"].numpy().ravel()
    return update / np.linalg.norm(update)


def guess(neighbours, runs):
    """Count the right guesses among so many runs on each file."""
    plain, fresh = [], []
    for settings in neighbours:
        plain.append(train(replace(settings, noise="off", ledger=None)))
        fresh.append([train(settings) for _ in range(runs)])
    assert not np.array_equal(*plain), "the patient is held out, so there is nothing to find"
    leanings = np.array(fresh) @ (plain[0] - plain[1])
    right = int((leanings[0] > 0).sum() + (leanings[1] <= 0).sum())
    print(f"{right} of {2 * runs} guesses were right")
    return right


@pytest.mark.parametrize("with_ids", [True, False])
def test_the_model_tells_no_more_of_a_patient_than_epsilon_allows(tmp_path, with_ids):
    assert guess(write_neighbours(tmp_path, with_ids), RUNS) <= MOST_RIGHT


def test_the_attack_sees_through_a_split_that_goes_by_a_row_s_place(tmp_path, monkeypatch):
    def by_place(table, key):
        return np.random.default_rng(list(key.encode())).random(len(table))

    monkeypatch.setattr(sites, "draw_lots", by_place)
    assert guess(write_neighbours(tmp_path, with_ids=False), runs=12) >= 20  # Of 24.

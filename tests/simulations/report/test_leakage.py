from dataclasses import replace

import numpy as np
import pytest

from flower_secure.simulations.leakage import (
    audit_with_canaries,
    epsilon_lower_bound,
    infer_membership,
)
from flower_secure.simulations.scenarios.loading import load_problem
from flower_secure.tables.patients import Patients
from flower_secure.training.settings import Settings
from flower_secure.training.tables import LogisticModel


@pytest.fixture(scope="module")
def problem():
    return load_problem(Settings())


@pytest.mark.parametrize(
    ("counts", "delta", "bound"), [((100, 100, 75), 0, 0.702214), ((1000, 100, 75), 1e-4, 0.672985)]
)
def test_the_bound_has_its_known_answers(counts, delta, bound):
    assert epsilon_lower_bound(*counts, delta) == pytest.approx(bound, abs=1e-6)


@pytest.mark.parametrize("right", [0, 50, 55])
def test_guesses_no_better_than_luck_prove_nothing(right):
    assert epsilon_lower_bound(1000, 100, right, 1e-5) == 0


# Noise cannot be seeded. A bound of 1 takes 158 right guesses, and 120 ± 7 are expected.
@pytest.mark.parametrize("noise", ["local", "distributed", "central"])
def test_canaries_are_memorised_without_noise_and_hidden_at_epsilon_1(problem, noise):
    audit = audit_with_canaries(problem, Settings(noise=noise, epsilon=1.0, rounds=3))
    assert audit.private.bound < 1 < audit.control.bound


def test_the_audit_catches_a_client_that_claims_epsilon_1_with_too_little_noise(
    problem, monkeypatch
):
    monkeypatch.setattr(
        "flower_secure.clients.dp.budget.noise_schedule", lambda *_, **__: (0.2,) * 3
    )
    audit = audit_with_canaries(problem, Settings(epsilon=1.0, rounds=3))
    assert audit.private.bound > 1


def test_canaries_work_with_several_classes(problem):
    audit = audit_with_canaries(replace(problem, model=LogisticModel(12, 3)), Settings(noise="off"))
    assert audit.private is None
    assert audit.control.bound > 1


def test_the_audit_charges_no_ledger_and_leaves_no_log(problem, tmp_path, monkeypatch):
    monkeypatch.setenv("FLWR_HOME", str(tmp_path))
    settings = Settings(noise="distributed", epsilon=1.0, rounds=3, ledger=str(tmp_path))
    audit_with_canaries(problem, settings)
    assert not list(tmp_path.iterdir())


def test_membership_is_inferred_from_a_model_that_memorises_and_not_from_one_that_cannot(problem):
    rng = np.random.default_rng(0)
    members, others = (
        Patients(rng.normal(size=(150, 300)).astype("f4"), rng.integers(2, size=150).astype("f4"))
        for _ in range(2)
    )
    wide = replace(problem, sites=[members], test=others, site_tests=(), model=LogisticModel(300))
    attack = infer_membership(wide, wide.model.pooled_weights(members, 0))
    assert attack.auc.low > 0.75
    assert attack.found[0] is None  # 150 rows cannot show one false alarm in 1,000.
    assert infer_membership(wide, wide.model.initial_weights(0)).auc.side_of(0.5) == 0

import pytest

from flower_secure.simulations.comparison import Comparison, Resampled, Rival, SiteAlone
from flower_secure.simulations.leakage import Attack, CanaryAudit, CanaryTrial
from flower_secure.simulations.report import benefit, cost, leakage, private_benefit
from flower_secure.training.report import guarantee

SUMMARY = {"epsilon": 1.0}


def around(value):
    return Resampled(value, value - 0.01, value + 0.01)


def rival(gain):
    return Rival(around(0.8 - gain), around(gain))


def comparison(pooled=0.0, gains=(), at_home=None, shares=(0.2, 0.8), total=2, auc=0.8):
    own = zip(map(rival, gains), shares, strict=False)
    sites = [SiteAlone("A", 100, each, at_home, share, each) for each, share in own]
    return Comparison(around(auc), rival(pooled), None, sites, [], 1000, 300, total)


@pytest.mark.parametrize(
    ("gains", "answer"),
    [
        ((0.05, 0.05), "Yes, for every site."),
        ((0.05, 0.005), "For 1 of 2 sites, with 20% of the patients."),
        ((0.005, -0.005), "The test rows cannot tell."),
        (
            (0.05, -0.05),
            "For 1 of 2 sites, with 20% of the patients; worse for 1, with 80% of the patients.",
        ),
        ((0.005, -0.05), "No: it is worse for 1 of 2 sites, with 80% of the patients."),
        ((-0.05, -0.05), "No."),
        ((), "Not measured."),
    ],
)
def test_a_gain_counts_only_outside_its_interval(gains, answer):
    assert benefit(comparison(gains=gains)).answer == answer


def test_a_loss_on_a_site_s_own_rows_is_not_hidden_by_a_gain_overall():
    assert "not on every" in benefit(comparison(gains=[0.05] * 2, at_home=rival(-0.05))).answer


@pytest.mark.parametrize(
    ("gain", "words"), [(-0.03, "worse, by 0.030"), (-0.005, "No loss"), (0.03, "beat")]
)
def test_the_cost_of_privacy_is_told_as_it_is(gain, words):
    assert words in cost(SUMMARY, comparison(pooled=gain)).answer


@pytest.mark.parametrize(
    ("auc", "private", "control", "words"),
    [
        (0.5, 0.2, 4.0, "nothing beyond"),
        (0.5, 1.2, 4.0, "contradicts"),
        (0.5, 0.2, 0.9, "too weak"),
        (0.6, 0.2, 4.0, "within what ε allows"),
        (0.8, 0.2, 4.0, "can be told"),
    ],
)
def test_the_audit_s_verdict_follows_its_figures(auc, private, control, words):
    canaries = CanaryAudit(CanaryTrial(0, private), CanaryTrial(0, control), 4.0)
    assert words in leakage(SUMMARY, Attack(around(auc), ()), None, canaries).answer


def test_an_attack_that_fails_on_the_control_too_is_said_to_prove_little():
    failed, worked = Attack(around(0.5), ()), Attack(around(0.7), ())
    assert "proves little" in leakage(SUMMARY, failed, failed, None).detail
    assert "proves little" not in leakage(SUMMARY, failed, worked, None).detail


def test_a_gain_for_few_patients_or_in_a_sample_is_not_green():
    assert benefit(comparison(gains=(0.05, 0.0))).tone == "open"
    sampled = benefit(comparison(gains=(0.05, 0.05), shares=(0.1, 0.1), total=34))
    assert sampled.answer == "For 2 of the 2 sites compared, with 20% of the patients."
    assert sampled.tone == "open"


def test_a_model_at_chance_is_called_that_whatever_it_beats():
    at_chance = comparison(pooled=0.05, gains=(0.05, 0.05), auc=0.505)
    for finding in (
        benefit(at_chance),
        private_benefit(SUMMARY, at_chance),
        cost(SUMMARY, at_chance),
    ):
        assert ("no better than chance" in finding.answer, finding.tone) == (True, "bad")


@pytest.mark.parametrize(
    ("changes", "tone", "words"),
    [
        ({}, "good", "together with any one site"),
        ({"epsilon": 1000}, "bad", "next to nothing"),
        ({"epsilon": 8}, "open", "guarantees little"),
        ({"delta": 0.9}, "bad", "revealed outright"),
        ({"public_size": 200_000}, "bad", "revealed outright"),
        ({"public_size": 50_000}, "open", "well under 1 in 50,000"),
        ({"privacy_unit": "row at one site"}, "open", "several rows"),
        ({"epsilon_at_two_sites": 2.153}, "good", "two sites hold has ε = 2.15"),
        ({"drafted_schema": True}, "open", "drafted"),
        ({"epsilon_any_update": 9.5}, "open", "any other update it is 9.5"),
    ],
)
def test_a_weak_guarantee_is_never_green(changes, tone, words):
    settings = {"aggregation": "paillier", "noise": "distributed", "colluders": 1}
    summary = {"settings": settings, "sites": [{}] * 5, "epsilon": 1, "delta": 1e-5}
    finding = guarantee(summary | {"privacy_unit": "patient", "public_size": 4000} | changes)
    assert (finding.tone, words in finding.detail) == (tone, True)

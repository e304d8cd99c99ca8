import pytest

from flower_secure.simulations.report.comparison import Comparison, Rival, SiteAlone
from flower_secure.simulations.report.findings import benefit, cost, leakage
from flower_secure.simulations.report.intervals import Estimate
from flower_secure.simulations.report.leakage.canaries import CanaryAudit, Trial
from flower_secure.simulations.report.leakage.membership import Attack

SUMMARY = {"epsilon": 1.0}


def around(value):
    return Estimate(value, value - 0.01, value + 0.01)


def rival(gain):
    return Rival(around(0.8 - gain), around(gain))


def comparison(pooled=0.0, gains=(), at_home=None):
    sites = [SiteAlone("A", 100, rival(gain), at_home) for gain in gains]
    return Comparison(around(0.8), rival(pooled), None, sites, [], 1000, 300)


@pytest.mark.parametrize(
    ("gains", "answer"),
    [
        ((0.05, 0.05), "Yes."),
        ((0.05, 0.005), "For 1 of 2 sites."),
        ((0.005, -0.005), "The test rows cannot tell."),
        ((0.05, -0.05), "For 1 of 2 sites, and worse for 1."),
        ((0.005, -0.05), "Not clearly for any site, and worse for 1."),
        ((-0.05, -0.05), "No."),
        ((), "Not measured."),
    ],
)
def test_a_gain_counts_only_outside_its_interval(gains, answer):
    assert benefit(comparison(gains=gains)).answer == answer


def test_a_loss_on_a_site_s_own_rows_is_not_hidden_by_a_gain_overall():
    assert "not on every" in benefit(comparison(gains=[0.05], at_home=rival(-0.05))).answer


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
    canaries = CanaryAudit(Trial(0, private), Trial(0, control), 4.0)
    assert words in leakage(SUMMARY, Attack(around(auc), ()), None, canaries).answer


def test_an_attack_that_fails_on_the_control_too_is_said_to_prove_little():
    failed, worked = Attack(around(0.5), ()), Attack(around(0.7), ())
    assert "proves little" in leakage(SUMMARY, failed, failed, None).detail
    assert "proves little" not in leakage(SUMMARY, failed, worked, None).detail

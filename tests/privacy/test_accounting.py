import math

import dp_accounting
import numpy as np
import pytest
from scipy.stats import norm

from flower_secure.errors import SettingError
from flower_secure.privacy.accounting import (
    LEAST_NOISE,
    GaussianEvent,
    calibrate_noise,
    epsilon_at_two_sites,
    spent_epsilon,
)


@pytest.mark.parametrize(
    ("rate", "noise", "steps", "rdp", "prv"),
    [
        (256 / 60000, 1.1, 14_062, 2.597, 2.392),
        (256 / 60000, 1.3, 3_516, 0.955, 0.875),
        (0.05, 4.0, 200, 0.733, 0.676),
    ],
)
def test_known_answers_of_opacus(rate, noise, steps, rdp, prv):
    epsilon = spent_epsilon([GaussianEvent(noise, rate, steps)], 1e-5)
    assert epsilon == pytest.approx(prv, abs=0.02)
    assert epsilon < rdp


@pytest.mark.parametrize(("shares", "expected"), [(4, 1.14), (3, 1.37), (1, 3.02)])
def test_known_cost_of_missing_noise_shares(shares, expected):
    noise = calibrate_noise(1.0, 1e-5, 0.05, 200) * math.sqrt(shares / 5)
    assert spent_epsilon([GaussianEvent(noise, 0.05, 200)], 1e-5) == pytest.approx(
        expected, rel=0.025
    )


@pytest.mark.parametrize("noise", [0.5, 3.0, 200.0])
def test_epsilon_is_a_close_upper_bound_on_the_exact_gaussian_curve(noise):
    def exact_delta(epsilon):
        centre, half = -epsilon * noise, 0.5 / noise
        return norm.cdf(centre + half) - math.exp(epsilon) * norm.cdf(centre - half)

    epsilon = spent_epsilon([GaussianEvent(noise)], 1e-5)
    assert exact_delta(epsilon) <= 1e-5 * (1 + 1e-6) < exact_delta(0.99 * epsilon)


def test_events_compose():
    round_, other = GaussianEvent(2.0, 0.1, 5), GaussianEvent(10.0)
    together = spent_epsilon([round_] * 20, 1e-5)
    assert together == spent_epsilon([GaussianEvent(2.0, 0.1, 100)], 1e-5)
    assert spent_epsilon([other, *[round_] * 20], 1e-5) > together


@pytest.mark.parametrize("beside", [(), (GaussianEvent(8.0, 0.1, 5),)])
def test_a_budget_split_into_shares_costs_exactly_the_whole(beside):
    random = np.random.default_rng(0)
    for noise in (16.0, 5.0, calibrate_noise(1.0, 1e-5, 1.0, 1), *random.uniform(1, 30, 5)):
        whole = spent_epsilon([GaussianEvent(noise), *beside], 1e-5)
        for count in range(2, 80):
            for shares in (random.dirichlet(np.ones(count)), [1 / count] * count):
                split = [GaussianEvent(noise / math.sqrt(share)) for share in shares]
                assert spent_epsilon([*split, *beside], 1e-5) == whole


@pytest.mark.parametrize("sampled_steps", [0, 20])
def test_merging_agrees_with_composing_one_by_one(sampled_steps):
    events = [
        GaussianEvent(7.0, 1.0, 3),
        GaussianEvent(11.0),
        GaussianEvent(2.0, 0.1, sampled_steps),
    ]
    slow = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    for event in events:
        release = dp_accounting.GaussianDpEvent(event.noise_multiplier)
        if event.steps:
            slow.compose(
                dp_accounting.PoissonSampledDpEvent(event.sample_rate, release), event.steps
            )
    assert spent_epsilon(events, 1e-5) == pytest.approx(slow.get_epsilon(1e-5), rel=3e-3)


def test_an_empty_history_costs_nothing():
    assert spent_epsilon([], 1e-5) == 0
    assert spent_epsilon([GaussianEvent(1.0, 0.1, 0)], 1e-5) == 0


@pytest.mark.parametrize(
    ("epsilon", "rate", "steps"), [(0.01, 0.2, 50), (0.5, 0.2, 50), (8, 0.01, 1000), (1, 1.0, 1)]
)
def test_calibration_meets_the_target_and_wastes_little(epsilon, rate, steps):
    noise = calibrate_noise(epsilon, 1e-5, rate, steps)
    assert 0.99 * epsilon < spent_epsilon([GaussianEvent(noise, rate, steps)], 1e-5) <= epsilon


def test_calibration_leaves_room_for_other_events():
    count = GaussianEvent(8.0)
    noise = calibrate_noise(1.0, 1e-5, 0.2, 50, (count,))
    assert 0.99 < spent_epsilon([count, GaussianEvent(noise, 0.2, 50)], 1e-5) <= 1
    with pytest.raises(SettingError, match="epsilon"):
        calibrate_noise(0.1, 1e-5, 0.2, 50, (count,))


def test_a_huge_epsilon_still_gets_noise():
    assert calibrate_noise(1e6, 1e-5, 1.0, 1) == LEAST_NOISE


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("noise_multiplier", lambda: GaussianEvent(0.0)),
        ("sample_rate", lambda: GaussianEvent(1.0, 1.5)),
        ("steps", lambda: GaussianEvent(1.0, 0.5, 2.5)),
        ("delta", lambda: spent_epsilon([], 0.0)),
        ("event", lambda: spent_epsilon([(1.0, 0.5, 2)], 1e-5)),
        ("epsilon", lambda: calibrate_noise(math.nan, 1e-5, 0.5, 2)),
    ],
)
def test_bad_settings_are_named(name, call):
    with pytest.raises(SettingError, match=f"^{name} = "):
        call()


def test_a_patient_at_two_sites_spends_more_than_double_only_under_one_noise():
    whole = [GaussianEvent(calibrate_noise(1.0, 1e-5, 1.0, 1))]
    found = [epsilon_at_two_sites(whole, 1e-5, mode) for mode in ("local", "distributed")]
    assert found == pytest.approx([1.46, 2.15], abs=0.005)
    # The mixture meets the formula as sampling ends, and stays under the bound of group privacy.
    nearly = [GaussianEvent(whole[0].noise_multiplier, 0.9999)]
    assert 2.15 < epsilon_at_two_sites(nearly, 1e-5, "central") < 2.17
    sampled = [GaussianEvent(calibrate_noise(1.0, 1e-5, 0.2, 50), 0.2, 50)]
    assert 2.1 < epsilon_at_two_sites(sampled, 1e-5, "central") < 2 * spent_epsilon(sampled, 2.4e-6)

import pytest

from flower_secure.errors import SettingError
from flower_secure.privacy.accounting import (
    SCHEDULES,
    GaussianEvent,
    calibrate_noise,
    noise_schedule,
    spent_epsilon,
)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("rounds", [1, 3, 50])
def test_every_schedule_spends_the_same_epsilon(schedule, rounds):
    count = GaussianEvent(20.0)
    noise = noise_schedule(1.0, 1e-5, 0.2, rounds, 5, schedule, [count])
    events = [GaussianEvent(level, 0.2, 5) for level in noise]
    assert len(noise) == rounds
    assert 0.995 < spent_epsilon([count, *events], 1e-5) <= 1


def test_the_shapes():
    constant, rising, falling = (noise_schedule(1.0, 1e-5, 0.2, 10, 5, name) for name in SCHEDULES)
    assert constant == (calibrate_noise(1.0, 1e-5, 0.2, 50),) * 10
    assert list(rising) == sorted(rising)
    assert falling == rising[::-1]
    assert rising[0] < constant[0] < rising[-1] == pytest.approx(1.5 * rising[0])
    assert len(set(rising)) == 4


@pytest.mark.parametrize(
    "change", [{"schedule": "cosine"}, {"rounds": 0}, {"steps_per_round": 0}, {"sample_rate": 2}]
)
def test_a_bad_setting_is_named(change):
    settings = {"epsilon": 1.0, "delta": 1e-5, "sample_rate": 0.2, "rounds": 3}
    with pytest.raises(SettingError, match=f"^{next(iter(change))} = "):
        noise_schedule(**settings | change)

"""How a budget is spread over the rounds of a run."""

from collections import Counter
from collections.abc import Iterable

from flower_secure.privacy.accounting import GaussianEvent, calibrate_scale
from flower_secure.setting_checks import require_choice, require_count

SCHEDULES = ("constant", "rising", "falling")
# The accountant's time grows with the number of distinct noise levels, not of rounds.
_MOST_LEVELS = 4
_MOST_OVER_LEAST_NOISE = 1.5


def noise_schedule(
    epsilon: float,
    delta: float,
    sample_rate: float,
    rounds: int,
    steps_per_round: int = 1,
    schedule: str = "constant",
    beside: Iterable[GaussianEvent] = (),
) -> tuple[float, ...]:
    """Give one noise multiplier for each round, so that all rounds together spend `epsilon`.

    Parameters
    ----------
    epsilon, delta
        The budget.
    sample_rate, rounds, steps_per_round
        The releases that the noise is for.
    schedule
        "constant", or noise that is "rising" or "falling" by a factor of 1.5 in up to four stages.
    beside
        Other events that the same budget must cover.
    """
    require_count("rounds", rounds)
    require_count("steps_per_round", steps_per_round)
    require_choice("schedule", schedule, SCHEDULES)
    levels = 1 if schedule == "constant" else min(rounds, _MOST_LEVELS)
    factors = [
        _MOST_OVER_LEAST_NOISE ** (index * levels // rounds / max(levels - 1, 1))
        for index in range(rounds)
    ]
    shape = tuple(
        GaussianEvent(factor, sample_rate, count * steps_per_round)
        for factor, count in Counter(factors).items()
    )
    scale = calibrate_scale(epsilon, delta, shape, tuple(beside))
    if schedule == "falling":
        factors.reverse()
    return tuple(float(scale * factor) for factor in factors)

"""Privacy events, the ε that they add up to, and the noise that meets a target.

Two data sets are neighbours when one has a unit (a row, or a patient) that the other lacks.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from decimal import ROUND_FLOOR, Context
from functools import lru_cache

from flower_secure.errors import SettingError
from flower_secure.setting_checks import (
    require_choice,
    require_count,
    require_delta,
    require_positive,
    require_rate,
)

# Below this the noise protects nobody, and the accountant's tables grow without bound.
LEAST_NOISE = 0.1
MOST_NOISE = 1e6
_CALIBRATION_TOLERANCE = 1e-3
_FLOAT_ROUNDING = 1e-14
_SAME_EPSILON = 1e-6
_TEN_DIGITS_DOWN = Context(prec=10, rounding=ROUND_FLOOR)

SCHEDULES = ("constant", "rising", "falling")
# The accountant's time grows with the number of distinct noise levels, not of rounds.
_MOST_NOISE_LEVELS = 4
_MOST_OVER_LEAST_NOISE = 1.5


@dataclass(frozen=True)
class GaussianEvent:
    """Releases of a Poisson-sampled sum with Gaussian noise.

    Attributes
    ----------
    noise_multiplier
        The noise's standard deviation, over the most that one unit moves the sum.
    sample_rate
        The chance that a unit is in a sum.
    steps
        The number of such releases.
    """

    noise_multiplier: float
    sample_rate: float = 1.0
    steps: int = 1

    def __post_init__(self) -> None:
        require_positive("noise_multiplier", self.noise_multiplier)
        require_rate("sample_rate", self.sample_rate)
        require_count("steps", self.steps, least=0)


def spent_epsilon(events: Iterable[GaussianEvent], delta: float) -> float:
    """Give an upper bound on the ε of all events together, by privacy loss distributions."""
    require_delta(delta)
    steps: Counter[tuple[float, float]] = Counter()
    for event in events:
        if not isinstance(event, GaussianEvent):
            raise SettingError("event", type(event).__name__, "a GaussianEvent")
        steps[event.noise_multiplier, event.sample_rate] += event.steps
    kinds = [GaussianEvent(*kind, count) for kind, count in sorted(steps.items()) if count]
    merged = [event for event in kinds if event.sample_rate < 1]
    if unsampled := [event for event in kinds if event.sample_rate == 1]:
        merged.append(_as_one(unsampled))
    return _compose(tuple(merged), delta) if merged else 0.0


def epsilon_at_two_sites(events: Sequence[GaussianEvent], delta: float, mode: str) -> float:
    """Give the ε of a patient whom two sites hold, where each site has spent these events.

    Under local noise that is two spends. Under any other, one noise has to hide both sites' parts,
    so the patient moves a sum by 0, 1 or 2 bounds, as each site samples them or not.
    """
    if mode == "local":
        return spent_epsilon([*events, *events], delta)
    if all(event.sample_rate == 1 for event in events):
        halved = (replace(e, noise_multiplier=e.noise_multiplier / 2) for e in events)
        return spent_epsilon(halved, delta)
    import dp_accounting

    # A mixture is slow on a fine grid, and this one overstates ε by about 1%.
    grid = spent_epsilon(events, delta) / (7 * math.sqrt(max(50, sum(e.steps for e in events))))
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=grid)
    for event, count in Counter(events).items():
        chances = [
            math.comb(2, n) * event.sample_rate**n * (1 - event.sample_rate) ** (2 - n)
            for n in range(3)
        ]
        mixture = dp_accounting.dp_event.MixtureOfGaussiansDpEvent(
            event.noise_multiplier, [0, 1, 2], chances
        )
        accountant.compose(mixture, count * event.steps)
    return float(accountant.get_epsilon(delta))


def calibrate_noise(
    epsilon: float,
    delta: float,
    sample_rate: float,
    steps: int,
    beside: tuple[GaussianEvent, ...] = (),
) -> float:
    """Find the least noise multiplier, to within 0.1%, that spends at most `epsilon`.

    Parameters
    ----------
    epsilon, delta
        The budget.
    sample_rate, steps
        The releases that the noise is for.
    beside
        Other events that the same budget must cover.
    """
    require_count("steps", steps)
    return calibrate_scale(epsilon, delta, (GaussianEvent(1.0, sample_rate, steps),), beside)


@lru_cache(maxsize=256)
def calibrate_scale(
    epsilon: float,
    delta: float,
    shape: tuple[GaussianEvent, ...],
    beside: tuple[GaussianEvent, ...] = (),
) -> float:
    """Find the least factor on the noise of all events in `shape` that spends at most `epsilon`."""
    require_positive("epsilon", epsilon)
    steps = sum(event.steps for event in shape)

    def fits(scale: float) -> bool:
        scaled = [replace(e, noise_multiplier=scale * e.noise_multiplier) for e in shape]
        return spent_epsilon([*beside, *scaled], delta) <= epsilon

    # Come down from much noise, where the accountant is quickest.
    enough = 16.0
    while not fits(enough):
        enough *= 4
        if enough > MOST_NOISE:
            raise SettingError("epsilon", epsilon, f"large enough for {steps} steps")
    too_little = enough / 2
    while fits(too_little):
        if too_little == LEAST_NOISE:
            return LEAST_NOISE
        enough, too_little = too_little, max(too_little / 2, LEAST_NOISE)
    while enough > too_little * (1 + _CALIBRATION_TOLERANCE):
        middle = math.sqrt(enough * too_little)
        enough, too_little = (middle, too_little) if fits(middle) else (enough, middle)
    return enough


def shortfall(events: Sequence[GaussianEvent], epsilon: float, delta: float) -> list[GaussianEvent]:
    """Give one more release, if these need it to cost at least `epsilon` together."""
    if not epsilon or spent_epsilon(events, delta) >= epsilon * (1 - _SAME_EPSILON):
        return []
    if epsilon > spent_epsilon([GaussianEvent(LEAST_NOISE)], delta):
        return [GaussianEvent((2 * epsilon) ** -0.5)]  # Such a release costs more than 1/2σ².
    noise = calibrate_noise(epsilon, delta, 1.0, 1, tuple(events))
    return [GaussianEvent(noise / (1 + _CALIBRATION_TOLERANCE))]


def _as_one(unsampled: list[GaussianEvent]) -> GaussianEvent:
    """Give the one release that reveals just what these do together: their 1/σ² add up."""
    noise = 1 / math.hypot(*(math.sqrt(e.steps) / e.noise_multiplier for e in unsampled))
    # However a budget was split, the last bits must not decide whether it fits its cap.
    rounded = _TEN_DIGITS_DOWN.create_decimal_from_float(noise * (1 + _FLOAT_ROUNDING))
    return GaussianEvent(float(rounded))


@lru_cache(maxsize=1024)
def _compose(events: tuple[GaussianEvent, ...], delta: float) -> float:
    import dp_accounting  # It takes a second, and many a process only names events.

    if len(events) == 1 and events[0].sample_rate == 1:
        # One Gaussian release has a formula, so it needs no grid.
        return float(dp_accounting.get_epsilon_gaussian(events[0].noise_multiplier, delta))
    accountant = dp_accounting.pld.PLDAccountant(
        dp_accounting.NeighboringRelation.ADD_OR_REMOVE_ONE, _loss_interval(events)
    )
    for event in events:
        release = dp_accounting.GaussianDpEvent(event.noise_multiplier)
        if event.sample_rate < 1:
            release = dp_accounting.PoissonSampledDpEvent(event.sample_rate, release)
        accountant.compose(release, int(event.steps))
    return float(accountant.get_epsilon(delta))


def _loss_interval(events: tuple[GaussianEvent, ...]) -> float:
    """Choose the grid of privacy losses. Any grid gives an upper bound; a fine one is slow."""
    variance = widest = 0.0
    for event in events:
        shift = 1 / event.noise_multiplier
        sampled = event.sample_rate**2 * math.expm1(min(shift**2, 100))
        variance += event.steps * min(sampled, shift**2)
        widest = max(widest, shift * (10 + shift))
    typical_loss = math.sqrt(variance / sum(event.steps for event in events))
    return max(typical_loss / 10, widest / 20_000)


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
    levels = 1 if schedule == "constant" else min(rounds, _MOST_NOISE_LEVELS)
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

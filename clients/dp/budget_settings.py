"""What a run may spend under local noise, and the noise that keeps it to that."""

from dataclasses import dataclass

import numpy as np

from flower_secure.privacy.accounting import GaussianEvent, calibrate_noise, spent_epsilon
from flower_secure.privacy.noise import add_noise
from flower_secure.privacy.schedule import SCHEDULES, noise_schedule
from flower_secure.setting_checks import (
    require_choice,
    require_count,
    require_delta,
    require_positive,
    require_rate,
)

# The count gets this many times the noise that would use up the budget. Training then needs
# about 2% more noise.
_COUNT_NOISE_FACTOR = 5.0


@dataclass(frozen=True)
class Spending:
    """A run's calibrated noise, and how far the run has come.

    Attributes
    ----------
    noise_multipliers
        The noise of a training step in each round, in clipping norms.
    count_noise
        The standard deviation of the noise in `size`, or 0 if the caller gave a public size.
    size
        The public stand-in for the number of units.
    rounds
        The rounds charged so far.
    """

    noise_multipliers: list[float]
    count_noise: float
    size: int
    rounds: int

    @property
    def noise_multiplier(self) -> float:
        """The noise of the round that was charged last."""
        return self.noise_multipliers[self.rounds - 1]


@dataclass(frozen=True)
class BudgetSettings:
    """The settings that ε depends on. They are fixed for a run."""

    epsilon: float
    delta: float
    rounds: int
    steps_per_round: int
    sample_rate: float
    public_size: int | None
    schedule: str

    def __post_init__(self) -> None:
        require_positive("epsilon", self.epsilon)
        require_delta(self.delta)
        require_count("rounds", self.rounds)
        require_count("steps_per_round", self.steps_per_round)
        require_rate("sample_rate", self.sample_rate)
        if self.public_size is not None:
            require_count("public_size", self.public_size)
        require_choice("schedule", self.schedule, SCHEDULES)

    def begin(self, units: int) -> Spending:
        """Calibrate the noise. Without a public size, `units` is read once, through noise."""
        if self.public_size is None:
            count_noise = _COUNT_NOISE_FACTOR * calibrate_noise(self.epsilon, self.delta, 1.0, 1)
            noised = add_noise(np.array([float(units)]), count_noise)[0]
            # A size that noise has taken to nearly zero would blow up the step.
            size = round(max(float(noised), count_noise, 1.0))
        else:
            count_noise, size = 0.0, int(self.public_size)
        multipliers = noise_schedule(
            self.epsilon,
            self.delta,
            float(self.sample_rate),
            int(self.rounds),
            int(self.steps_per_round),
            self.schedule,
            _count_events(count_noise),
        )
        return Spending(list(multipliers), count_noise, size, rounds=0)

    def events(self, spending: Spending, start: int, stop: int) -> list[GaussianEvent]:
        """List the releases of the rounds in a range. The count belongs to round 0."""
        training = [
            GaussianEvent(noise, float(self.sample_rate), int(self.steps_per_round))
            for noise in spending.noise_multipliers[start:stop]
        ]
        return _count_events(spending.count_noise) + training if start == 0 else training

    def public_metrics(self, spending: Spending) -> dict[str, float | int]:
        """Describe all that the run has spent so far. No value depends on the data."""
        return {
            "dp-epsilon": spent_epsilon(self.events(spending, 0, spending.rounds), self.delta),
            "dp-delta": float(self.delta),
            "dp-noise-multiplier": spending.noise_multiplier,
            "dp-sample-rate": float(self.sample_rate),
            "dp-steps": int(spending.rounds * self.steps_per_round),
        }


def _count_events(count_noise: float) -> list[GaussianEvent]:
    return [GaussianEvent(count_noise)] if count_noise else []

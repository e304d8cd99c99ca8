"""What a run may spend, and what it has spent, kept in the node's `Context.state`."""

from dataclasses import asdict, dataclass
from typing import cast

import numpy as np
from flwr.app import ConfigRecord, RecordDict

from flower_secure.errors import Refusal
from flower_secure.privacy.accounting import (
    GaussianEvent,
    calibrate_noise,
    require_count,
    require_delta,
    require_positive,
    require_rate,
    spent_epsilon,
)
from flower_secure.privacy.noise import add_noise

_PLAN_KEY = "flower-secure.dp.plan"
_SPENDING_KEY = "flower-secure.dp.spending"
# The count gets this many times the noise that would use up the budget. Training then needs
# about 2% more noise.
_COUNT_NOISE_FACTOR = 5.0


@dataclass(frozen=True)
class Plan:
    """The settings that ε depends on. They are fixed for a run."""

    epsilon: float
    delta: float
    rounds: int
    steps_per_round: int
    sample_rate: float
    public_size: int | None

    def __post_init__(self) -> None:
        require_positive("epsilon", self.epsilon)
        require_delta(self.delta)
        require_count("rounds", self.rounds)
        require_count("steps_per_round", self.steps_per_round)
        require_rate("sample_rate", self.sample_rate)
        if self.public_size is not None:
            require_count("public_size", self.public_size)


@dataclass(frozen=True)
class Spending:
    """A run's calibrated noise, and how far the run has come.

    Attributes
    ----------
    noise_multiplier
        The noise of each training step, in clipping norms.
    count_noise
        The standard deviation of the noise in `size`, or 0 if the caller gave a public size.
    size
        The public stand-in for the number of units.
    rounds
        The rounds charged so far.
    """

    noise_multiplier: float
    count_noise: float
    size: int
    rounds: int


def charge_round(state: RecordDict, plan: Plan, units: int) -> Spending:
    """Record one more round, before it is trained, or refuse it.

    Parameters
    ----------
    state
        The node's state, which outlives the client object.
    plan
        The settings. They must be those of the run's first round.
    units
        The true number of units. It is read once, through noise, if the plan has no public size.
    """
    settings = ConfigRecord({name: float(value or 0) for name, value in asdict(plan).items()})
    if _PLAN_KEY not in state and _SPENDING_KEY not in state:
        before = _begin(plan, units)
    else:
        before = _resume(state, settings)
    if before.rounds >= plan.rounds:
        raise Refusal(
            "budget-spent",
            f"all {plan.rounds} rounds that ε = {plan.epsilon} was planned for are used: "
            "give DPClient the number of rounds that the run will have",
        )
    after = Spending(before.noise_multiplier, before.count_noise, before.size, before.rounds + 1)
    state[_PLAN_KEY] = settings
    state[_SPENDING_KEY] = ConfigRecord(asdict(after))
    return after


def public_metrics(plan: Plan, spending: Spending) -> dict[str, float | int]:
    """Describe all that the run has spent so far. No value depends on the data."""
    steps = int(spending.rounds * plan.steps_per_round)
    training = GaussianEvent(spending.noise_multiplier, float(plan.sample_rate), steps)
    return {
        "dp-epsilon": spent_epsilon([*_count_events(spending.count_noise), training], plan.delta),
        "dp-delta": float(plan.delta),
        "dp-noise-multiplier": training.noise_multiplier,
        "dp-sample-rate": training.sample_rate,
        "dp-steps": steps,
    }


def _begin(plan: Plan, units: int) -> Spending:
    if plan.public_size is None:
        count_noise = _COUNT_NOISE_FACTOR * calibrate_noise(plan.epsilon, plan.delta, 1.0, 1)
        noised = add_noise(np.array([float(units)]), count_noise)[0]
        # A size that noise has taken to nearly zero would blow up the step.
        size = round(max(float(noised), count_noise, 1.0))
    else:
        count_noise, size = 0.0, int(plan.public_size)
    steps = plan.rounds * plan.steps_per_round
    noise_multiplier = calibrate_noise(
        plan.epsilon, plan.delta, float(plan.sample_rate), steps, _count_events(count_noise)
    )
    return Spending(noise_multiplier, count_noise, size, rounds=0)


def _resume(state: RecordDict, settings: ConfigRecord) -> Spending:
    try:
        first, kept = state.config_records[_PLAN_KEY], state.config_records[_SPENDING_KEY]
        spending = Spending(
            cast(float, kept["noise_multiplier"]),
            cast(float, kept["count_noise"]),
            cast(int, kept["size"]),
            cast(int, kept["rounds"]),
        )
    except KeyError:
        raise Refusal(
            "budget-damaged", "the app removed a 'flower-secure.dp' record from context.state"
        ) from None
    if changed := [name for name in settings if first.get(name) != settings[name]]:
        raise Refusal(
            "budget-changed",
            f"{', '.join(changed)} changed during the run: keep the first round's settings",
        )
    return spending


def _count_events(count_noise: float) -> tuple[GaussianEvent, ...]:
    return (GaussianEvent(count_noise),) if count_noise else ()

"""Noise that the secure sum takes care of: the coordinator's settings, and what sites are told."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import Field

from flower_secure.errors import SettingError
from flower_secure.privacy.accounting import noise_schedule
from flower_secure.protocol.messages import Count
from flower_secure.protocol.wire import Message
from flower_secure.setting_checks import (
    require_choice,
    require_count,
    require_positive,
    use_python_numbers,
)

Unit = Literal["patient", "site"]
UNITS = get_args(Unit)
Mode = Literal["local", "distributed", "central"]
MODES = get_args(Mode)
Positive = Annotated[float, Field(gt=1e-30, lt=1e30)]

# A step of DP-SGD releases one vector, to which a patient adds at most 1 in norm: this much in an
# entry that counts the batch, and the rest as a gradient. So one event covers both.
COUNT_SHARE = 0.1
GRADIENT_SHARE = math.sqrt(1 - COUNT_SHARE**2)

_MOST_PATIENTS = 1 << 18
# A size is replaced once the counts exceed this multiple of it by so many of their deviations.
_TOO_LOW, _DEVIATIONS = 2.0, 3.0
# Training stops once this share of the patients adds nothing, by so many deviations.
_MOST_LEFT_OUT, _SURE = 0.05, 5.0
LEFT_OUT = (
    "many patients add nothing, as with a column of NaN or labels that do not suit the loss: the "
    "site's log has the cause"
)


class NoiseTerms(Message):
    """The noise that a plan calls for in this round, and the budget of the whole run."""

    mode: Mode
    unit: Unit
    epsilon: Positive
    delta: Annotated[float, Field(ge=1e-12, lt=1)]
    noise_multiplier: Annotated[float, Field(ge=0.1, le=1e7)]
    clipping_norm: Positive
    sample_rate: Annotated[float, Field(gt=0, le=1)]
    colluders: Count
    rounds: Annotated[int, Field(ge=1, le=1_000_000)] = 1
    schedule: Literal["constant", "rising", "falling"] = "constant"

    @property
    def bound(self) -> float:
        """The most that one unit moves the sum: a patient's gradient and count, or an update."""
        return self.clipping_norm / (GRADIENT_SHARE if self.unit == "patient" else 1)


@dataclass
class BatchCounts:
    """What the noised counts of the batches of DP-SGD have shown so far.

    A step's sum ends with two entries. Each sampled patient adds to the first. One who adds no
    gradient adds to the second in its place.
    """

    total: float = 0.0
    left_out: float = 0.0
    variance: float = 0.0
    rates: float = 0.0

    @staticmethod
    def entries(sampled: int, left_out: int, bound: float) -> list[float]:
        """Write the two entries of a sum with this bound."""
        return [COUNT_SHARE * bound * sampled, GRADIENT_SHARE * bound * left_out]

    def add(self, entries: Sequence[float], deviation: float, bound: float, rate: float) -> None:
        """Take in one sum's entries, whose noise has this deviation."""
        self.total += entries[0] / (COUNT_SHARE * bound)
        self.left_out += entries[1] / (GRADIENT_SHARE * bound)
        self.variance += (deviation / (COUNT_SHARE * bound)) ** 2
        self.rates += rate

    @property
    def many_left_out(self) -> bool:
        """Whether so many patients add nothing that the model would be wrong."""
        deviation = math.sqrt(self.variance)
        least = self.left_out - _SURE * deviation * COUNT_SHARE / GRADIENT_SHARE
        return least > _MOST_LEFT_OUT * max(self.total, deviation)

    def size(self, stated: int | None) -> int:
        """Return the stated size, unless there is none or it is far too low."""
        counted, deviation = self.total / self.rates, math.sqrt(self.variance) / self.rates
        if stated is not None and counted - _DEVIATIONS * deviation <= _TOO_LOW * stated:
            return stated
        # A size that noise has taken to nearly zero would blow up the step.
        return round(max(counted, 2 * deviation, 1))


class Unstated(int):
    """A default that can be told from the same number when it is given."""


@dataclass(frozen=True, kw_only=True)
class SumNoise:
    """The noise in a sum: the settings that `SiteNoise` and `PatientNoise` have in common.

    Parameters
    ----------
    mode
        Who adds the noise: each site all of it ("local"), each site a share ("distributed"), or
        the coordinator ("central").
    epsilon, delta
        The budget of the whole run.
    rounds
        The rounds that the budget must last. A site that has taken part in as many declines.
    clipping_norm
        The most that one unit adds to a sum.
    colluders
        How many sites may take their shares of distributed noise out again. With 0, ε does not
        hold against a site that takes part and gets the model. Under `consortium run` it is the
        roster's number, unless a higher one is given.
    schedule
        "constant", "rising" or "falling" noise, for the same total ε.
    """

    mode: str
    epsilon: float
    rounds: int
    clipping_norm: float
    delta: float = 1e-5
    colluders: int = Unstated(1)
    schedule: str = "constant"

    unit: ClassVar[str]
    modes: ClassVar[tuple[str, ...]]

    def __post_init__(self) -> None:
        use_python_numbers(self)
        require_choice("mode", self.mode, self.modes)
        require_positive("clipping_norm", self.clipping_norm)
        require_count("colluders", self.colluders, least=0)
        self.terms(1)

    def terms(self, round_number: int) -> NoiseTerms:
        """Return what the sites are told in a round."""
        multiplier = self._multipliers[max(0, min(round_number, self.rounds) - 1)]
        fields: dict[str, Any] = {name: getattr(self, name, 1) for name in NoiseTerms.model_fields}
        colluders = int(self.colluders) if self.mode == "distributed" else 0
        return NoiseTerms(**{**fields, "noise_multiplier": multiplier, "colluders": colluders})

    def allowing_for(self, colluders: int) -> Self:
        """Take a roster's number of colluders, unless a higher one was given."""
        given = 0 if isinstance(self.colluders, Unstated) else self.colluders
        return replace(self, colluders=max(given, colluders))

    @property
    def most_units(self) -> int:
        """The most units that one site's sum is expected to hold."""
        return 1

    def divisor(self, round_number: int, sites: int, counts: BatchCounts) -> float:
        """Return what the noised sum is divided by to give the model's change."""
        return sites

    @cached_property
    def _multipliers(self) -> tuple[float, ...]:
        rate = getattr(self, "sample_rate", 1.0)
        return noise_schedule(self.epsilon, self.delta, rate, self.rounds, schedule=self.schedule)


@dataclass(frozen=True, kw_only=True)
class SiteNoise(SumNoise):
    """Privacy for whole sites, such as devices, with any ClientApp: the mod clips its update."""

    unit = "site"
    modes = ("local", "distributed", "central")


@dataclass(frozen=True, kw_only=True)
class PatientNoise(SumNoise):
    """Privacy for patients, with one step of DP-SGD a round across all sites' `DPClient`s.

    Parameters
    ----------
    public_size
        About how many patients all sites have together, if anyone may know. By default, or if it
        proves far too low, the noised counts that come with the sums take its place.
    sample_rate
        The chance that a patient is in a round's sum.
    learning_rate
        The step size, or a function that gives it for a round.
    momentum
        The share of a round's change that is added to the next. A resumed run starts it again.
    """

    public_size: int | None = None
    clipping_norm: float = 3.0
    sample_rate: float = 0.2
    learning_rate: float | Callable[[int], float] = 0.6
    momentum: float = 0.0

    unit = "patient"
    modes = ("distributed", "central")

    def __post_init__(self) -> None:
        use_python_numbers(self)
        if self.public_size is not None:
            require_count("public_size", self.public_size)
        if not (isinstance(self.momentum, int | float) and 0 <= self.momentum < 1):
            raise SettingError("momentum", self.momentum, "from 0 to under 1")
        require_positive("learning_rate", self._rate(1))
        super().__post_init__()

    @property
    def most_units(self) -> int:
        """Leave room for a public size that is far too low."""
        return max(4 * (self.public_size or 0), _MOST_PATIENTS)

    def divisor(self, round_number: int, sites: int, counts: BatchCounts) -> float:
        """Return the expected size of the joint batch, over the learning rate."""
        return self.sample_rate * counts.size(self.public_size) / self._rate(round_number)

    def _rate(self, round_number: int) -> float:
        rate = self.learning_rate
        return rate(round_number) if callable(rate) else rate

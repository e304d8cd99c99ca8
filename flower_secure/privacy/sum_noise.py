"""The coordinator's settings for noise that the secure sum takes care of."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from flower_secure.errors import SettingError
from flower_secure.privacy.terms import NoiseTerms
from flower_secure.setting_checks import (
    require_choice,
    require_count,
    require_positive,
    use_python_numbers,
)


@dataclass(frozen=True, kw_only=True)
class SumNoise:
    """`SiteNoise` and `PatientNoise` have these settings in common.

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
        How many sites may take their shares of distributed noise out again.
    schedule
        "constant", "rising" or "falling" noise, for the same total ε.
    """

    mode: str
    epsilon: float
    rounds: int
    clipping_norm: float
    delta: float = 1e-5
    colluders: int = 0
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
        return NoiseTerms(**{**fields, "noise_multiplier": multiplier})

    @property
    def most_units(self) -> int:
        """The most units that one site's sum is expected to hold."""
        return 1

    def divisor(self, round_number: int, sites: int) -> float:
        """Return what the noised sum is divided by to give the model's change."""
        return sites

    @cached_property
    def _multipliers(self) -> tuple[float, ...]:
        # The accountant loads SciPy, which a strategy without noise does not need.
        from flower_secure.privacy.schedule import noise_schedule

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
        About how many patients all sites have together: a public figure, never a count.
    sample_rate
        The chance that a patient is in a round's sum.
    learning_rate
        The step size, or a function that gives it for a round.
    momentum
        The share of a round's change that is added to the next. A resumed run starts it again.
    """

    public_size: int
    clipping_norm: float = 3.0
    sample_rate: float = 0.2
    learning_rate: float | Callable[[int], float] = 0.6
    momentum: float = 0.0

    unit = "patient"
    modes = ("distributed", "central")

    def __post_init__(self) -> None:
        use_python_numbers(self)
        require_count("public_size", self.public_size)
        if not (isinstance(self.momentum, int | float) and 0 <= self.momentum < 1):
            raise SettingError("momentum", self.momentum, "from 0 to under 1")
        require_positive("learning_rate", self._rate(1))
        super().__post_init__()

    @property
    def most_units(self) -> int:
        """Leave room for a public size that is far too low."""
        return 4 * self.public_size

    def divisor(self, round_number: int, sites: int) -> float:
        """Return the expected size of the joint batch, over the learning rate."""
        return self.sample_rate * self.public_size / self._rate(round_number)

    def _rate(self, round_number: int) -> float:
        rate = self.learning_rate
        return rate(round_number) if callable(rate) else rate

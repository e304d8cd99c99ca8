"""The app's settings, checked in one place for the command line and for the run config."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Self

from flower_secure.errors import SettingError

RunConfig = Mapping[str, bool | int | float | str]

AGGREGATIONS = ("paillier", "secret-share", "plain")
NOISES = ("local", "distributed", "central", "off")
SCHEDULES = ("constant", "rising", "falling")
# The secure sum carries these two, and a round of them is one step, not several.
SUM_NOISES = ("distributed", "central")
DEFAULT_ROUNDS = 10
DEFAULT_SUM_NOISE_ROUNDS = 50
DEFAULT_SITES = 5
MAX_SITES = 500
# A run config cannot hold None.
AUTO = "auto"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """One run of the app. None leaves the choice to the app, the federation or the strategy.

    The strategies know the limits of `key_bits` and `bits`, and check them when they are built.
    """

    aggregation: str = "paillier"
    noise: str = "local"
    epsilon: float = 0.5
    delta: float = 1e-5
    schedule: str = "constant"
    colluders: int = 0
    ledger: str | None = None
    ledger_cap: float | None = None
    sites: int | None = None
    rounds: int | None = None
    seed: int = 0
    min_sites: int | None = None
    threshold: int | None = None
    key_bits: int = 2048
    bits: int | None = None
    out: str = "out"

    def __post_init__(self) -> None:
        _require_choice("aggregation", self.aggregation, AGGREGATIONS)
        _require_choice("noise", self.noise, NOISES)
        if self.aggregation == "plain" and self.noise in SUM_NOISES:
            raise SettingError("noise", self.noise, "local or off with plain aggregation")
        _require_choice("schedule", self.schedule, SCHEDULES)
        _require_between("epsilon", self.epsilon, math.inf, "a finite number above 0")
        _require_between("delta", self.delta, 1, "a number above 0 and below 1")
        _require_whole("rounds", self.num_rounds, 1)
        _require_whole("seed", self.seed, 0, 2**63 - 1)
        _require_path("out", self.out)
        if self.sites is not None:
            _require_whole("sites", self.sites, 2, MAX_SITES)
        for name, size in (("key-bits", self.key_bits), ("bits", self.bits)):
            if size is not None and type(size) is not int:
                raise SettingError(name, size, "a whole number")
        for name, count in (("min-sites", self.min_sites), ("threshold", self.threshold)):
            if count is not None:
                _require_whole(name, count, 2, self.sites, " (the number of sites)")
        self._check_colluders()
        self._check_ledger()
        self._refuse_ignored_settings()

    @property
    def num_rounds(self) -> int:
        """`rounds`, or the default for the noise."""
        if self.rounds is not None:
            return self.rounds
        return DEFAULT_SUM_NOISE_ROUNDS if self.noise in SUM_NOISES else DEFAULT_ROUNDS

    def _check_colluders(self) -> None:
        least_sites = self.min_sites or (self.sites and self.sites // 2 + 1)
        most = least_sites - 1 if least_sites else None
        _require_whole("colluders", self.colluders, 0, most, " (one less than min-sites)")

    def _check_ledger(self) -> None:
        if self.ledger is not None:
            _require_path("ledger", self.ledger)
        if self.ledger_cap is not None:
            allowed = f"a finite number, no less than the run's epsilon of {self.epsilon:g}"
            _require_between("ledger-cap", self.ledger_cap, math.inf, allowed)
            if self.ledger_cap < self.epsilon:
                raise SettingError("ledger-cap", self.ledger_cap, allowed)

    def _refuse_ignored_settings(self) -> None:
        aggregation, noise = f"with {self.aggregation} aggregation", f"with noise {self.noise}"
        for ignored, when, names in (
            (self.aggregation != "paillier", aggregation, ("threshold", "key_bits")),
            (self.aggregation == "plain", aggregation, ("min_sites", "bits")),
            (self.noise != "distributed", noise, ("colluders",)),
            (self.noise == "off", noise, ("schedule", "ledger", "ledger_cap")),
        ):
            for name in names:
                if ignored and (value := getattr(self, name)) != getattr(Settings, name):
                    raise SettingError(name.replace("_", "-"), value, f"left unset {when}")

    @classmethod
    def from_run_config(cls, run_config: RunConfig) -> Self:
        """Read Flower's run config, which arrives with no check of its types."""
        known = {field.name.replace("_", "-"): field for field in fields(cls)}
        values = {}
        for key, value in run_config.items():
            _require_choice("setting", key, tuple(known))
            if value != AUTO or known[key].default is not None:
                values[known[key].name] = value
        return cls(**values)  # type: ignore[arg-type]  # __post_init__ checks the types

    def to_run_config(self) -> RunConfig:
        return {
            name.replace("_", "-"): AUTO if value is None else value
            for name, value in asdict(self).items()
        }


def _require_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise SettingError(name, value, f"one of {', '.join(choices)}")


def _require_path(name: str, value: object) -> None:
    if not isinstance(value, str) or not value:
        raise SettingError(name, value, "the path of a folder")


def _require_between(name: str, value: object, limit: float, allowed: str) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < limit:
        raise SettingError(name, value, allowed)


def _require_whole(
    name: str, value: object, least: int, most: int | None = None, most_means: str = ""
) -> None:
    if type(value) is not int or value < least or (most is not None and value > most):
        span = f"of {least} or more" if most is None else f"from {least} to {most}{most_means}"
        raise SettingError(name, value, f"a whole number {span}")

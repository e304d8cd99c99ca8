"""The app's settings, checked in one place for the command line and for the run config."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Self

from flower_secure.errors import SettingError

RunConfig = Mapping[str, bool | int | float | str]

AGGREGATIONS = ("paillier", "secret-share", "plain")
NOISES = ("local", "off")
DEFAULT_SITES = 5
MAX_SITES = 500
# A run config cannot hold None.
AUTO = "auto"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """One run of the app. None leaves the choice to the federation or to the strategy.

    The strategies know the limits of `key_bits` and `bits`, and check them when they are built.
    """

    aggregation: str = "paillier"
    noise: str = "local"
    epsilon: float = 0.5
    delta: float = 1e-5
    sites: int | None = None
    rounds: int = 10
    seed: int = 0
    min_sites: int | None = None
    threshold: int | None = None
    key_bits: int = 2048
    bits: int | None = None
    out: str = "out"

    def __post_init__(self) -> None:
        _require_choice("aggregation", self.aggregation, AGGREGATIONS)
        _require_choice("noise", self.noise, NOISES)
        _require_between("epsilon", self.epsilon, math.inf, "a finite number above 0")
        _require_between("delta", self.delta, 1, "a number above 0 and below 1")
        _require_whole("rounds", self.rounds, 1)
        _require_whole("seed", self.seed, 0, 2**63 - 1)
        if not isinstance(self.out, str) or not self.out:
            raise SettingError("out", self.out, "the path of a folder")
        if self.sites is not None:
            _require_whole("sites", self.sites, 2, MAX_SITES)
        for name, size in (("key-bits", self.key_bits), ("bits", self.bits)):
            if size is not None and type(size) is not int:
                raise SettingError(name, size, "a whole number")
        for name, count in (("min-sites", self.min_sites), ("threshold", self.threshold)):
            if count is not None:
                _require_whole(name, count, 2, self.sites, " (the number of sites)")
        self._refuse_ignored_settings()

    def _refuse_ignored_settings(self) -> None:
        ignored: dict[str, int | None] = {}
        if self.aggregation != "paillier":
            ignored |= {"threshold": self.threshold, "key-bits": self.key_bits}
        if self.aggregation == "plain":
            ignored |= {"min-sites": self.min_sites, "bits": self.bits}
        for name, value in ignored.items():
            if value != getattr(Settings, name.replace("-", "_")):
                raise SettingError(name, value, f"left unset with {self.aggregation} aggregation")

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


def _require_between(name: str, value: object, limit: float, allowed: str) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < limit:
        raise SettingError(name, value, allowed)


def _require_whole(
    name: str, value: object, least: int, most: int | None = None, most_means: str = ""
) -> None:
    if type(value) is not int or value < least or (most is not None and value > most):
        span = f"of {least} or more" if most is None else f"from {least} to {most}{most_means}"
        raise SettingError(name, value, f"a whole number {span}")

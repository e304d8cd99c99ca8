"""The coordinator's choices that do not depend on the protocol."""

from collections.abc import Collection
from dataclasses import dataclass

from flower_secure.averaging.extremes import Scale
from flower_secure.averaging.layout import LEAST_KEEP
from flower_secure.errors import SettingError
from flower_secure.privacy.sum_noise import SumNoise
from flower_secure.setting_checks import use_python_numbers


@dataclass(frozen=True)
class AveragingOptions:
    """See `SecureStrategy` for their meaning."""

    min_sites: int | None = None
    bits: int | None = None
    total_metrics: Collection[str] = ()
    noise: SumNoise | None = None
    keep: float = 1.0
    max_norm: float | None = None
    resumes: int | None = None
    scales: tuple[Scale, ...] = ()
    further: bool = False

    def __post_init__(self) -> None:
        use_python_numbers(self)
        if self.min_sites is not None and not (type(self.min_sites) is int and self.min_sites > 1):
            raise SettingError("min_sites", self.min_sites, "a whole number, 2 or more")
        if self.bits is not None and not (type(self.bits) is int and 8 <= self.bits <= 44):
            raise SettingError("bits", self.bits, "a whole number from 8 to 44")
        if isinstance(self.total_metrics, str):
            raise SettingError("total_metrics", self.total_metrics, "a list of names")
        if not (isinstance(self.keep, int | float) and LEAST_KEEP <= self.keep <= 1):
            raise SettingError("keep", self.keep, f"a share of the values, {LEAST_KEEP} to 1")
        norm = self.max_norm
        if norm is not None and not (isinstance(norm, int | float) and norm > 0):
            raise SettingError("max_norm", norm, "a number above 0")
        if self.noise is not None:
            self._check_noise(self.noise)

    def _check_noise(self, noise: SumNoise) -> None:
        if not isinstance(noise, SumNoise):
            raise SettingError("noise", noise, "a PatientNoise or a SiteNoise")
        if self.min_sites is not None and noise.colluders >= self.min_sites:
            allowed = f"under min_sites, which is {self.min_sites}"
            raise SettingError("colluders", noise.colluders, allowed)
        if noise.mode != "local" and self.keep < 1:
            allowed = f"1 under {noise.mode} noise, which does not cover what a site holds back"
            raise SettingError("keep", self.keep, allowed)
        if noise.mode == "central" and self.bits is not None:
            allowed = "left unset under central noise, which would have to cover the rounding"
            raise SettingError("bits", self.bits, allowed)

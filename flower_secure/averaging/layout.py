"""The settings of a mean: what the coordinator chooses, and the layout that tells the sites."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from flower_secure.errors import SettingError
from flower_secure.privacy.sum_noise import NoiseTerms, SumNoise
from flower_secure.protocol.messages import Bytes32, SiteId
from flower_secure.protocol.wire import Message
from flower_secure.setting_checks import require_positive, use_python_numbers
from flower_secure.sums.messages import Form, Metrics, MetricShapes, qualified

MOST_STEPS = 1000
Scales = Mapping[str, tuple[float, float, float]]

RANGES = "train-ranges"
LEAST_KEEP = 0.001


class Scale(Message):
    """Equal steps over a metric's range. A sum of the sites in each step shows its extremes."""

    name: Annotated[str, Field(max_length=100)]
    low: float
    step: Annotated[float, Field(gt=0)]
    steps: Annotated[int, Field(ge=1, le=MOST_STEPS)]

    @property
    def metric(self) -> str:
        """The name of its counts in the sum."""
        return qualified("steps", "", self.name)

    def count(self, value: float) -> list[float]:
        """Put a 1 on the value's edge or between two, so that a round figure comes back whole."""
        edges = self._edges
        place = np.searchsorted(edges, value, "left") + np.searchsorted(edges, value, "right")
        return [float(at == place) for at in range(2 * len(edges) + 1)]

    def read(self, counts: Sequence[float]) -> Metrics:
        """Round outwards. Beyond the range, that is to infinity."""
        edges, held = [-math.inf, *self._edges.tolist(), math.inf], np.flatnonzero(counts)
        lowest, highest = edges[(held[0] + 1) // 2], edges[held[-1] // 2 + 1]
        return {f"{self.name}-min": lowest, f"{self.name}-max": highest}

    @property
    def _edges(self) -> NDArray[np.float64]:
        return np.array(
            [float(f"{self.low + self.step * at:.12g}") for at in range(self.steps + 1)]
        )


def scales_of(given: Scales) -> tuple[Scale, ...]:
    """Check the strategy's `extreme_metrics`."""
    try:
        return tuple(
            Scale(name=name, low=low, step=step, steps=math.ceil((high - low) / step - 1e-9))
            for name, (low, high, step) in given.items()
        )
    except (AttributeError, TypeError, ValueError, ArithmeticError):
        allowed = f"a dict of names to (lowest, highest, step), with 1 to {MOST_STEPS} steps"
        raise SettingError("extreme_metrics", given, allowed) from None


class Layout(Message):
    """What a plan's integers stand for."""

    model: Bytes32
    instructions: bytes = b""
    """At the pinned level, a hash of all that is sent with the model."""
    ranges: tuple[Annotated[float, Field(gt=1e-100, lt=1e100)], ...] = ()
    least_weight: float = 0.0
    max_weight: Annotated[float, Field(gt=0)] | None = None
    counts_norms: bool = False
    """Whether the table of magnitudes has a row for the norm of a site's change."""
    norm_bound: Annotated[float, Field(gt=0)] | None = None
    """A site whose change has a larger norm is an outlier."""
    from_zero: tuple[Annotated[int, Field(ge=0)], ...] = ()
    """The positions of the tensors whose values are sent, in place of their change. A sum of the
    counts alone has a further row for the values of each."""
    unbiased: bool = False
    grouped: bool = False
    """Whether small tensors share their rows in the table of magnitudes."""
    lists_metrics: bool = True
    """False while no site has named its metrics. One that has any then names them, and waits."""
    metrics: MetricShapes = ()
    totals: tuple[str, ...] = ()
    """The metrics that are added as they are, not weighted."""
    scales: Annotated[tuple[Scale, ...], Field(max_length=16)] = ()
    """The metrics whose extremes are asked for."""
    further: bool = False
    """Whether a reply's other records are asked for."""
    form: Form | None = None
    """The tensors that are summed, if they are not the model's."""
    keep: Annotated[float, Field(ge=LEAST_KEEP, le=1)] = 1.0
    carries: bytes = b""
    """Names the round whose held-back values every site adds, if any."""
    noise: NoiseTerms | None = None
    resumes: SiteId | None = None
    """The id of the Flower run that began the training, under which all its parts are booked."""

    @property
    def has_public_ranges(self) -> bool:
        """Whether a site's values lack the noise that would make their magnitudes safe to count."""
        return self.noise is not None and self.noise.mode != "local"

    def of_work(self) -> "Layout":
        """Return the settings that a site's work depends on, which all attempts share."""
        varying = (
            "ranges",
            "least_weight",
            "norm_bound",
            "from_zero",
            "unbiased",
            "grouped",
            "form",
            "metrics",
            "lists_metrics",
        )
        return Layout(**{name: value for name, value in self if name not in varying})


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
    leave_out_outliers: bool | None = False
    """None leaves them out unless a site reports noise of its own."""
    max_weight: float | None = None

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
        if not isinstance(self.leave_out_outliers, bool | None):
            raise SettingError("leave_out_outliers", self.leave_out_outliers, "True or False")
        if self.max_weight is not None:
            require_positive("max_weight", self.max_weight)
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
        if noise.mode != "local" and self.leave_out_outliers is not False:
            allowed = f"False under {noise.mode} noise, which clips each update already"
            raise SettingError("leave_out_outliers", self.leave_out_outliers, allowed)
        if noise.mode == "central" and self.bits is not None:
            allowed = "left unset under central noise, which would have to cover the rounding"
            raise SettingError("bits", self.bits, allowed)

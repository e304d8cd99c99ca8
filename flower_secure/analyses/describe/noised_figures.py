"""From noised totals to figures with their margins. One that the noise swamps is not given."""

import math

import numpy as np

from flower_secure.analyses.describe.quantiles import QUARTILES
from flower_secure.analyses.describe.summary import Count, Estimate
from flower_secure.analyses.design import number_scale
from flower_secure.sums.bounded.rows import Floats
from flower_secure.tables.schema import Column

MARGIN = 2.0
"""In deviations of the noise."""
_WIDEST_PERCENT = 25
# Dividing by a count that is less sure than this gives errors that are far from normal.
_SURE = 5


def counts_of(line: Floats, deviation: float, size: float, size_deviation: float) -> list[Count]:
    """Read counts that were moved evenly so as to add up to the group's size."""
    own = deviation * math.sqrt(1 - 1 / len(line))
    margin, counts = MARGIN * math.hypot(own, size_deviation / len(line)), []
    for n in line.clip(0, size).tolist():
        points = 100 * MARGIN * math.hypot(own, size_deviation * (1 / len(line) - n / size)) / size
        if points > _WIDEST_PERCENT:
            counts.append(Count())
        elif n < 1.5 * margin:
            counts.append(Count(at_most=math.ceil(n + margin)))
        else:
            counts.append(Count(Estimate(round(n), margin), Estimate(100 * n / size, points)))
    return counts


def scaled_moments(column: Column, values: Floats) -> tuple[Floats, Floats]:
    """Map the range to z in [-1, 1], and give z and 2z² - 1, which fills that interval too."""
    low, high = column.bounds
    scaled = 2 * (values.clip(low, high) - low) / (high - low) - 1
    return scaled, 2 * scaled**2 - 1


def mean_and_sd(
    column: Column, count: Estimate, sums: Floats, deviation: float
) -> dict[str, Estimate]:
    """Read the sums of `scaled_moments`, and carry their noise through to first order."""
    if count.value < max(2, _SURE * count.margin / MARGIN):
        return {}
    (low, high), spread = column.bounds, number_scale(column)[1]
    half, (first, second) = (high - low) / 2, (sums / count.value).tolist()
    noise, count_noise = MARGIN * deviation / count.value, count.margin / count.value
    figures = {}
    if (margin := half * math.hypot(noise, first * count_noise)) <= spread / 2:
        figures["mean"] = Estimate(low + half * (1 + min(1, max(-1, first))), margin)
    scale = half**2 * count.value / (count.value - 1)
    variance = scale * min(1, (second + 1) / 2 - first**2)
    slopes = noise / 2, 2 * first * noise, (2 * first**2 - second / 2) * count_noise
    if (margin := scale * math.hypot(*slopes)) < min(variance, spread**2):
        figures["sd"] = Estimate(variance**0.5, variance**0.5 - (variance - margin) ** 0.5)
    return figures


class RoundBins:
    """About this many bins over the range, centred on round numbers."""

    def __init__(self, column: Column, wanted: int) -> None:
        self._column, (low, high) = column, column.bounds
        self._digits = -math.floor(math.log10(width := (high - low) / wanted))
        unit = 10.0**-self._digits
        self._width = unit * min((1, 2, 5, 10), key=lambda k: abs(math.log(k * unit / width)))
        self._first = math.floor(low / self._width + 0.5)
        self.length = math.floor(high / self._width + 0.5) - self._first + 1

    def of(self, values: Floats) -> Floats:
        """Give each value's bin."""
        return np.asarray(np.floor(values / self._width + 0.5) - self._first).clip(
            0, self.length - 1
        )

    def quartiles(self, counts: Floats, deviation: float) -> dict[str, Estimate]:
        """Give each quartile as its bin's centre. The margin covers every bin that it may be in."""
        figures, inside = {}, np.arange(1, self.length)
        for name, share in QUARTILES.items():
            excess = counts.cumsum()[:-1] - share * counts.sum()
            weights = inside * (1 - share) ** 2 + (self.length - inside) * share**2
            band = MARGIN * deviation * np.sqrt(weights)
            at = int((excess < 0).sum())
            possible = np.append(excess >= -band, True) & np.append(True, excess <= band)
            reach = np.abs(np.flatnonzero(possible) - at).max(initial=0) + 0.5
            if (margin := float(reach * self._width)) <= number_scale(self._column)[1]:
                centre = round((self._first + at) * self._width, self._digits)
                figures[name] = Estimate(float(np.clip(centre, *self._column.bounds)), margin)
        return figures

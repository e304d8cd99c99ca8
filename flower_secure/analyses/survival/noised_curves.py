"""Curves and the log-rank test from one noised histogram, with the noise in their variances."""

from dataclasses import dataclass

import numpy as np

from flower_secure.analyses.survival.follow_up import Spells
from flower_secure.analyses.survival.life_table import (
    Z_95,
    Curve,
    excess_covariance,
    excess_events,
    from_the_end,
    log_rank_p,
)
from flower_secure.sums.bounded.rows import Floats, Indices

BINS = 10
CELLS = 2 * BINS + 1
"""A group's cells: the events in each bin, then the patients censored at each edge."""
CLEAR = 3.0
"""A count stands clear of the noise if it is so many deviations above 0."""
_RENOISINGS = 400


def cells_of(spells: Spells, horizon: float) -> tuple[Indices, Floats]:
    """Give each patient's two cells, and amounts that add up to 1.

    A censored patient is divided between the edges of their bin, and so is at risk for the share
    of it that they were followed. Half would be wrong for whole months on the edges.
    """
    place = np.round(spells.times / horizon * BINS, 9)
    bins = (np.ceil(place).astype(np.intp) - 1).clip(0, BINS - 1)
    followed = np.where(spells.events, 0, place - bins)
    first = spells.groups * CELLS + bins + BINS * ~spells.events
    return np.column_stack([first, first + 1]), np.column_stack([1 - followed, followed])


@dataclass(frozen=True, eq=False, repr=False)
class Histogram:
    """Noised `CELLS` for each group. Negative counts are kept, since raising them would bias."""

    cells: Floats
    deviation: float
    horizon: float

    @property
    def edges(self) -> Floats:
        """The bins' edges, from 0."""
        return self.horizon * np.arange(BINS + 1) / BINS

    def pooled(self) -> "Histogram":
        """Make one group of all."""
        deviation = self.deviation * len(self.cells) ** 0.5
        return Histogram(self.cells.sum(axis=0, keepdims=True), deviation, self.horizon)

    def clear_bins(self, group: int) -> tuple[Floats, Floats]:
        """Give the events and the number at risk, in the bins before the noise swamps that."""
        events, at_risk = _life_table(self.cells[group])
        noise = self.deviation * np.sqrt(2 * np.arange(BINS, 0, -1))
        clear = np.logical_and.accumulate(at_risk > np.maximum(CLEAR * noise, 0.5))
        return events[clear], at_risk[clear]

    def curve(self, group: int) -> Curve:
        """Add the noise's variance, by the delta method, to Greenwood's."""
        cells, (events, at_risk) = self.cells[group], self.clear_bins(group)
        count, factors = len(events), 1 - events / at_risk
        survival = np.cumprod(factors)
        # How each time's survival changes with each bin's hazard, and that with each cell.
        others = np.cumprod(np.where(np.eye(count, dtype=bool), 1, factors), axis=1)
        by_hazard = np.triu(others).T
        in_events, in_risk = (each.T[:count] for each in _life_table(np.eye(CELLS)))
        by_cell = (in_events - (1 - factors)[:, None] * in_risk) / at_risk[:, None]
        hazards = (1 - factors).clip(0, 1)
        variance = by_hazard**2 @ (hazards * (1 - hazards) / at_risk)
        variance += self.deviation**2 * ((by_hazard @ by_cell) ** 2).sum(axis=1)
        half = Z_95 * np.sqrt(variance)
        survival, low, high = (_falling(survival + side * half) for side in (0, -1, 1))
        leaving = np.append(cells[:BINS] + cells[BINS:-1], cells[-1])
        # About half of those counted as censored at an inner edge left before it.
        staying = from_the_end(leaving) - np.pad(cells[BINS + 1 : -1], 1) / 2
        time = self.edges[: count + 1]
        return Curve(
            cells.sum(),
            cells[:BINS].sum(),
            time,
            survival,
            low,
            high,
            np.minimum.accumulate(staying.clip(0))[: count + 1],
            float(np.interp(-0.5, -survival, time)) if survival[-1] <= 0.5 else None,
        )

    def log_rank_p(self, groups: list[int]) -> float | None:
        """Add to the test's variance what further noise of the same size does to its statistic."""
        cells = self.cells[groups]
        # The seed is fixed so that a study that resumes gives the same result.
        noise = np.random.default_rng(0).normal(0, self.deviation, (_RENOISINGS, *cells.shape))
        renoised = excess_events(*_life_table(cells + noise))
        covariance = excess_covariance(*_life_table(cells)) + np.cov(renoised.T)
        return log_rank_p(excess_events(*_life_table(cells)), covariance)


def _life_table(cells: Floats) -> tuple[Floats, Floats]:
    events = cells[..., :BINS]
    return events, from_the_end(events + cells[..., BINS + 1 :])


def _falling(values: Floats) -> Floats:
    """Make a curve start at 1, stay above 0 and never rise, with no bias up or down."""
    from_above, from_below = np.minimum.accumulate(values), np.maximum.accumulate(values[::-1])
    return np.append(1, ((from_above + from_below[::-1]) / 2).clip(0, 1))

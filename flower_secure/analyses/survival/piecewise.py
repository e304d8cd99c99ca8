"""Hazard ratios under DP: a piecewise-exponential model, in which no patient depends on another."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from flower_secure.analyses.noised_family import Cases, Moments
from flower_secure.analyses.query import require_ask
from flower_secure.analyses.survival.follow_up import Spells
from flower_secure.analyses.survival.noised_curves import BINS, Histogram
from flower_secure.sums.bounded.rows import Floats

_MOST_INTERVALS = 4
# An interval has its own baseline only if its events are so many times a count's noise.
_EVENTS_AN_INTERVAL = 15
_MOST_HAZARD = 10.0


class Hazards:
    """The family of the model. A patient's residual is between -1 and 1."""

    longest_step, least_scale = 1.0, None

    def usual_reach(self, information: float, scale: float) -> float:
        """Anyone may have the event at once."""
        return 1.0


@dataclass(frozen=True, eq=False)
class Clock:
    """Time measured by the cumulative hazard of all patients, and cut into intervals.

    On this clock the baseline hazard is nearly constant, whatever its shape in days.

    Attributes
    ----------
    hazards
        Each bin's, from the noised histogram. Follow-up ends where they become 0.
    cuts
        Where each interval ends, in bins. They hold equally many events.
    """

    hazards: Floats
    cuts: Floats

    @classmethod
    def of(cls, histogram: Histogram) -> Self:
        """Read the clock off a histogram that has a clear bin."""
        pooled = histogram.pooled()
        events, at_risk = pooled.clear_bins(0)
        events = events.clip(pooled.deviation / 2, 0.99 * at_risk)
        count = events.sum() / (_EVENTS_AN_INTERVAL * histogram.deviation)
        shares = np.linspace(0, 1, 1 + int(np.clip(count, 1, _MOST_INTERVALS)))[1:]
        so_far = np.append(0, events.cumsum())
        cuts = np.interp(shares * so_far[-1], so_far, np.arange(len(so_far)))
        return cls(np.pad(-np.log1p(-events / at_risk), (0, BINS - len(events))), cuts)

    def pack(self, rest: Floats) -> Floats:
        """Put the clock before an ask's other parameters."""
        return np.concatenate([self.hazards, [len(self.cuts)], self.cuts, rest])

    @classmethod
    def unpack(cls, given: Floats) -> tuple[Self, Floats]:
        """Undo `pack`, or refuse."""
        require_ask(len(given) > BINS and given[BINS] in range(1, _MOST_INTERVALS + 1))
        hazards, _, cuts, rest = np.split(given, [BINS, BINS + 1, BINS + 1 + int(given[BINS])])
        require_ask(len(rest) > 0 and bool(((hazards >= 0) & (hazards <= _MOST_HAZARD)).all()))
        require_ask(bool((np.diff([0, *cuts, BINS]) >= 0).all()))
        return cls(hazards, cuts), rest

    def cases(self, spells: Spells, terms: Floats, horizon: float) -> Cases:
        """Make a case of each interval that a patient enters, given their standardised terms.

        Follow-up stops where the predicted cumulative hazard reaches 1. That bounds the residual,
        and is censoring like any other, since it does not depend on the outcome.
        """
        count, place = len(self.cuts), np.round(spells.times / horizon * BINS, 9)
        last = np.searchsorted(self.cuts, place)
        intervals, owners = np.nonzero(np.arange(count)[:, None] <= last)
        reading = np.arange(BINS + 1), np.append(0, self.hazards.cumsum())
        edges, left = np.interp([0, *self.cuts], *reading), np.interp(place, *reading)
        lengths = np.diff(edges)[intervals]
        exposures = np.minimum(left[owners] - edges[intervals], lengths)
        events = spells.events[owners] & (intervals == last[owners])
        baselines = _contrasts(count)

        def moments(linear: Floats, scale: float) -> Moments:
            rates = np.exp(linear.clip(-50, 50))
            hazards = np.zeros((count + 1, len(place)))
            hazards[intervals + 1, owners] = rates * exposures
            room = (1 - hazards.cumsum(axis=0)[intervals, owners]).clip(0)
            expected = np.minimum(rates * exposures, room)
            residual = (events & (rates * exposures < room)) - expected
            most = np.minimum(rates * np.minimum(count * lengths, edges[-1]), 1)
            return Moments(residual, 1.0, expected, most)

        matrix = np.hstack([baselines[intervals], terms[owners]])
        return Cases(matrix, spells.rows[owners], np.ones(len(owners)), moments)


def _contrasts(count: int) -> Floats:
    """Give each interval an intercept of 1, and uncorrelated terms of size 1 for its baseline."""
    axes = np.linalg.qr(np.vander(np.arange(count, dtype=float), increasing=True))[0]
    return np.asarray(axes / axes[0, 0])

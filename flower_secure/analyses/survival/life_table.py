"""Kaplan-Meier's estimate and the log-rank test, from counts by group and time bin."""

from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc, ndtri

from flower_secure.sums.bounded.rows import Floats

Z_95 = float(ndtri(0.975))


@dataclass(frozen=True, eq=False)
class Curve:
    """One group's survival from time 0, with its 95% band.

    Attributes
    ----------
    at_risk
        How many are still followed after each time. At time 0 it is everyone.
    median
        The time by which half have had the event, if the curve gets there.
    """

    patients: float
    events: float
    time: Floats
    survival: Floats
    low: Floats
    high: Floats
    at_risk: Floats
    median: float | None


def from_the_end(counts: Floats) -> Floats:
    """Add to each bin's count those of all later bins. Time is the last axis."""
    return counts[..., ::-1].cumsum(axis=-1)[..., ::-1]


def excess_events(events: Floats, at_risk: Floats) -> Floats:
    """Give each group's observed less expected events. The last axes are group and time."""
    expected = _shares(at_risk) * events.sum(axis=-2, keepdims=True)
    return np.asarray((events - expected).sum(axis=-1))


def excess_covariance(events: Floats, at_risk: Floats) -> Floats:
    """Give the covariance of `excess_events` if the groups do not differ."""
    shares, everyone = _shares(at_risk), at_risk.clip(0).sum(axis=0)
    ended = events.sum(axis=0).clip(0, everyone)
    weighted = shares * ended * (everyone - ended) / np.maximum(everyone - 1, 1)
    return np.asarray(np.diag(weighted.sum(axis=1)) - weighted @ shares.T)


def log_rank_p(excess: Floats, covariance: Floats) -> float | None:
    """Test whether the groups differ. There is no test unless two are at risk at some event."""
    sizes, directions = np.linalg.eigh(covariance[1:, 1:])
    if not (varies := sizes > 1e-9).any():
        return None
    statistic = ((excess[1:] @ directions)[varies] ** 2 / sizes[varies]).sum()
    return float(chdtrc(varies.sum(), statistic))


def _shares(at_risk: Floats) -> Floats:
    # A noised count may be negative. The shares must still add up to 1.
    at_risk = at_risk.clip(1e-12)
    return np.asarray(at_risk / at_risk.sum(axis=-2, keepdims=True))

"""Kaplan-Meier's curve, the log-rank test and Cox's partial likelihood, from counts and sums."""

from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc, ndtri

from flower_secure.models.design import Floats, Indices, Marks
from flower_secure.models.newton import Derivatives

Z_95 = float(ndtri(0.975))


@dataclass(frozen=True, eq=False)
class Curve:
    """One group's survival from time 0, with its 95% band.

    Attributes
    ----------
    at_risk
        How many are still followed at each time. At time 0 it is everyone.
    events, median
        The median is None if the curve stays above a half. Whatever is withheld is NaN.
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


def kaplan_meier(events: Floats, at_risk: Floats) -> tuple[Floats, Floats, Floats]:
    """Give S = Π (1 − d / n) after each bin, and the low and high ends of its 95% band.

    The band is on the log-log scale, with Greenwood's variance of log S, Σ d / (n (n − d)).
    """
    survival = np.cumprod(1 - events / at_risk.clip(1))
    variance = np.cumsum(events / (at_risk * (at_risk - events)).clip(1))
    logs = -np.log(survival.clip(1e-300))
    power = np.exp(Z_95 * np.sqrt(variance) / logs.clip(1e-300))
    return survival, survival**power, survival ** (1 / power)


def median_time(times: Floats, survival: Floats) -> float | None:
    """Find where a step curve falls to a half: as in R, midway if it stays there, then falls."""
    reached, passed = (times[survival < 0.5 + margin] for margin in (1e-9, -1e-9))
    return float(np.mean([*reached[:1], *passed[:1]])) if len(reached) else None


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


class RiskSets:
    """A risk set for each event, given the number of events in each time bin.

    By Efron's rule, the k-th of d tied events has k / d of each of them gone from its risk set.
    """

    def __init__(self, events: Floats | Indices) -> None:
        counts = events.astype(np.intp)
        self._count, self._bins = len(counts), np.repeat(np.arange(len(counts)), counts)
        before = np.arange(len(self._bins)) - (counts.cumsum() - counts)[self._bins]
        self._gone = before / counts[self._bins]

    def totals(self, by_bin: Floats) -> Floats:
        """Turn the result of `add_by_bin` into each value's total over each risk set."""
        censored, events = by_bin[..., 0, :], by_bin[..., 1, :]
        at_risk = from_the_end(censored + events)
        return np.asarray(at_risk[..., self._bins] - self._gone * events[..., self._bins])

    def hazards(self, risks: Floats) -> Floats:
        """From each set's total risk, give the cumulative hazard by event (0 or 1) and last bin."""
        hazards = np.bincount(self._bins, 1 / risks, self._count).cumsum()
        spared = np.bincount(self._bins, self._gone / risks, self._count)
        return np.array([hazards, hazards - spared])


def add_by_bin(values: Floats, bins: Indices, events: Marks, count: int) -> Floats:
    """Add up each row of values, which has one for each patient, by event (0 or 1) and bin."""
    places = events * count + bins
    totals = [np.bincount(places, each, 2 * count) for each in values]
    return np.array(totals, float).reshape(len(values), 2, count)


def efron(times: Floats, events: Marks, terms: Floats, linear: Floats) -> Derivatives:
    """Give one stratum's partial likelihood: Σ over events of η − log Σ over the set of exp η."""
    distinct, bins = np.unique(times, return_inverse=True)
    sets = RiskSets(np.bincount(bins[events], minlength=len(distinct)))
    linear = linear - linear.max(initial=-np.inf)
    risks = np.exp(linear.clip(-600))
    moments = np.vstack([risks, terms.T * risks])
    totals = sets.totals(add_by_bin(moments, bins, events, len(distinct)))
    means = totals[1:] / totals[0]
    expected = risks * sets.hazards(totals[0])[events.astype(np.intp), bins]
    return Derivatives(
        float(linear[events].sum() - np.log(totals[0]).sum()),
        (events - expected) @ terms,
        (terms.T * expected) @ terms - means @ means.T,
    )

"""Kaplan-Meier's curve, the log-rank test and Cox's partial likelihood, from counts and sums."""

from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc, ndtri

from flower_secure.models.design import Floats, Indices, Marks
from flower_secure.models.newton import Derivatives, symmetric, upper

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


def kaplan_meier(events: Floats, at_risk: Floats) -> tuple[Floats, Floats, Floats]:
    """Give S = Π (1 − d / n) after each bin, and the low and high ends of its 95% band.

    The band is on the log-log scale, with Greenwood's variance of log S, Σ d / (n (n − d)).
    """
    survival = np.cumprod(1 - events / at_risk.clip(1))
    variance = np.cumsum(events / (at_risk * (at_risk - events)).clip(1))
    logs = -np.log(survival.clip(1e-300))
    power = np.exp(Z_95 * np.sqrt(variance) / logs.clip(1e-300))
    return survival, survival**power, survival ** (1 / power)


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


def efron(times: Floats, events: Marks, terms: Floats, linear: Floats) -> Derivatives:
    """Give one stratum's partial likelihood, Σ over events of η − log Σ over the risk set of exp η.

    By Efron's rule, the k-th of d tied events has k / d of each of them gone from its risk set.
    """
    _, bins = np.unique(times, return_inverse=True)
    count, ended = bins.max(initial=-1) + 1, np.sort(bins[events])
    linear = linear - linear.max(initial=-np.inf)
    risks = np.exp(linear.clip(-600))
    moments = np.vstack([risks, terms.T * risks])
    at_risk = from_the_end(np.array([np.bincount(bins, each, count) for each in moments]))
    tied = np.array([np.bincount(bins[events], each[events], count) for each in moments])
    gone = _gone(ended)
    sets = at_risk[:, ended] - gone * tied[:, ended]
    means = sets[1:] / sets[0]
    hazard = np.bincount(ended, 1 / sets[0], count).cumsum()
    spared = np.bincount(ended, gone / sets[0], count)
    expected = risks * (hazard[bins] - events * spared[bins])
    return Derivatives(
        float(linear[events].sum() - np.log(sets[0]).sum()),
        (events - expected) @ terms,
        (terms.T * expected) @ terms - means @ means.T,
    )


class RiskSets:
    """Risk sets that span the sites, one for each merged time bin.

    `merged` numbers the fine bins of `events` and `censored` by the bin that they join. A patient
    counts in it for the share of its hazard that they were at risk for, by Efron's rule. A
    merged bin needs enough events: were it only to have that many patients leave, the difference
    of two bins could weigh all of them but one by 0.
    """

    def __init__(self, events: Floats, censored: Floats, merged: Indices) -> None:
        self._merged = merged
        self.events = np.bincount(self._merged, events)
        ended = np.repeat(np.arange(len(events)), events.astype(np.intp))
        gone = _gone(ended)
        jumps = 1 / (from_the_end(events + censored)[ended] - gone * events[ended])
        hazards = np.bincount(ended, jumps, len(events))
        whole = np.bincount(self._merged, hazards)
        self._sizes = self.events / whole
        so_far = hazards.cumsum() - (whole.cumsum() - whole)[self._merged]
        spared = np.bincount(ended, gone * jumps, len(events))
        self._shares = np.array([so_far, so_far - spared]) / whole[self._merged]

    def totals(self, bins: Indices, events: Marks, terms: Floats, points: Floats) -> Floats:
        """At each point, sum each risk set's risks times the products of 1 and the terms."""
        shares, merged = self._shares[events.astype(np.intp), bins], self._merged[bins]
        later = np.zeros((len(points), Derivatives.length(terms.shape[1])))
        sets = np.empty((len(points), len(self.events), later.shape[1]))
        for number in reversed(range(len(self.events))):
            leaving = np.flatnonzero(merged == number)
            vectors = np.column_stack([np.ones(len(leaving)), terms[leaving]])
            risks = np.exp(points @ vectors[:, 1:].T)
            weights = np.vstack([risks * shares[leaving], risks])
            products = np.array([(vectors.T * each) @ vectors for each in weights])
            within, whole = np.split(upper(products), 2)
            sets[:, number], later = later + within, later + whole
        return sets.reshape(len(points), -1)

    def derivatives(self, total: Floats, of_events: Floats, coefficients: Floats) -> Derivatives:
        """Put the sites' total together with the sum of the terms of all who had the event.

        `extra` is the log of each risk set's mean risk.
        """
        sets = symmetric(total.reshape(len(self.events), -1), len(coefficients) + 1)
        sizes = sets[:, 0, 0].clip(1e-300)
        means = sets[:, 0, 1:] / sizes[:, None]
        squares = np.tensordot(self.events / sizes, sets[:, 1:, 1:], 1)
        return Derivatives(
            float(of_events @ coefficients - self.events @ np.log(sizes)),
            of_events - self.events @ means,
            squares - (means.T * self.events) @ means,
            np.log(sizes / self._sizes),
        )


def _gone(ended: Indices) -> Floats:
    """For events sorted by bin: the share of each one's ties that Efron's rule has removed."""
    first, after = (np.searchsorted(ended, ended, side) for side in ("left", "right"))
    return np.asarray((np.arange(len(ended)) - first) / (after - first))

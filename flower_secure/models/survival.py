"""Survival curves, the log-rank test and Cox's partial likelihood, from counts and sums."""

from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc, ndtri

from flower_secure.models.design import Floats, Indices
from flower_secure.models.newton import Derivatives

Z_95 = float(ndtri(0.975))


@dataclass(frozen=True, eq=False)
class Curve:
    """One group's survival from time 0, with its 95% band.

    Attributes
    ----------
    survival
        With competing events, one less the incidence.
    at_risk
        How many are still followed at each time. At time 0 it is everyone.
    events, median
        The median is None if the curve stays above a half. Whatever is withheld is NaN.
    median_band, mean
        Where the band's ends fall to a half, and the restricted mean with its standard error.
    """

    patients: float
    events: float
    time: Floats
    survival: Floats
    low: Floats
    high: Floats
    at_risk: Floats
    median: float | None
    median_band: tuple[float | None, float | None] = (np.nan, np.nan)
    mean: tuple[float, float] = (np.nan, np.nan)


def from_the_end(counts: Floats) -> Floats:
    """Add to each bin's count those of all later bins. Time is the last axis."""
    return counts[..., ::-1].cumsum(axis=-1)[..., ::-1]


def kaplan_meier(events: Floats, at_risk: Floats) -> tuple[Floats, Floats, Floats]:
    """Give S = Π (1 − d / n) after each bin, and the low and high ends of its 95% band.

    The band is on the log-log scale, with Greenwood's variance of log S, Σ d / (n (n − d)).
    """
    survival = np.cumprod(1 - events / at_risk.clip(1))
    return _with_band(survival, np.cumsum(_greenwood(events, at_risk)))


def incidence(events: Floats, rivals: Floats, at_risk: Floats) -> Floats:
    """Give Aalen and Johansen's F = Σ S d / n, where S has had neither event before that bin."""
    free = np.cumprod(1 - (events + rivals) / at_risk.clip(1), axis=-1)
    before = np.concatenate([np.ones_like(free[..., :1]), free[..., :-1]], axis=-1)
    return np.cumsum(before * events / at_risk.clip(1), axis=-1)


def aalen_johansen(
    events: Floats, rivals: Floats, at_risk: Floats
) -> tuple[Floats, Floats, Floats]:
    """Give 1 − F after each bin, and its band. With j over the bins so far, F's variance is

    Σ (F − Fⱼ)² gⱼ + Σ ΔFⱼ² (nⱼ − dⱼ) / (nⱼ dⱼ) − 2 Σ (F − Fⱼ) ΔFⱼ / nⱼ, for Greenwood's gⱼ.
    """
    so_far, sizes = incidence(events, rivals, at_risk), at_risk.clip(1)
    rises, either = np.diff(so_far, prepend=0), _greenwood(events + rivals, at_risk)
    own = rises**2 * (sizes - events) / (sizes * events.clip(1))
    variance = so_far**2 * either.cumsum() - 2 * so_far * np.cumsum(so_far * either + rises / sizes)
    variance += np.cumsum(so_far**2 * either + own + 2 * so_far * rises / sizes)
    rest = (1 - so_far).clip(0)
    return _with_band(rest, variance.clip(0) * (rest > 1e-9) / rest.clip(1e-9) ** 2)


def restricted_mean(
    times: Floats, events: Floats, at_risk: Floats, end: float
) -> tuple[float, float]:
    """Give the area under Kaplan-Meier's curve up to `end`, and its standard error."""
    spans = np.diff(times.clip(max=end), append=end)
    later = from_the_end(kaplan_meier(events, at_risk)[0] * spans)
    return float(times[0] + later[0]), float(later**2 @ _greenwood(events, at_risk)) ** 0.5


def _greenwood(events: Floats, at_risk: Floats) -> Floats:
    return np.asarray(events / (at_risk * (at_risk - events)).clip(1))


def _with_band(shares: Floats, variance_of_log: Floats) -> tuple[Floats, Floats, Floats]:
    logs = -np.log(shares.clip(1e-300))
    power = np.exp((Z_95 * np.sqrt(variance_of_log) / logs.clip(1e-300)).clip(max=50))
    return shares, shares**power, shares ** (1 / power)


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
    return score_p(excess[1:], covariance[1:, 1:])


def score_p(score: Floats, covariance: Floats) -> float | None:
    """Test whether a score's mean is 0, in the directions in which it varies, if any."""
    sizes, directions = np.linalg.eigh(covariance)
    if not (varies := sizes > 1e-9).any():
        return None
    statistic = ((score @ directions)[varies] ** 2 / sizes[varies]).sum()
    return float(chdtrc(varies.sum(), statistic))


def _shares(at_risk: Floats) -> Floats:
    # A noised count may be negative. The shares must still add up to 1.
    at_risk = at_risk.clip(1e-12)
    return np.asarray(at_risk / at_risk.sum(axis=-2, keepdims=True))


class RiskSets:
    """A risk set for each event, given the number of events in each cell: a stratum's time bin.

    By Efron's rule, the k-th of d tied events has k / d of each of them gone from its risk set.
    Each set has the mean weight of those events, whose total by cell is `weights`.
    """

    def __init__(self, events: Floats, weights: Floats) -> None:
        self._shape, counts = events.shape, np.rint(events).astype(np.intp).ravel()
        self._count, self.cells = len(counts), np.repeat(np.arange(len(counts)), counts)
        self._ties = counts[self.cells]
        before = np.arange(len(self.cells)) - (counts.cumsum() - counts)[self.cells]
        self._gone, self.weights = before / self._ties, weights.ravel()[self.cells] / self._ties

    def totals(self, by_cell: Floats) -> Floats:
        """Turn the result of `Cases.add_up` into each value's total over each risk set."""
        censored, events = by_cell[..., 0, :], by_cell[..., 1, :]
        leaving = (censored + events).reshape(*events.shape[:-1], *self._shape)
        at_risk = from_the_end(leaving).reshape(events.shape)
        return np.asarray(at_risk[..., self.cells] - self._gone * events[..., self.cells])

    def accumulate(self, rises: Floats) -> Floats:
        """Add up a value of each set over those that hold a case, by event (0 or 1) and cell."""
        so_far = self._by_cell(rises).reshape(self._shape).cumsum(axis=-1).ravel()
        return np.array([so_far, so_far - self._by_cell(self._gone * rises)])

    def average(self, values: Floats) -> Floats:
        """Give a value's mean over the sets of each cell."""
        return self._by_cell(values / self._ties)

    def _by_cell(self, values: Floats) -> Floats:
        return np.bincount(self.cells, values, self._count).astype(float)


@dataclass(frozen=True, eq=False)
class Baseline:
    """Each risk set's total risk at one point, and its mean terms, with a row for each term.

    A `clock` has a factor for each cell, by which its events count.
    """

    sets: RiskSets
    totals: Floats
    means: Floats

    @classmethod
    def of(cls, sets: RiskSets, moments: Floats) -> "Baseline":
        """Go by the totals of `Cases.moments`."""
        totals = sets.totals(moments)
        return cls(sets, totals[0], totals[1:] / totals[0])

    def hazards(self, clock: Floats | None = None) -> Floats:
        """Give the cumulative hazard by event (0 or 1) and cell."""
        return self.sets.accumulate(self._weights(clock) / self.totals)

    def part(self, clock: Floats | None = None) -> Floats:
        """Give what the risk sets take from `Cases.part`, to leave the packed derivatives."""
        weights, means = self._weights(clock), self.means
        logs = float(weights @ np.log(self.totals))
        return Derivatives(logs, means @ weights, (means * weights) @ means.T).pack()

    def histories(self) -> Floats:
        """For each term and cell: its mean accumulated over the hazard, by event, and its mean."""
        sets, rises = self.sets, self.sets.weights / self.totals
        return np.array([[*sets.accumulate(row * rises), sets.average(row)] for row in self.means])

    def _weights(self, clock: Floats | None) -> Floats:
        return self.sets.weights if clock is None else self.sets.weights * clock[self.sets.cells]


@dataclass(frozen=True, eq=False, repr=False)
class Cases:
    """A site's cases, each in the last of `count` cells in which it is at risk.

    One who enters late has a second case, with the opposite weight, that ends just before.
    """

    terms: Floats
    weights: Floats
    events: Indices
    cells: Indices
    count: int

    def add_up(self, values: Floats) -> Floats:
        """Add up each row of values, which has one for each case, by event (0 or 1) and cell."""
        places = self.events * self.count + self.cells
        totals = [np.bincount(places, each, 2 * self.count) for each in values]
        return np.array(totals, float).reshape(len(values), 2, self.count)

    def moments(self, linear: Floats) -> Floats:
        """Add up the risks, and the risks times each term."""
        risks = self.weights * np.exp(linear)
        return self.add_up(np.vstack([risks, self.terms.T * risks]))

    def baseline(self, point: Floats) -> tuple[Floats, Baseline]:
        """Take these cases for a whole stratum. Give their linear predictors, at most 0, too."""
        linear = self.terms @ point
        linear = (linear - linear.max(initial=-np.inf)).clip(-600)
        sets = RiskSets(*self.add_up(np.array([np.sign(self.weights), self.weights]))[:, 1])
        return linear, Baseline.of(sets, self.moments(linear))

    def products(self, linear: Floats, hazards: Floats) -> Floats:
        """Add up the terms' products, each case's times its expected events."""
        expected = self.weights * np.exp(linear) * hazards[self.events, self.cells]
        return np.asarray((self.terms.T * expected) @ self.terms)

    def part(self, linear: Floats, hazards: Floats, clock: Floats | None = None) -> Floats:
        """Pack their part in the derivatives of Σ over events of η − log Σ over the set of e^η."""
        ended = self.weights * self.events * (1 if clock is None else clock[self.cells])
        products = self.products(linear, hazards)
        return Derivatives(float(ended @ linear), ended @ self.terms, products).pack()

    def residuals(self, linear: Floats, hazards: Floats, histories: Floats) -> Floats:
        """Give each case's part in the score, with its effect on the risk sets (Lin and Wei)."""
        terms, places = self.terms.T, (self.events, self.cells)
        expected = np.exp(linear) * (terms * hazards[places] - histories[:, *places])
        ended = self.events * (terms - histories[:, 2, self.cells])
        return np.asarray(self.weights * (ended - expected)).T

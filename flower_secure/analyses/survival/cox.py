"""Cox's partial likelihood, in the pieces that sites can sum. For exact studies only."""

import numpy as np
from numpy.typing import NDArray

from flower_secure.analyses.newton import Derivatives
from flower_secure.analyses.survival.grid import merge_by_events
from flower_secure.analyses.survival.life_table import from_the_end
from flower_secure.sums.bounded.rows import Floats, Indices, symmetric_length

MOST_BINS = 50
MOST_POOLED_TERMS = 100
"""Risk sets that span the sites take a sum of the terms' products for each bin."""


def efron(times: Floats, events: NDArray[np.bool_], terms: Floats, linear: Floats) -> Derivatives:
    """Give one stratum's likelihood, with Efron's rule for ties."""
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

    A patient counts in a bin for the share of its hazard that they were at risk for, by the fine
    histogram and Efron's rule. Each bin has `least` events or more: were it only to have that many
    patients leave, the difference of two bins could weigh all of them but one by 0.
    """

    def __init__(self, events: Floats, censored: Floats, least: int) -> None:
        self._merged = merge_by_events(events, max(least, events.sum() / MOST_BINS))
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

    def length(self, size: int) -> int:
        """Give the length of one of `totals` for this many terms."""
        return len(self.events) * symmetric_length(size + 1)

    def totals(
        self, bins: Indices, events: NDArray[np.bool_], terms: Floats, points: Floats
    ) -> Floats:
        """At each point, sum each risk set's risks times the products of 1 and the terms."""
        shares, merged = self._shares[events.astype(np.intp), bins], self._merged[bins]
        rows, columns = np.triu_indices(terms.shape[1] + 1)
        later = np.zeros((len(points), len(rows)))
        sets = np.empty((len(points), len(self.events), len(rows)))
        for number in reversed(range(len(self.events))):
            leaving = np.flatnonzero(merged == number)
            vectors = np.column_stack([np.ones(len(leaving)), terms[leaving]])
            risks = np.exp(points @ vectors[:, 1:].T)
            weights = np.vstack([risks * shares[leaving], risks])
            products = np.array([(vectors.T * each) @ vectors for each in weights])
            within, whole = np.split(products[:, rows, columns], 2)
            sets[:, number], later = later + within, later + whole
        return sets.reshape(len(points), -1)

    def derivatives(self, total: Floats, of_events: Floats, coefficients: Floats) -> Derivatives:
        """Put the sites' total together with the sum of the terms of all who had the event.

        `extra` is the log of each risk set's mean risk.
        """
        size = len(coefficients) + 1
        rows, columns = np.triu_indices(size)
        sets = np.empty((len(self.events), size, size))
        sets[:, rows, columns] = sets[:, columns, rows] = total.reshape(len(sets), -1)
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

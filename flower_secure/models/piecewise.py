"""Hazard ratios under DP: a piecewise-exponential model, in which no patient depends on another."""

from dataclasses import dataclass

import numpy as np

from flower_secure.models.design import Floats, Indices, Sample
from flower_secure.models.families import Clipped, Poisson


@dataclass(frozen=True, eq=False, repr=False)
class Episodes(Sample):
    """A case for each interval that a patient enters, with its exposure and the most it can be."""

    intervals: Indices
    exposures: Floats
    longest: Floats


class Hazards(Poisson):
    """Follow-up stops where the predicted cumulative hazard reaches 1, which bounds a residual."""

    least_scale = None

    def residual_bound(self, information: Floats, scale: float) -> Floats:
        return np.ones_like(information)

    def clipped(self, sample: Sample, predicted: Floats, scale: float) -> Clipped:
        assert isinstance(sample, Episodes)
        rates, place = np.exp(predicted.clip(-50, 50)), (sample.intervals, sample.owners)
        hazards = np.zeros((sample.intervals.max(initial=0) + 2, sample.count_patients()))
        hazards[1:][place] = rates * sample.exposures
        left = (1 - hazards.cumsum(axis=0)[place]).clip(0)
        expected = np.minimum(rates * sample.exposures, left)
        residuals = sample.outcome * (rates * sample.exposures < left) - expected
        return Clipped(residuals, 1.0, expected, np.minimum(rates * sample.longest, 1))


def episodes(sample: Sample, places: Floats, hazards: Floats, cuts: Floats) -> Episodes:
    """Cut follow-up, which ends at `places` in bins, where intervals end.

    Time is measured by the bins' `hazards` of all patients. So measured, the baseline hazard is
    nearly constant, whatever its shape in days.
    """
    count, last = len(cuts), np.searchsorted(cuts, places)
    intervals, cases = np.nonzero(np.arange(count)[:, None] <= last)
    cumulative = np.arange(len(hazards) + 1), np.append(0, hazards.cumsum())
    edges, left = np.interp([0, *cuts], *cumulative), np.interp(places, *cumulative)
    lengths = np.diff(edges)[intervals]
    # An intercept of 1, and uncorrelated terms of size 1 for the baseline.
    axes = np.linalg.qr(np.vander(np.arange(count, dtype=float), increasing=True))[0]
    return Episodes(
        np.hstack([(axes / axes[0, 0])[intervals], sample.matrix[cases]]),
        sample.outcome[cases] * (intervals == last[cases]),
        np.zeros(len(cases)),
        sample.weights[cases],
        sample.patients[cases],
        sample.rows[cases],
        intervals,
        np.minimum(left[cases] - edges[intervals], lengths),
        np.minimum(count * lengths, edges[-1]),
    )

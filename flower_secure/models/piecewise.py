"""Hazard ratios under DP: a piecewise-exponential model, in which no patient depends on another."""

import numpy as np

from flower_secure.models.design import Floats, Sample


def episodes(sample: Sample, places: Floats, hazards: Floats, cuts: Floats) -> Sample:
    """Cut follow-up, which ends at `places` in bins, where intervals end.

    Time is measured by the bins' `hazards` of all patients. So measured, the baseline hazard is
    nearly constant, whatever its shape in days.
    """
    count, last = len(cuts), np.searchsorted(cuts, places)
    intervals, cases = np.nonzero(np.arange(count)[:, None] <= last)
    cumulative = np.arange(len(hazards) + 1), np.append(0, hazards.cumsum())
    edges, left = np.interp([0, *cuts], *cumulative), np.interp(places, *cumulative)
    exposures = np.minimum(left[cases], edges[intervals + 1]) - edges[intervals]
    # An intercept of 1, and uncorrelated terms of size 1 for the baseline.
    axes = np.linalg.qr(np.vander(np.arange(count, dtype=float), increasing=True))[0]
    return Sample(
        np.hstack([(axes / axes[0, 0])[intervals], sample.matrix[cases]]),
        sample.outcome[cases] * (intervals == last[cases]),
        np.log(exposures.clip(1e-9)),
        sample.weights[cases],
        sample.patients[cases],
        sample.rows[cases],
    )

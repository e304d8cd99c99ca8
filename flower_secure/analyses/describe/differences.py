"""Standardised differences between a group and the reference group, with their noise."""

import math

import numpy as np

from flower_secure.analyses.describe.summary import Estimate, Summary
from flower_secure.sums.bounded.rows import Floats


def of_means(group: Summary, reference: Summary) -> Estimate:
    """Divide the difference of the means by the root of the mean of the two variances."""
    means, sds = zip(*((each["mean"], each["sd"]) for each in (group, reference)), strict=True)
    variance = (sds[0].value ** 2 + sds[1].value ** 2) / 2
    if not variance > 0:
        return Estimate()
    value = (means[0].value - means[1].value) / variance**0.5
    noise = [mean.margin / variance**0.5 for mean in means]
    noise += [value * sd.value * sd.margin / (2 * variance) for sd in sds]
    return Estimate(value, math.hypot(*noise))


def of_shares(counts: Floats, deviation: float = 0.0) -> Estimate:
    """Give the Mahalanobis distance between two rows of counts (Yang and Dalton, 2012).

    With two values it is the usual difference of proportions, without its sign.
    """
    sizes = counts.sum(axis=1, keepdims=True)
    # A count that is lost in the noise must not divide as if it were known to be tiny.
    floored = np.maximum(counts, deviation)
    if sizes.min() <= 0 or not floored.all(axis=0).any():
        return Estimate()
    present = floored.any(axis=0)
    shares, floored = counts[:, present] / sizes, floored[:, present]
    floored = floored / floored.sum(axis=1, keepdims=True)
    covariance = (np.diag(floored.sum(axis=0)) - floored.T @ floored) / 2
    # The last share follows from the others.
    whitening = np.linalg.inv(np.linalg.cholesky(covariance[:-1, :-1]))
    value = float(np.linalg.norm(whitening @ (shares[0] - shares[1])[:-1]))
    if not deviation or len(covariance) == 1:
        return Estimate(value)
    slopes = np.hstack(list((np.eye(len(covariance)) - floored[..., None]) / sizes[..., None]))
    noise = deviation * whitening @ slopes[:-1]
    # The noise moves a distance by no more than its own length, which is rarely more than this.
    return Estimate(value, float(np.linalg.norm(noise) + np.linalg.norm(noise, 2)))

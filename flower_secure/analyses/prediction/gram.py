"""The noised sum of the rows' outer products, from which a private fit takes its curvature."""

import numpy as np

from flower_secure.analyses.prediction.newton import bends
from flower_secure.sums.bounded.inquiry import Sum
from flower_secure.sums.bounded.rows import Floats


def denoised(products: Sum) -> Floats:
    """Drop the products that noise explains, and make the rest safely positive definite."""
    gram = products.matrix()
    is_noise = np.abs(gram) < 3 * products.deviation / 2**0.5
    np.fill_diagonal(is_noise, False)
    sizes, axes = np.linalg.eigh(np.where(is_noise, 0, gram))
    return np.asarray((axes * (sizes.clip(0) + 2 * products.deviation)) @ axes.T)


def tilt(gram: Floats, weights: Floats) -> Floats:
    """Return how the Gram matrix changes when rows weigh as p(1 − p), if the terms are normal.

    The curvature comes from patients of middling risk. Without this, steps along the weights
    themselves are too short, and a strong model's risks stay too close to the mean.
    """
    means = gram[0] / gram[0, 0]
    mean = means @ weights
    covariances = gram @ weights / gram[0, 0] - mean * means
    spread = np.sqrt(max(covariances @ weights, 1e-12))
    grid = np.linspace(-4, 4, 161)
    density = np.exp(-(grid**2) / 2) * bends(mean + spread * grid) + 1e-300
    shift, square = (np.average(grid**power, weights=density) for power in (1, 2))
    along = covariances / spread
    change = shift * (np.outer(means, along) + np.outer(along, means))
    return np.asarray(gram[0, 0] * (change + (square - 1) * np.outer(along, along)))

"""What a site adds up for an exact regression."""

import numpy as np

from flower_secure.analyses.newton import Derivatives
from flower_secure.analyses.regression.model import Model, Sample
from flower_secure.sums.bounded.rows import Floats, pack_symmetric


def rough_sums(model: Model, sample: Sample) -> Derivatives:
    """Sum the terms' products with the outcome, and with each other weighed by any exposure.

    Numbers are squeezed smoothly, so that an outlier does not spoil the first step. Clipping would
    do that too, but the difference from the next sum would then be the outliers' own rows.
    """
    terms = sample.matrix.copy(order="F")
    terms[:, 1:] /= np.hypot(1, terms[:, 1:] / _widths(model))
    products = (terms.T * np.exp(sample.offsets)) @ terms
    return Derivatives(0.0, sample.outcome @ terms, products)


def unsqueeze(model: Model, squeezed: Floats) -> Floats:
    """Return the standardised terms that `rough_sums` would squeeze to these."""
    return np.asarray(squeezed / np.sqrt(np.maximum(1 - (squeezed / _widths(model)) ** 2, 1e-6)))


def derivatives(
    model: Model, sample: Sample, centres: Floats, coefficients: Floats, is_robust: bool
) -> Derivatives:
    """`extra` has Pearson's statistic, and then any sum of the patients' scores' products."""
    has_own = model.options.site_effects
    terms = (sample.matrix - np.append(0, centres))[:, int(has_own) :]
    outcome, predicted, owners = (
        sample.outcome,
        terms @ coefficients + sample.offsets,
        sample.owners,
    )
    if has_own:
        intercept = model.family.own_intercept(outcome, predicted) if len(outcome) else None
        if intercept is None:
            # The site's intercept explains all of its rows, so they tell nothing of the rest.
            terms, outcome, predicted, owners = terms[:0], outcome[:0], predicted[:0], owners[:0]
        else:
            predicted += intercept
    likelihood, residuals, weights = model.family.derivatives(outcome, predicted)
    if has_own and weights.any():
        # Centring at the site takes its intercept out of the score and the information.
        terms -= weights @ terms / weights.sum()
    extra = np.zeros(1)
    if model.options.family != "logistic":
        # Only the last point's matters, and a poor one's must not overflow the whole sum.
        extra[0] = np.sum(residuals**2 / np.maximum(weights, 1e-9))
    if is_robust:
        scores = np.array([np.bincount(owners, residuals * column) for column in terms.T])
        extra = np.append(extra, pack_symmetric(scores @ scores.T))
    return Derivatives(likelihood, residuals @ terms, (terms.T * weights) @ terms, extra)


def _widths(model: Model) -> Floats:
    design = model.design
    widths = [np.ptp(c.bounds) if c.type == "number" else np.inf for c in design.sources]
    return np.asarray(widths / design.spreads)

"""A random intercept: each site adds σu to its linear predictor, where u is standard normal.

A site's likelihood is the integral over its own u, so the sites' log-likelihoods add up. After the
coefficients comes θ, where σ = unit × sinh θ, and for a linear model the logarithm of the residual
deviation. θ is like log σ where sites differ much, and has no edge where they are all alike.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np
from numpy.polynomial.hermite_e import hermegauss

from flower_secure.models.design import Floats, Sample
from flower_secure.models.families import Family
from flower_secure.models.newton import Derivatives, Found, Iterate, MaximumLikelihood, upper

# With this much information on its intercept, a site's integrand is nearly a normal density.
_AMPLE, _FEW_NODES, _MANY_NODES = 50, 9, 41
_nodes = cache(hermegauss)


class Stepwise(MaximumLikelihood):
    """Tries one point a sum, for a likelihood that is costly and may not be concave."""

    most_sums, most_points, _retreat = 22, 1, 4

    def _objective(self, points: Sequence[Floats], found: Found) -> Found:
        if (each := found[0]) is None:
            return found
        # Where it curves upwards, Newton's move would lead downhill.
        sizes = np.sqrt(np.abs(np.diag(each.information)).clip(1e-30))
        values, vectors = np.linalg.eigh(each.information / np.outer(sizes, sizes))
        axes = vectors * sizes[:, None]
        return [replace(each, information=(axes * np.abs(values)) @ axes.T)]

    def _next(self, at: Iterate, is_last: bool) -> list[Floats]:
        if not super()._next(at, is_last):
            return []
        return [at.point + at.move * at.fraction / max(1, np.abs(at.move).max())]


def own_modes(
    family: Family, outcome: Floats, predicted: Floats, variance: Floats, most_steps: int = 100
) -> Floats:
    """Give a site's likeliest intercept, if such intercepts have this `variance` about 0.

    The variance is in units of a linear model's residual one. `predicted` may be a stack.
    """
    modes, longest = np.zeros_like(variance), 1 if family.is_ratio else np.inf
    for _ in range(most_steps if family.is_ratio else 1):
        _, residuals, information = family.derivatives(outcome, predicted + modes[..., None])
        moves = (variance * residuals.sum(-1) - modes) / (1 + variance * information.sum(-1))
        modes = modes + moves.clip(-longest, longest)
        if not np.abs(moves).max() > 1e-4:
            break
    return modes


def marginal_likelihood(
    family: Family, sample: Sample, parameters: Floats, unit: float, is_robust: bool
) -> Derivatives:
    """Integrate one site's intercept out, by Gauss and Hermite's rule about its likeliest value.

    The score is the mean of the scores given u, and the information is the mean of theirs less the
    scores' covariance (Louis, 1982). `extra` is as in `log_likelihood`, with the site as a cluster.
    """
    terms, size = sample.matrix, sample.matrix.shape[1]
    spread, slope = unit * np.sinh(parameters[size]), unit * np.cosh(parameters[size])
    precision = np.exp(-2 * parameters[-1]) if family.has_dispersion else 1.0
    predicted, variance = terms @ parameters[:size] + sample.offsets, spread**2 * precision
    mode = own_modes(family, sample.outcome, predicted, np.array(variance))
    at_mode = family.derivatives(sample.outcome, predicted + mode)[2].sum()
    width = (1 + variance * at_mode) ** -0.5
    nodes, shares = _nodes(_FEW_NODES if at_mode > _AMPLE else _MANY_NODES)
    values = (mode / spread if spread else 0) + width * nodes
    logs, residuals, information = (
        precision * each
        for each in family.derivatives(sample.outcome, predicted + spread * values[:, None])
    )
    logs = logs.sum(axis=1)
    heights = logs + (nodes**2 - values**2) / 2 + np.log(shares * width / (2 * np.pi) ** 0.5)
    likelihood = np.logaddexp.reduce(heights)
    shares, pulls = np.exp(heights - likelihood), residuals.sum(axis=1) * values
    scores = np.column_stack([residuals @ terms, pulls * slope])
    mixed = slope * (shares * values) @ information @ terms
    own = shares @ ((slope * values) ** 2 * information.sum(axis=1) - spread * pulls)
    whole = _bordered((terms.T * (shares @ information)) @ terms, mixed, own)
    if family.has_dispersion:
        whole = _bordered(whole, 2 * shares @ scores, -4 * shares @ logs)
        scores = np.column_stack([scores, -2 * logs - len(sample)])
        likelihood -= len(sample) * (parameters[-1] + np.log(2 * np.pi) / 2)
    score = shares @ scores
    whole -= ((scores - score).T * shares) @ (scores - score)
    products = upper(np.outer(score, score)) if is_robust else np.zeros(0)
    return Derivatives(float(likelihood), score, whole, np.append(0, products))


def _bordered(matrix: Floats, edge: Floats, corner: float | Floats) -> Floats:
    return np.vstack([np.column_stack([matrix, edge]), np.append(edge, corner)])

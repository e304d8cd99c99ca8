"""Logistic regression under DP, in eight sums.

The first gives the counts and the terms' Gram matrix, which stands in for the curvature. Six give
gradients. All of them together are read as noisy measurements of the weights, under a prior that
is learnt for each column. The last sets the intercept, so that the mean risk is right.
"""

import math

import numpy as np
from scipy.special import expit

from flower_secure.analyses.analysis import Coordination
from flower_secure.analyses.prediction.examples import (
    LARGEST_WEIGHT,
    Examples,
    Fit,
    split_parameters,
)
from flower_secure.analyses.prediction.features import Features
from flower_secure.analyses.prediction.gram import denoised, tilt
from flower_secure.analyses.query import require_ask
from flower_secure.analyses.row_products import row_products
from flower_secure.errors import AnalysisError
from flower_secure.sums.bounded.inquiry import Ask, Shape
from flower_secure.sums.bounded.rows import Dense, Floats, Outer, Rows, symmetric_length

_GRADIENTS = 6
COUNTS_SHARE, _GRAM_SHARE, _GRADIENTS_SHARE, _INTERCEPT_SHARE = 0.02, 0.1, 0.85, 0.03
_CURVATURE_PART = 0.04
# The terms are scaled so that a usual row has this length, less its intercept.
_ROW_NORM, _GRAM_NORM = 2.5, 2.7
_CLIPPING, _LEAST_EMPHASIS = 0.4, 0.3
# A step changes the log odds by at most this much, or by this part of the way come so far.
_LONGEST_MOVE, _GROWTH = 0.55, 0.6
_PRIOR, _BUMP_PRIOR, _INTERCEPT_PRIOR, _SHIFT_PRIOR = 0.3, 0.1, 25.0, 0.04
# How far the curvature may be off, in carrying an old gradient over to the present weights.
_DRIFT = 0.4
# With this much noise for each patient, the Gram matrix is trusted for half of its tilt.
_BLUR = 0.06


class PrivateFit:
    """Both sides of the fit. `among` has the lots of the training patients."""

    most_steps = _GRADIENTS + 2

    def __init__(self, features: Features, among: tuple[float, float]) -> None:
        self.features, self.among = features, among
        self.scales = np.full(
            features.width, _ROW_NORM / max(features.variances[1:].sum(), 1) ** 0.5
        )
        self.scales[0] = 1

    def coordinate(self) -> Coordination[Fit]:
        """Ask for the sums. Weights are for the scaled terms here, and the plain ones in asks."""
        counts, products = yield [Ask(0, "counts"), Ask(0, "gram")]
        without, events = counts.values[:2]
        if min(without, events) < 2 * counts.deviation:
            raise AnalysisError(
                f"too few patients {'have' if events < without else 'lack'} the outcome to tell "
                "from the noise: check positive, or give this analysis more patients or more of ε"
            )
        patients, gram = without + events, denoised(products)
        clarity = 1 / (1 + (products.deviation / patients / _BLUR) ** 2)
        start = np.zeros(self.features.width)
        start[0] = np.log(events / without)
        prior = np.where(self.features.is_bump, _BUMP_PRIOR, _PRIOR)
        prior[0] = _INTERCEPT_PRIOR
        offset, curvature, seen = np.zeros_like(start), 0.0, []
        for step in range(1, _GRADIENTS + 1):
            emphasis = np.sqrt(prior / prior[1:].max()).clip(_LEAST_EMPHASIS, 1)
            parameters = np.concatenate([self._plain(start + offset), emphasis])
            total, bend = yield [Ask(step, part, parameters) for part in ("gradient", "curvature")]
            seen.append((offset, total.values / emphasis, (total.deviation / emphasis) ** 2))
            least = curvature / 2 or events * without / patients**2 / 4
            curvature = min(max(bend.values[0] / patients, least), 0.25)
            shaped = gram + clarity * tilt(gram, start + offset)
            target, prior = self._posterior(curvature * shaped, seen, prior)
            move = target - offset
            length = np.sqrt(move @ gram @ move / patients)
            longest = max(_LONGEST_MOVE, _GROWTH * np.sqrt(offset @ gram @ offset / patients))
            offset = offset + move * longest / max(length, longest)
        weights = self._plain(start + offset)
        (last,) = yield [Ask(_GRADIENTS + 1, "intercept", weights)]
        excess, slope = last.values[0], max(last.values[1], last.deviation)
        trust = _SHIFT_PRIOR / (_SHIFT_PRIOR + (last.deviation / slope) ** 2)
        shift = np.eye(1, len(start))[0] * trust * np.clip(excess / slope, -1, 1)
        moments = gram / gram[0, 0] / np.outer(self.scales, self.scales)
        weights = self._plain(start + offset + shift)
        return Fit(weights, counts.values, counts.deviation, moments, self.most_steps)

    def shape(self, ask: Ask) -> Shape:
        """Describe a training sum, or refuse it."""
        width = self.features.width
        if ask.step == 0:
            require_ask(ask.part in ("counts", "gram") and not len(ask.parameters))
            if ask.part == "counts":
                return Shape(3, 1.0, COUNTS_SHARE, self.among)
            return Shape(symmetric_length(width), _GRAM_NORM**2, _GRAM_SHARE, self.among)
        _, emphasis = split_parameters(ask, width)
        if ask.part == "intercept":
            require_ask(ask.step == _GRADIENTS + 1 and not len(emphasis))
            return Shape(2, 1.0, _INTERCEPT_SHARE, self.among)
        require_ask(ask.part in ("gradient", "curvature") and 0 < ask.step <= _GRADIENTS)
        is_within = (emphasis >= _LEAST_EMPHASIS) & (emphasis <= 1)
        require_ask(len(emphasis) == width and bool(is_within.all()))
        share = _GRADIENTS_SHARE * ask.step / sum(range(_GRADIENTS + 1))
        if ask.part == "curvature":
            return Shape(1, 0.25, share * _CURVATURE_PART, self.among)
        return Shape(width, self._bound(emphasis), share * (1 - _CURVATURE_PART), self.among)

    def contribute(self, ask: Ask, rows: Examples) -> Rows:
        """Give each row's part. It is within the bound already, so the engine clips nothing."""
        if ask.part == "counts":
            return rows.class_counts()
        if ask.part == "gram":
            shrink = _GRAM_NORM / np.maximum(_lengths(rows.matrix, self.scales), _GRAM_NORM)
            return Outer(rows.matrix * self.scales, rows.weights * shrink**2)
        weights, emphasis = split_parameters(ask, self.features.width)
        risks = expit(row_products(rows.matrix, weights))
        errors, variances = rows.labels - risks, risks * (1 - risks)
        if ask.part == "intercept":
            return Dense(np.column_stack([errors, variances]) * rows.weights[:, None])
        # A row is shrunk for the worse of its two labels. Clipping by its own inflates the weights.
        worst = _lengths(rows.matrix, emphasis * self.scales) * np.maximum(risks, 1 - risks)
        shrink = rows.weights * np.minimum(1, self._bound(emphasis) / worst)
        if ask.part == "curvature":
            return Dense((shrink * variances)[:, None])
        parts = rows.matrix * (shrink * errors)[:, None]
        parts *= emphasis * self.scales
        return Dense(parts)

    def _bound(self, emphasis: Floats) -> float:
        return _CLIPPING * math.sqrt((emphasis * self.scales) ** 2 @ self.features.variances)

    def _plain(self, weights: Floats) -> Floats:
        return np.asarray(weights * self.scales).clip(-LARGEST_WEIGHT, LARGEST_WEIGHT)

    def _posterior(
        self, hessian: Floats, seen: list[tuple[Floats, Floats, Floats]], prior: Floats
    ) -> tuple[Floats, Floats]:
        """Return the likeliest offset from the start given all gradients, and the learnt prior."""
        offsets, gradients, noises = map(np.array, zip(*seen, strict=True))
        moved = offsets - offsets[-1]
        drifts = ((moved @ hessian) * moved).sum(axis=1) * _DRIFT**2 / len(prior)
        precisions = 1 / (noises + np.outer(drifts, hessian.diagonal()))
        noise = 1 / precisions.sum(axis=0)
        pooled = ((gradients + offsets @ hessian) * precisions).sum(axis=0) * noise

        def solve(prior: Floats) -> tuple[Floats, Floats]:
            spread = (hessian * prior) @ hessian + hessian + np.diag(noise)
            gain = np.linalg.solve(spread, hessian)
            return prior * (pooled @ gain), prior * (hessian * gain).sum(axis=0)

        for _ in range(2):
            prior = self._learnt(*solve(prior))
        return solve(prior)[0], prior

    def _learnt(self, offset: Floats, determined: Floats) -> Floats:
        """Give each group the variance that its weights show, drawn towards that of all groups."""
        groups, is_bump = self.features.groups, self.features.is_bump
        squares, usual = offset**2, np.zeros(len(offset))
        for kind, first in ((~is_bump & (groups > 0), _PRIOR), (is_bump, _BUMP_PRIOR)):
            usual[kind] = (squares[kind].sum() + first) / (determined[kind].sum() + 1)
        own, evidence = (np.bincount(groups, each)[groups] for each in (squares, determined))
        return np.where(groups > 0, (own + usual) / (evidence + 1), _INTERCEPT_PRIOR)


def _lengths(matrix: Floats, scales: Floats) -> Floats:
    return np.asarray(np.sqrt(np.einsum("ij,ij,j->i", matrix, matrix, scales**2)))

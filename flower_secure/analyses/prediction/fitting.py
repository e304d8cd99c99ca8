"""Training a risk model from sums: ridge regression if exact, and a shrunk fit under DP."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
from scipy.special import expit

from flower_secure.analyses.analysis import Coordination
from flower_secure.analyses.conditions import Event
from flower_secure.analyses.disclosure import is_small, require_patients, require_room_for_terms
from flower_secure.analyses.prediction.model import risk_design
from flower_secure.analyses.query import Parameter, Query
from flower_secure.errors import AnalysisError
from flower_secure.models.design import Bumps, Floats, Indices, MissingFlag, Sample, number_scale
from flower_secure.models.families import Logistic
from flower_secure.models.newton import Derivatives, Found, Ridge
from flower_secure.models.noised import row_products
from flower_secure.sums.bounded.rows import Bins, Dense, Outer, Rows, symmetric_length
from flower_secure.tables.schema import Column
from flower_secure.tables.table import Table

UNKNOWN = 2
"""The class of a patient with no outcome, after those without and with the event."""
_LOGISTIC = Logistic()

_PENALTY, _BUMP_PENALTY = 1.0, 10.0
_MOST_ITERATIONS, _TOLERANCE = 20, 1e-3

# Under DP. These were tuned on the tables that docs/reference/prediction.md names.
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


@dataclass(frozen=True, eq=False, repr=False)
class Examples(Sample):
    """All the rows of a table. Each patient's rows that have an outcome weigh 1 together.

    `amounts` are the weights, but a patient with no outcome at all counts too, as `UNKNOWN`.
    """

    classes: Indices
    amounts: Floats


@dataclass(frozen=True, eq=False)
class Fit:
    """A model as the coordinator has it after training.

    Attributes
    ----------
    counts, deviation
        The training patients in each class, and the noise in each count.
    moments
        The mean of a row's outer product with itself, from which the log odds' spread follows.
    steps
        The sums that it took.
    held_counts
        The held-out patients in each class, if they were counted exactly.
    merged
        How many rare levels were merged into another.
    """

    weights: Floats
    counts: Floats
    deviation: float
    moments: Floats
    steps: int
    held_counts: Floats | None = None
    merged: int = 0


@dataclass(frozen=True, eq=False)
class _Merged:
    """A table in which each level counts as the one that `targets` has for it, by column.

    A column's last level is that it is missing. A number's only other is that it is present.
    """

    table: Table
    targets: dict[str, Indices]

    def __len__(self) -> int:
        return len(self.table)

    def numbers(self, name: str) -> Floats:
        values, (centre, _) = self.table.numbers(name), number_scale(self.table.schema.column(name))
        is_missing = self.targets[name][np.isnan(values).astype(int)] == 1
        return np.where(is_missing, np.nan, np.nan_to_num(values, nan=centre))

    def codes(self, name: str) -> Indices:
        codes = self.targets[name][self.table.codes(name)]
        return np.where(codes == len(self.targets[name]) - 1, -1, codes)


class Training(ABC):
    """What both ways of training share. They read the patients whose lot is `held_out` or more."""

    queries: Sequence[Query]

    def __init__(
        self, outcome: Event, columns: Sequence[Column], curves: bool, held_out: float
    ) -> None:
        self.outcome, self.columns, self.curves = outcome, columns, curves
        self.design, self.held_out = risk_design(columns, curves), held_out
        self.is_bump = np.array([isinstance(term, Bumps) for term in self.design.sources])
        self.penalties = np.append(0, np.where(self.is_bump[1:], _BUMP_PENALTY, _PENALTY))
        self.weights = Parameter(-Ridge.largest, Ridge.largest, (len(self.design),))
        self._query = partial(Query, among=(held_out, 1.0))
        self._encoded: WeakKeyDictionary[Table, tuple[object, Examples]] = WeakKeyDictionary()

    @abstractmethod
    def coordinate(self) -> Coordination[Fit]:
        """Ask for the sums, and fit the model."""

    def examples(self, table: Table, targets: dict[str, Indices] | None = None) -> Examples:
        """Encode a table, with its levels merged if `targets` says how. The last is kept."""
        key = targets and [each.tolist() for each in targets.values()]
        if table not in self._encoded or self._encoded[table][0] != key:
            outcomes = self.outcome.of(table)
            is_known, owners = (
                ~np.isnan(outcomes),
                np.unique(table.patients, return_inverse=True)[1],
            )
            known, rows = np.bincount(owners, is_known)[owners], np.bincount(owners)[owners]
            weights = is_known / np.maximum(known, 1)
            self._encoded[table] = (
                key,
                Examples.of(
                    self.design.matrix(_Merged(table, targets) if targets else table),
                    np.nan_to_num(outcomes),
                    owners,
                    weights=weights,
                    classes=np.nan_to_num(outcomes, nan=UNKNOWN).astype(np.intp),
                    amounts=weights + (known == 0) / rows,
                ),
            )
        return self._encoded[table][1]

    def _classes(self, table: Table) -> Rows:
        rows = self.examples(table)
        return Bins(rows.classes[:, None], rows.amounts[:, None])


class ExactTraining(Training):
    """Ridge regression by Newton's method, once the patients and their levels have been counted."""

    def __init__(
        self, outcome: Event, columns: Sequence[Column], curves: bool, held_out: float, least: int
    ) -> None:
        super().__init__(outcome, columns, curves, held_out)
        self.min_cell, width = least, len(self.design)
        self._sizes = np.array([max(len(column.levels), 1) + 1 for column in columns])
        self._starts, levels = self._sizes.cumsum() - self._sizes, int(self._sizes.sum())
        self._counts = [
            self._query("counts", [0], self._classes, 3),
            self._query("levels", [0], self._levels, levels),
            *[Query("held-out counts", [0], self._classes, 3, among=(0, held_out))]
            * (held_out > 0),
        ]
        at_point = partial(
            self._query,
            steps=range(1, _MOST_ITERATIONS + 1),
            bound=4.0,
            parameters={"weights": self.weights, "targets": Parameter(0, levels, (levels,), True)},
            check=lambda targets, **_: (targets < self._sizes.repeat(self._sizes)).all(),
        )
        self._derivatives = [
            # Only this grows with the weights. Were it declined, they could probe a site's own.
            at_point("likelihood", rows=partial(self._part, 0), length=1, is_wide=True),
            at_point("score", rows=partial(self._part, 1), length=width),
            at_point("information", rows=partial(self._part, 2), length=symmetric_length(width)),
        ]
        self.queries = self._counts + self._derivatives

    def coordinate(self) -> Coordination[Fit]:
        sums = yield [query.ask() for query in self._counts]
        counts, levels, *held = (total.values.round(4) for total in sums)
        advice = "check positive, or include more patients"
        for count, what in ((counts[1], "the outcome"), (counts[0], "another outcome")):
            require_patients(fewest_patients(count), self.min_cell, f"{what} in training", advice)
        require_room_for_terms(counts[:2].sum(), len(self.design))
        # The sums for a level that few patients have would give those patients' other values.
        is_rare = np.array([is_small(fewest_patients(count), self.min_cell) for count in levels])
        commonest = [each.argmax() for each in np.split(levels, self._starts[1:])]
        own = np.arange(len(levels)) - self._starts.repeat(self._sizes)
        targets = np.where(is_rare, np.repeat(commonest, self._sizes), own)
        step, moments = 0, np.zeros(0)

        def evaluate(points: Sequence[Floats]) -> Coordination[Found]:
            nonlocal step, moments
            step += 1
            asks = [
                each.ask(step, weights=points[0], targets=targets) for each in self._derivatives
            ]
            likelihood, score, information = yield asks
            found = Derivatives(likelihood.values[0], score.values, information.matrix())
            if step == 1:
                moments = found.information / found.information[0, 0]
            return [found]

        start = np.eye(1, len(self.design))[0] * np.log(counts[1] / counts[0])
        ridge = Ridge(self.penalties, _TOLERANCE, most_sums=_MOST_ITERATIONS)
        weights = (yield from ridge.maximise(evaluate, start)).coefficients
        return Fit(
            weights, counts, 0.0, moments, step + 1, held[0] if held else None, is_rare.sum()
        )

    def _levels(self, table: Table) -> Rows:
        codes = [
            table.codes(c.name) if c.levels else -np.isnan(table.numbers(c.name)).astype(int)
            for c in self.columns
        ]
        places = self._starts + np.column_stack(codes) % self._sizes
        return Bins(places, self.examples(table).weights[:, None])

    def _part(self, order: int, table: Table, weights: Floats, targets: Floats) -> Rows:
        """Give each row's log-likelihood, or its first or second derivative."""
        each = np.split(targets.astype(np.intp), self._starts[1:])
        rows = self.examples(table, {c.name: t for c, t in zip(self.columns, each, strict=True)})
        parts = rows.weights * _LOGISTIC.derivatives(rows.outcome, rows.matrix @ weights)[order]
        if order == 2:
            return Outer(rows.matrix, parts)
        return Dense(parts[:, None] * (rows.matrix if order else 1))


class NoisedTraining(Training):
    """Logistic regression under DP, in eight sums.

    The first gives the counts and the terms' Gram matrix, which stands in for the curvature. Six
    give gradients, which are read together as noisy measurements of the weights, under a prior that
    is learnt for each column. The last sets the intercept, so that the mean risk is right.
    """

    def __init__(
        self, outcome: Event, columns: Sequence[Column], curves: bool, held_out: float
    ) -> None:
        super().__init__(outcome, columns, curves, held_out)
        design, width = self.design, len(self.design)
        self.scales = np.full(width, _ROW_NORM / max(design.variances[1:].sum(), 1) ** 0.5)
        self.scales[0] = 1
        # The columns of a term share a prior, and a number's missing flag shares the number's.
        groups = np.cumsum([not isinstance(term, MissingFlag) for term in design.terms]) - 1
        self._groups = groups.repeat([len(term.names) for term in design.terms])
        point = {"weights": self.weights}
        emphasised = point | {"emphasis": Parameter(_LEAST_EMPHASIS, 1, (width,))}
        # Later steps are nearer the answer, and get more of the budget.
        steps = range(1, _GRADIENTS + 1)
        gradients, curvatures = (
            {step: _GRADIENTS_SHARE * step / sum(steps) * part for step in steps}
            for part in (1 - _CURVATURE_PART, _CURVATURE_PART)
        )
        query, last = self._query, {_GRADIENTS + 1: _INTERCEPT_SHARE}
        self.queries = [
            query("counts", {0: COUNTS_SHARE}, self._classes, 3),
            query("gram", {0: _GRAM_SHARE}, self._gram, symmetric_length(width), _GRAM_NORM**2),
            query("gradient", gradients, self._gradient, width, self._bound, emphasised),
            query("curvature", curvatures, self._curvature, 1, 0.25, emphasised),
            query("intercept", last, self._intercept, 2, 1.0, point),
        ]

    def coordinate(self) -> Coordination[Fit]:
        # Weights are for the scaled terms here, and for the plain ones in asks.
        counts, products = yield [query.ask() for query in self.queries[:2]]
        without, events = counts.values[:2]
        if min(without, events) < 2 * counts.deviation:
            raise AnalysisError(
                f"too few patients {'have' if events < without else 'lack'} the outcome to tell "
                "from the noise: check positive, or give this analysis more patients or more of ε"
            )
        patients, gram = without + events, _denoised(products.matrix(), products.deviation)
        clarity = 1 / (1 + (products.deviation / patients / _BLUR) ** 2)
        start = np.zeros(len(self.design))
        start[0] = np.log(events / without)
        prior = np.where(self.is_bump, _BUMP_PRIOR, _PRIOR)
        prior[0] = _INTERCEPT_PRIOR
        offset, curvature, seen = np.zeros_like(start), 0.0, []
        for step in range(1, _GRADIENTS + 1):
            emphasis = np.sqrt(prior / prior[1:].max()).clip(_LEAST_EMPHASIS, 1)
            point = {"weights": self._plain(start + offset), "emphasis": emphasis}
            total, variances = yield [query.ask(step, 0, **point) for query in self.queries[2:4]]
            seen.append((offset, total.values / emphasis, (total.deviation / emphasis) ** 2))
            least = curvature / 2 or events * without / patients**2 / 4
            curvature = min(max(variances.values[0] / patients, least), 0.25)
            shaped = gram + clarity * _tilt(gram, start + offset)
            target, prior = self._posterior(curvature * shaped, seen, prior)
            move = target - offset
            length = np.sqrt(move @ gram @ move / patients)
            longest = max(_LONGEST_MOVE, _GROWTH * np.sqrt(offset @ gram @ offset / patients))
            offset = offset + move * longest / max(length, longest)
        (last,) = yield [self.queries[4].ask(weights=self._plain(start + offset))]
        excess, slope = last.values[0], max(last.values[1], last.deviation)
        trust = _SHIFT_PRIOR / (_SHIFT_PRIOR + (last.deviation / slope) ** 2)
        shift = np.eye(1, len(start))[0] * trust * np.clip(excess / slope, -1, 1)
        moments = gram / gram[0, 0] / np.outer(self.scales, self.scales)
        weights = self._plain(start + offset + shift)
        return Fit(weights, counts.values, counts.deviation, moments, _GRADIENTS + 2)

    # Each row's part is within its bound already, so the engine clips nothing.

    def _gram(self, table: Table) -> Rows:
        rows = self.examples(table)
        shrink = _GRAM_NORM / np.maximum(_lengths(rows.matrix, self.scales), _GRAM_NORM)
        return Outer(rows.matrix * self.scales, rows.weights * shrink**2)

    def _gradient(self, table: Table, weights: Floats, emphasis: Floats) -> Rows:
        rows, risks, shrink = self._shrunk(table, weights, emphasis)
        parts = rows.matrix * (shrink * (rows.outcome - risks))[:, None]
        parts *= emphasis * self.scales
        return Dense(parts)

    def _curvature(self, table: Table, weights: Floats, emphasis: Floats) -> Rows:
        _, risks, shrink = self._shrunk(table, weights, emphasis)
        return Dense((shrink * risks * (1 - risks))[:, None])

    def _intercept(self, table: Table, weights: Floats) -> Rows:
        rows = self.examples(table)
        risks = expit(row_products(rows.matrix, weights))
        parts = np.column_stack([rows.outcome - risks, risks * (1 - risks)])
        return Dense(parts * rows.weights[:, None])

    def _shrunk(
        self, table: Table, weights: Floats, emphasis: Floats
    ) -> tuple[Examples, Floats, Floats]:
        """Give the rows, their risks, and weights that keep their gradients within the bound."""
        rows = self.examples(table)
        risks = expit(row_products(rows.matrix, weights))
        # A row is shrunk for the worse of its two labels. Clipping by its own inflates the weights.
        worst = _lengths(rows.matrix, emphasis * self.scales) * np.maximum(risks, 1 - risks)
        return rows, risks, rows.weights * np.minimum(1, self._bound(emphasis) / worst)

    def _bound(self, emphasis: Floats, **_: Floats) -> float:
        return _CLIPPING * math.sqrt((emphasis * self.scales) ** 2 @ self.design.variances)

    def _plain(self, weights: Floats) -> Floats:
        return np.asarray(weights * self.scales).clip(self.weights.low, self.weights.high)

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
        groups, is_bump = self._groups, self.is_bump
        squares, usual = offset**2, np.zeros(len(offset))
        for kind, first in ((~is_bump & (groups > 0), _PRIOR), (is_bump, _BUMP_PRIOR)):
            usual[kind] = (squares[kind].sum() + first) / (determined[kind].sum() + 1)
        own, evidence = (np.bincount(groups, each)[groups] for each in (squares, determined))
        return np.where(groups > 0, (own + usual) / (evidence + 1), _INTERCEPT_PRIOR)


def fewest_patients(weight: float) -> int:
    """Count the patients whose rows surely stand behind a sum of weights, which is rounded."""
    return max(int(weight + 1e-3), int(weight > 0))


def _lengths(matrix: Floats, scales: Floats) -> Floats:
    return np.asarray(np.sqrt(np.einsum("ij,ij,j->i", matrix, matrix, scales**2)))


def _denoised(gram: Floats, deviation: float) -> Floats:
    """Drop the products that noise explains, and make the rest safely positive definite."""
    is_noise = np.abs(gram) < 3 * deviation / 2**0.5
    np.fill_diagonal(is_noise, False)
    sizes, axes = np.linalg.eigh(np.where(is_noise, 0, gram))
    return np.asarray((axes * (sizes.clip(0) + 2 * deviation)) @ axes.T)


def _tilt(gram: Floats, weights: Floats) -> Floats:
    """Return how the Gram matrix changes when rows weigh as p(1 − p), if the terms are normal.

    The curvature comes from patients of middling risk. Without this, steps along the weights
    themselves are too short, and a strong model's risks stay too close to the mean.
    """
    means = gram[0] / gram[0, 0]
    mean = means @ weights
    covariances = gram @ weights / gram[0, 0] - mean * means
    spread = np.sqrt(max(covariances @ weights, 1e-12))
    grid = np.linspace(-4, 4, 161)
    logits = mean + spread * grid
    density = np.exp(-(grid**2) / 2) * expit(logits) * expit(-logits) + 1e-300
    shift, square = (np.average(grid**power, weights=density) for power in (1, 2))
    along = covariances / spread
    change = shift * (np.outer(means, along) + np.outer(along, means))
    return np.asarray(gram[0, 0] * (change + (square - 1) * np.outer(along, along)))

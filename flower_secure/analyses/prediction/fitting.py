"""Training a risk model from sums: ridge regression if exact, and a shrunk fit under DP."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from scipy.special import expit

from flower_secure.analyses.analysis import Coordination, Role, StudyOptions
from flower_secure.analyses.conditions import Event, Values
from flower_secure.analyses.disclosure import is_small, require_patients, require_room_for_terms
from flower_secure.analyses.prediction.model import risk_design
from flower_secure.analyses.query import Parameter, Query
from flower_secure.errors import AnalysisError
from flower_secure.models.design import (
    Bumps,
    Floats,
    Indices,
    MissingFlag,
    OneHot,
    Sample,
    number_scale,
)
from flower_secure.models.families import Logistic
from flower_secure.models.newton import Derivatives, Found, Ridge
from flower_secure.models.noised import row_products
from flower_secure.sums.bounded.inquiry import Sum
from flower_secure.sums.bounded.rows import Bins, Dense, Outer, Rows, symmetric_length
from flower_secure.tables.schema import Column, Schema
from flower_secure.tables.table import Table

UNKNOWN = 2
"""The class of a patient with no outcome, after those without and with the event."""
_LOGISTIC = Logistic()

_PENALTY, _BUMP_PENALTY = 1.0, 10.0
_MOST_ITERATIONS, _TOLERANCE = 20, 1e-3
# Further digits of the weights could be solved for counts of patients.
_DECIMALS = 2
# Each sum of a number's moments omits the values that lie so many deviations off by the last.
_MOMENT_SUMS, _OUTLYING = 3, 4
_LARGEST = 1e100
# A curve is straight between these, in spreads.
_KNOTS = np.linspace(-3, 3, 7)
# A level gives the outcome away if so many of its patients have one outcome, as in a draft.
_PURITY = 0.98
# A patient's further rows count up to this many. They may move the overall log odds by this much.
_FURTHER_ROWS, _MOST_ROW_BIAS = 3, 0.1

# Under DP. These were tuned on the tables that docs/reference/prediction.md names.
_GRADIENTS = 6
COUNTS_SHARE, _GRAM_SHARE, _GRADIENTS_SHARE, _INTERCEPT_SHARE = 0.02, 0.1, 0.85, 0.03
_CURVATURE_PART, _REPEATS_SHARE = 0.04, 0.01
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


class PredictionOptions(StudyOptions):
    """docs/reference/prediction.md explains each key."""

    outcome: str
    positive: Values = ()
    covariates: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    held_out: Annotated[float, Field(ge=0, le=0.9, strict=True)] = 0.25
    curves: Annotated[bool, Field(strict=True)] = False
    per_patient: Annotated[bool, Field(strict=True)] = False

    def roles(self) -> Mapping[str, Role]:
        return dict.fromkeys((self.outcome, *(self.covariates or ())), "any")

    def follow_up(self) -> Sequence[str]:
        return (self.outcome,)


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
    scales
        The centre and spread of each number for which the schema lacks one, if they were measured.
    merged, pooled
        The columns with a level that too few patients have, or too few with one of the outcomes.
    """

    weights: Floats
    counts: Floats
    deviation: float
    moments: Floats
    steps: int
    held_counts: Floats | None = None
    scales: Floats | None = None
    merged: Sequence[str] = ()
    pooled: Sequence[str] = ()


@dataclass(frozen=True)
class _Levels:
    """A table's values as levels, each of which may count as another: the one in `targets`.

    A column's last level is that it is missing. A number's others lie between the `knots`, which
    are in spreads from its centre.
    """

    table: Table
    scales: dict[str, tuple[float, float]]
    knots: Floats
    targets: dict[str, Indices]

    def __len__(self) -> int:
        return len(self.table)

    def of(self, name: str) -> Indices:
        """Give each row's level, or -1 for the last."""
        if name not in self.scales:
            return self.table.codes(name)
        values = self.table.numbers(name).clip(*self.table.schema.column(name).bounds)
        centre, spread = self.scales[name]
        pieces = np.searchsorted(self.knots[1:-1], (values - centre) / spread)
        return np.where(np.isnan(values), -1, pieces)

    def codes(self, name: str) -> Indices:
        codes = self.targets[name][self.of(name)]
        return np.where(codes == len(self.targets[name]) - 1, -1, codes)

    def numbers(self, name: str) -> Floats:
        """A value that moves takes the nearest of its new level, and a missing one the centre."""
        (centre, spread), codes = self.scales[name], self.codes(name)
        values = np.nan_to_num(self.table.numbers(name), nan=centre)
        edges = centre + spread * self.knots
        return np.where(codes < 0, np.nan, values.clip(edges[codes], edges[codes + 1]))


class Training(ABC):
    """What both ways of training share. They read the patients whose lot is `held_out` or more.

    Attributes
    ----------
    parameters
        What a site is told of a model.
    unscaled
        The numbers for which the schema lacks a centre or a spread.
    """

    queries: Sequence[Query]

    def __init__(
        self, options: PredictionOptions, schema: Schema, outcome: Event, columns: Sequence[Column]
    ) -> None:
        self.options, self.outcome, self.columns = options, outcome, columns
        self.design = risk_design(columns, options.curves)
        self.unscaled = [c for c in columns if c.range and None in (c.centre, c.spread)]
        self.is_bump = np.array([isinstance(term, Bumps) for term in self.design.sources])
        self.penalties = np.append(0, np.where(self.is_bump[1:], _BUMP_PENALTY, _PENALTY))
        self.parameters = {"weights": Parameter(-Ridge.largest, Ridge.largest, (len(self.design),))}
        self._query = partial(Query, among=(options.held_out, 1.0))
        self._checks_rows = schema.patient_column is not None and not options.per_patient
        self._counts = [
            self._query("counts", {0: COUNTS_SHARE}, self._classes, 3),
            *[self._query("repeats", {0: _REPEATS_SHARE}, self._repeats, 2)] * self._checks_rows,
        ]
        self._encoded: WeakKeyDictionary[Table, tuple[object, Examples]] = WeakKeyDictionary()

    @abstractmethod
    def coordinate(self) -> Coordination[Fit]:
        """Ask for the sums, and fit the model."""

    def scaled(self, scales: Floats | None) -> list[Column]:
        """Give the covariates, with these centres and spreads for the `unscaled` ones."""
        pairs = zip(self.unscaled, () if scales is None else scales.tolist(), strict=False)
        given = {c.name: {"centre": centre, "spread": spread} for c, (centre, spread) in pairs}
        return [c.model_copy(update=given[c.name]) if c.name in given else c for c in self.columns]

    def examples(self, table: Table, scales: Floats | None = None) -> Examples:
        """Encode a table as the model scores it."""
        return self._encode(table, table, self.scaled(scales), ())

    def _encode(self, table: Table, values: Any, columns: list[Column], key: object) -> Examples:
        """Encode a table's `values`, unless that was last done with the same columns and key."""
        if table not in self._encoded or self._encoded[table][0] != (columns, key):
            matrix = risk_design(columns, self.options.curves).matrix(values)
            self._encoded[table] = (columns, key), replace(self._outcomes(table), matrix=matrix)
        return self._encoded[table][1]

    def _outcomes(self, table: Table) -> Examples:
        """Give a table's rows without their terms."""
        outcomes = self.outcome.of(table)
        is_known, owners = ~np.isnan(outcomes), np.unique(table.patients, return_inverse=True)[1]
        known, rows = np.bincount(owners, is_known)[owners], np.bincount(owners)[owners]
        weights = is_known / np.maximum(known, 1)
        return Examples.of(
            np.zeros((len(table), 0)),
            np.nan_to_num(outcomes),
            owners,
            weights=weights,
            classes=np.nan_to_num(outcomes, nan=UNKNOWN).astype(np.intp),
            amounts=weights + (known == 0) / rows,
        )

    def _classes(self, table: Table) -> Rows:
        rows = self._outcomes(table)
        return Bins(rows.classes[:, None], rows.amounts[:, None])

    def _repeats(self, table: Table) -> Rows:
        """Count the patients by outcome, each as far as they have further rows."""
        rows = self._outcomes(table)
        # A weight is 1 / rows, so this is weight × min((rows − 1) / _FURTHER_ROWS, 1).
        amounts = np.minimum((1 - rows.weights) / _FURTHER_ROWS, rows.weights)
        return Bins(rows.classes[:, None], amounts[:, None])

    def _require_rows_like_patients(self, counts: Sum, repeats: Sum) -> None:
        """Stop if those with many rows have other outcomes, since a row's risk would be off."""
        patients, further = counts.values[:2], repeats.values
        rate, rows = patients[1] / patients.sum(), (patients + _FURTHER_ROWS * further).clip(1)
        excess, mass = further[1] - rate * further.sum(), max(further.sum(), 0)
        noise = repeats.deviation**2 + (counts.deviation * mass / patients.sum()) ** 2
        is_clear = excess**2 > 4**2 * (rate * (1 - rate) * mass + noise)
        if is_clear and np.ptp(np.log(rows / patients)) > _MOST_ROW_BIAS:
            raise AnalysisError(
                f"patients with several rows have the outcome {'more' if excess > 0 else 'less'} "
                "often than others, so a model that counts each patient once would misjudge a "
                "row's risk: keep one row of each patient, or set per-patient = true"
            )


class ExactTraining(Training):
    """Ridge regression by Newton's method, once the patients and their levels have been counted."""

    def __init__(
        self, options: PredictionOptions, schema: Schema, outcome: Event, columns: Sequence[Column]
    ) -> None:
        super().__init__(options, schema, outcome, columns)
        query, width, unscaled = self._query, len(self.design), len(self.unscaled)
        pieces = len(_KNOTS) * options.curves + 1
        self._sizes = np.array([(len(column.levels) or pieces) + 1 for column in columns])
        self._starts, levels = self._sizes.cumsum() - self._sizes, int(self._sizes.sum())
        scales = {"scales": Parameter(-_LARGEST, _LARGEST, (unscaled, 2))}
        self.parameters |= scales
        if held_out := options.held_out:
            self._counts.append(
                Query("held-out counts", [0], self._classes, 3, among=(0, held_out))
            )
        first = 1 + _MOMENT_SUMS * bool(unscaled)
        self._moments = query(
            "moments", range(1, first), self._powers, 3 * unscaled, 1.0, scales, is_wide=True
        )
        self._levels = query(
            "levels", [first], self._cells, 2 * levels, 1.0, scales, check=has_spreads
        )
        at_point = partial(
            query,
            steps=range(first + 1, first + 1 + _MOST_ITERATIONS),
            bound=4.0,
            parameters=self.parameters | {"targets": Parameter(0, levels, (levels,), True)},
            check=lambda targets, **given: (
                has_spreads(**given) and (targets < self._sizes.repeat(self._sizes)).all()
            ),
        )
        self._derivatives = [
            # Only this grows with the weights. Were it declined, they could probe a site's own.
            at_point("likelihood", rows=partial(self._part, 0), length=1, is_wide=True),
            at_point("score", rows=partial(self._part, 1), length=width),
            at_point("information", rows=partial(self._part, 2), length=symmetric_length(width)),
        ]
        self.queries = [*self._counts, self._moments, self._levels, *self._derivatives]

    def coordinate(self) -> Coordination[Fit]:
        sums = yield [query.ask() for query in self._counts]
        counts, least = sums[0].values.round(4), self.options.min_cell
        advice = "check positive, or include more patients"
        for count, what in ((counts[1], "the outcome"), (counts[0], "another outcome")):
            require_patients(fewest_patients(count), least, f"{what} in training", advice)
        require_room_for_terms(counts[:2].sum(), len(self.design))
        if self._checks_rows:
            self._require_rows_like_patients(*sums[:2])
        scales = yield from self._measure()
        (total,) = yield [ask := self._levels.ask(scales=scales)]
        cells = self._by_column(total.values.round(4).reshape(-1, 2))
        targets = {c.name: _targets(cells[c.name], least, bool(c.range)) for c in self.columns}
        merged = [name for name, to in targets.items() if (to != np.arange(len(to))).any()]
        shift, pooled = self._hide_small_cells(cells, targets, counts)
        given = {"scales": scales, "targets": np.concatenate([*targets.values()])}
        step, moments = ask.step, None

        def evaluate(points: Sequence[Floats]) -> Coordination[Found]:
            nonlocal step, moments
            step += 1
            likelihood, score, products = yield [
                each.ask(step, 0, weights=points[0], **given) for each in self._derivatives
            ]
            information = products.matrix()
            moments = information / information[0, 0] if moments is None else moments
            return [
                Derivatives(
                    likelihood.values[0] + shift @ points[0], score.values + shift, information
                )
            ]

        start = np.eye(1, len(self.design))[0] * np.log(counts[1] / counts[0])
        ridge = Ridge(self.penalties, _TOLERANCE, most_sums=_MOST_ITERATIONS)
        weights = (yield from ridge.maximise(evaluate, start)).coefficients.round(_DECIMALS) + 0.0
        held = sums[-1].values.round(4) if self.options.held_out else None
        assert moments is not None
        return Fit(weights, counts, 0.0, moments, step + 1, held, scales, merged, pooled)

    def _measure(self) -> Coordination[Floats]:
        """Find the `unscaled` numbers' centres and spreads, to one digit and without outliers.

        The penalty and the limit of four spreads go by them, so a range must not stand in.
        """
        scales = np.tile([0.0, _LARGEST], (len(self.unscaled), 1))
        for step in self._moments.steps:
            (total,) = yield [self._moments.ask(step, scales=scales)]
            if np.isnan(total.values).any():
                raise AnalysisError("a number is too large to sum: give it a centre and a spread")
            for scale, (count, *sums) in zip(scales, total.values.reshape(3, -1).T, strict=True):
                if not count or is_small(fewest_patients(count), self.options.min_cell):
                    scale[:] = 0
                    continue
                mean, square = np.divide(sums, count)
                # A constant keeps only rounding of its variance.
                is_constant = square - mean**2 <= 1e-12 * (square + scale[0] ** 2) + 1e-16
                scale[:] = scale[0] + mean, 0 if is_constant else (square - mean**2) ** 0.5
        for scale, column in zip(scales, self.unscaled, strict=True):
            spread = column.spread or float(f"{scale[1]:.0e}") or 1.0
            centre = np.clip(round(scale[0], -math.floor(math.log10(spread))), *column.bounds)
            scale[:] = centre if column.centre is None else column.centre, spread
        return scales

    def _hide_small_cells(
        self, cells: dict[str, Floats], targets: dict[str, Indices], counts: Floats
    ) -> tuple[Floats, list[str]]:
        """Give what pooling the small counts of an outcome adds to the score, and their columns.

        Outcomes enter the fit only as Σ y x, so the weights would give a level's events.
        """
        least, shifts, pooled = self.options.min_cell, [0.0], {}
        for term in self.design.terms[1:]:
            shift = np.zeros(len(term.names))
            if isinstance(term, OneHot | MissingFlag):
                table = np.zeros_like(cells[name := term.column.name])
                np.add.at(table, targets[name], cells[name])
                if isinstance(term, MissingFlag):
                    table = np.array([table[:-1].sum(axis=0), table[-1]])
                if self.options.covariates is None and _gives_away(table, counts, least):
                    raise giveaway(f"{name!r} gives")
                moved = _pooled_events(table, least) - table[:, 1]
                is_flag = isinstance(term, MissingFlag)
                shift = moved[-1:] if is_flag else moved[:-1] + np.array(term.centres) * moved[-1]
                pooled[name] = any(is_small(fewest_patients(cell), least) for cell in table.flat)
            shifts += shift.tolist()
        return np.array(shifts), [name for name, is_pooled in pooled.items() if is_pooled]

    def _by_column(self, levels: NDArray[Any]) -> dict[str, Any]:
        names = [column.name for column in self.columns]
        return dict(zip(names, np.split(levels, self._starts[1:]), strict=True))

    def _as_levels(self, table: Table, columns: list[Column], targets: Floats) -> _Levels:
        knots = np.array([-np.inf, *(_KNOTS if self.options.curves else ()), np.inf])
        scales = {c.name: number_scale(c) for c in columns if c.range}
        return _Levels(table, scales, knots, self._by_column(targets.astype(np.intp)))

    def _powers(self, table: Table, scales: Floats) -> Rows:
        """Give 1, x − centre and its square, for each value that is no outlier."""
        values = [table.numbers(column.name).clip(*column.bounds) for column in self.unscaled]
        offsets = np.column_stack(values) - scales[:, 0]
        is_usual = np.abs(offsets) <= _OUTLYING * scales[:, 1] + 1e-9 * np.abs(scales[:, 0])
        powers = np.hstack([np.where(is_usual, offsets**power, 0) for power in range(3)])
        return Dense(powers * self._outcomes(table).weights[:, None])

    def _cells(self, table: Table, scales: Floats) -> Rows:
        """Count the patients by level and outcome."""
        rows, levels = (
            self._outcomes(table),
            self._as_levels(table, self.scaled(scales), np.zeros(0)),
        )
        places = np.column_stack([levels.of(column.name) for column in self.columns]) % self._sizes
        return Bins(
            2 * (self._starts + places) + (rows.outcome[:, None] > 0), rows.weights[:, None]
        )

    def _part(
        self, order: int, table: Table, weights: Floats, scales: Floats, targets: Floats
    ) -> Rows:
        """Give each row's log-likelihood, or its first or second derivative."""
        columns = self.scaled(scales)
        rows = self._encode(
            table, self._as_levels(table, columns, targets), columns, targets.tolist()
        )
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
        self, options: PredictionOptions, schema: Schema, outcome: Event, columns: Sequence[Column]
    ) -> None:
        super().__init__(options, schema, outcome, columns)
        design, width = self.design, len(self.design)
        self.scales = np.full(width, _ROW_NORM / max(design.variances[1:].sum(), 1) ** 0.5)
        self.scales[0] = 1
        # The columns of a term share a prior, and a number's missing flag shares the number's.
        groups = np.cumsum([not isinstance(term, MissingFlag) for term in design.terms]) - 1
        self._groups = groups.repeat([len(term.names) for term in design.terms])
        emphasised = self.parameters | {"emphasis": Parameter(_LEAST_EMPHASIS, 1, (width,))}
        # Later steps are nearer the answer, and get more of the budget.
        steps, share = (
            range(1, _GRADIENTS + 1),
            _GRADIENTS_SHARE - _REPEATS_SHARE * self._checks_rows,
        )
        gradients, curvatures = (
            {step: share * step / sum(steps) * part for step in steps}
            for part in (1 - _CURVATURE_PART, _CURVATURE_PART)
        )
        query, last = self._query, {_GRADIENTS + 1: _INTERCEPT_SHARE}
        gram = query("gram", {0: _GRAM_SHARE}, self._gram, symmetric_length(width), _GRAM_NORM**2)
        self._counts.insert(1, gram)
        self._derivatives = [
            query("gradient", gradients, self._gradient, width, self._bound, emphasised),
            query("curvature", curvatures, self._curvature, 1, 0.25, emphasised),
        ]
        self._last = query("intercept", last, self._intercept, 2, 1.0, self.parameters)
        self.queries = [*self._counts, *self._derivatives, self._last]

    def coordinate(self) -> Coordination[Fit]:
        # Weights are for the scaled terms here, and for the plain ones in asks.
        counts, products, *repeats = yield [query.ask() for query in self._counts]
        without, events = counts.values[:2]
        if min(without, events) < 2 * counts.deviation:
            raise AnalysisError(
                f"too few patients {'have' if events < without else 'lack'} the outcome to tell "
                "from the noise: check positive, or give this analysis more patients or more of ε"
            )
        if repeats:
            self._require_rows_like_patients(counts, *repeats)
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
            total, variances = yield [query.ask(step, 0, **point) for query in self._derivatives]
            seen.append((offset, total.values / emphasis, (total.deviation / emphasis) ** 2))
            least = curvature / 2 or events * without / patients**2 / 4
            curvature = min(max(variances.values[0] / patients, least), 0.25)
            shaped = gram + clarity * _tilt(gram, start + offset)
            target, prior = self._posterior(curvature * shaped, seen, prior)
            move = target - offset
            length = np.sqrt(move @ gram @ move / patients)
            longest = max(_LONGEST_MOVE, _GROWTH * np.sqrt(offset @ gram @ offset / patients))
            offset = offset + move * longest / max(length, longest)
        (last,) = yield [self._last.ask(weights=self._plain(start + offset))]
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
        return np.asarray(weights * self.scales).clip(-Ridge.largest, Ridge.largest)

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


def has_spreads(scales: Floats | None = None, **_: Any) -> bool:
    """Tell whether an ask's spreads, if it has any, can be divided by."""
    return scales is None or bool((scales[:, 1] >= 1 / _LARGEST).all())


def giveaway(what: str) -> AnalysisError:
    """Make the error for default covariates that are known only along with the outcome."""
    return AnalysisError(
        f"{what} the outcome away: name the covariates, and only those that are known when the "
        "prediction is made"
    )


def _gives_away(cells: Floats, counts: Floats, least: int) -> bool:
    """Tell whether some levels pick out half of the rarer outcome, and hardly anyone else."""
    own = cells[:, counts[:2].argmin()]
    is_pure = (own >= _PURITY * cells.sum(axis=1)) & (own >= max(least, 10))
    return bool(own[is_pure].sum() >= own.sum() / 2)


def _targets(cells: Floats, least: int, is_number: bool) -> Indices:
    """Send each rare level to the commonest, or a rare piece of a curve to the nearest other.

    The sums for a level that few patients have would give those patients' other values.
    """
    sizes, own = cells.sum(axis=1), np.arange(len(cells))
    is_rare = np.array([is_small(fewest_patients(size), least) for size in sizes])
    targets = np.where(is_rare, sizes.argmax(), own)
    if is_number and len(pieces := np.flatnonzero((sizes > 0)[:-1] & ~is_rare[:-1])):
        nearest = pieces[np.abs(own[:-1, None] - pieces).argmin(axis=1)]
        targets[:-1] = np.where(is_rare[:-1], nearest, own[:-1])
    return targets


def _pooled_events(cells: Floats, least: int) -> Floats:
    """Give each level's events, with no trace of a small count of either outcome.

    Levels with such a count share their total in proportion to their sizes. If that is small too,
    they get their joint rate with the level that has most such patients, up to `least` patients.
    """
    sizes, own = cells.sum(axis=1), cells[:, 0].copy()
    for _ in ("without", "events"):
        is_few = np.array([is_small(fewest_patients(count), least) for count in own])
        total, size, host = own[is_few].sum(), sizes[is_few].sum(), (own * ~is_few).argmax()
        if size and own[host] and not is_few[host]:
            both = total + own[host]
            if is_small(fewest_patients(total), least):
                total = min(both * size / (size + sizes[host]), least)
            else:
                # The greatest total would say that each of them has `least` − 1.
                total = min(total, (least - 1) * is_few.sum() - 1)
            own[host] = both - total
        own[is_few] = total * sizes[is_few] / (size or 1)
        own = sizes - own
    return np.asarray(sizes - own)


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

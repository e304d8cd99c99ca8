"""The solver under DP: Newton's method on noised sums, towards the fit of the pooled rows.

Each step sums the patients' scores and information, in coordinates that the first steps whiten,
and histograms of their sizes. Those set the next bounds so wide that hardly anyone is
clipped. The first steps find the neighbourhood, and the last ones are averaged. An interval
allows for sampling, for the noise, and for what clipping may still have taken.

The constants were chosen on the first group of tables in benchmarks/real_studies.py.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np
from scipy.special import lambertw, softmax

from flower_secure.models.design import (
    Contrasts,
    Design,
    Floats,
    Indicators,
    Indices,
    Marks,
    Number,
    Sample,
    Term,
)
from flower_secure.models.families import Family
from flower_secure.models.survival import from_the_end

SCORE, INFORMATION, PRODUCTS = "score", "information", "products"
LENGTHS, LEVERAGES = "lengths", "leverages"
SHARES = (
    {SCORE: 0.01, INFORMATION: 0.025, LENGTHS: 0.005, LEVERAGES: 0.01},
    {SCORE: 0.015, INFORMATION: 0.025, LENGTHS: 0.005, LEVERAGES: 0.01},
    {SCORE: 0.02, INFORMATION: 0.025, LENGTHS: 0.005, LEVERAGES: 0.01},
    {SCORE: 0.03, INFORMATION: 0.025, LENGTHS: 0.03},
    {SCORE: 0.05, INFORMATION: 0.025, LENGTHS: 0.04, LEVERAGES: 0.015},
    {SCORE: 0.08, INFORMATION: 0.025, LENGTHS: 0.04},
    {SCORE: 0.10, INFORMATION: 0.025, LENGTHS: 0.03},
    {SCORE: 0.11, INFORMATION: 0.025, LENGTHS: 0.02},
    {SCORE: 0.11, INFORMATION: 0.025, PRODUCTS: 0.03},
)
"""For each step, each of its sums' share of the fit's budget."""
_AVERAGED_FROM = 4
_AVERAGED_SHARE = sum(parts[SCORE] for parts in SHARES[_AVERAGED_FROM:])
LARGEST = 1e9
"""No figure of a `Point` is larger, and none of its sizes is under the inverse."""
BINS, _BINS_BELOW = 28, 10
"""The histogram's half octaves, and how many of them lie under a point's `scale`."""
# A bound is at least so wide that its noise is this share of the sampling error, or of the
# information. A wider one costs that little, and reaches patients too few to show in a histogram.
_CHEAP_NOISE, _CHEAP_INFORMATION_NOISE = 0.8, 0.05
# A term is withheld if the noise in its information passes this share of it, or if its error in
# the linear predictor passes the second figure.
_SWAMPED, _LONGEST_ERROR = 0.3, 0.8
# How many patients a long tail is taken to end in, and at most how many spreads out.
_FAR_PATIENTS, _FARTHEST = 3, 20
# So many patients, times a sum's noise, show in a histogram.
_VISIBLE = 20


class Total(Protocol):
    """A sum, and the deviation of the noise in each of its values."""

    @property
    def values(self) -> Floats: ...
    @property
    def deviation(self) -> float: ...
    def matrix(self) -> Floats: ...


@dataclass(frozen=True, eq=False)
class Point:
    """What a step asks about.

    Attributes
    ----------
    whitening
        The matrix that each case's terms are multiplied by, so that their information is even.
    scale
        The length of a usual patient's score, by which the histogram's bins go.
    score, information, products
        The bounds of those sums.
    """

    coefficients: Floats
    whitening: Floats
    scale: float
    score: float
    information: float
    products: float


@dataclass(frozen=True, eq=False, repr=False)
class Parts:
    """A site's parts at one point.

    The first three have an entry for each case, and the others for each patient. A patient's
    leverage is the size of their part in the information.
    """

    terms: Floats
    information: Floats
    case_rows: Indices
    scores: Floats
    length_bins: Indices
    leverage_bins: Indices
    rows: Indices

    @classmethod
    def of(cls, family: Family, sample: Sample, point: Point) -> Self:
        """Weigh a patient down only where their score passes the bound, or one event would.

        Going by what an event would do treats those with and without one alike, so that a rare
        level's few events are not clipped while all its other patients pull the other way.
        """
        sample = family.cases(sample)
        factors = np.column_stack([point.coefficients, point.whitening.T])
        products = row_products(sample.matrix, factors)
        predicted, terms = products[:, 0] + sample.offsets, products[:, 1:]
        predicted = predicted.clip(-50, 50) if family.is_ratio else predicted
        _, residuals, information = family.derivatives(sample.outcome, predicted)
        scores, rows = sample.add_by_patient(terms * (sample.weights * residuals)[:, None])
        lengths = _lengths(scores)
        longest = lengths.copy()
        if family.is_ratio:
            np.maximum.at(longest, sample.owners, sample.weights * _lengths(terms))
        weights = point.score / np.maximum(longest, point.score)
        information = sample.weights * information * weights[sample.owners]
        leverages, _ = sample.add_by_patient((information * _lengths(terms) ** 2)[:, None])
        bins = _bins(lengths / point.scale), _bins(leverages[:, 0] / point.information)
        return cls(terms, information, sample.rows, scores * weights[:, None], *bins, rows)


@dataclass(frozen=True, eq=False)
class NoisedEstimate:
    """Coefficients, and what tells which of them can be trusted.

    Attributes
    ----------
    covariance
        From sampling, with each patient as one cluster, from the noise, and from clipping.
    weak_covariance
        The part of it from directions whose information the noise swamps.
    drift, drift_covariance
        How far the last two steps lie from the average of all, and what the noise explains of that.
    noise_ratio
        The variance from noise and clipping over that from sampling, roughly.
    """

    coefficients: Floats
    covariance: Floats
    weak_covariance: Floats
    drift: Floats
    drift_covariance: Floats
    noise_ratio: float

    def in_units(self, change: Floats) -> Self:
        """Give the estimate of `change @ coefficients`."""
        *arrays, ratio = vars(self).values()
        changed = [change @ a if a.ndim == 1 else change @ a @ change.T for a in arrays]
        return type(self)(*changed, noise_ratio=ratio)  # type: ignore[misc]

    @property
    def errors(self) -> Floats:
        """The standard errors."""
        return np.sqrt(np.diag(self.covariance))

    def is_lost(self, spans: Floats) -> Marks:
        """Mark the terms that may have no interval.

        `spans` is how far apart a term's values lie, or 0 where the model is linear. Newton's
        method says nothing of an effect across that span whose error is near 1.
        """
        # Noise alone tilts a weak direction towards the other terms, but not this far.
        is_swamped = np.diag(self.weak_covariance) > 0.85 * self.errors**2
        is_drifting = self.drift**2 > 16 * np.diag(self.drift_covariance) + 4 * self.errors**2
        return np.asarray(is_swamped | is_drifting | (self.errors * spans > _LONGEST_ERROR))


Ask = Callable[[int, Point], Generator[Any, Any, Mapping[str, Total]]]
"""Takes a step's sums."""


def maximise(
    ask: Ask,
    family: Family,
    design: Design,
    start: Floats,
    patients: float,
    information: float,
    residual: float,
) -> Generator[Any, Any, NoisedEstimate]:
    """Fit a model whose first term is an intercept.

    `start` has that alone, and `information` and `residual` are a usual patient's there, roughly.
    `design` has the last of the terms.
    """
    size = len(start)
    before = size - len(design), 0
    spans = np.pad(
        [isinstance(t, Contrasts | Indicators) for t in design.sources] / design.spreads, before
    )
    reaches = np.pad(list(map(_reach, design.sources)), before)
    scale = residual * size**0.5
    point = _bounded(Point(start, np.eye(size), scale, 3 * scale, 2 * size * information, 1))
    steps: list[tuple[Point, Mapping[str, Total]]] = []
    for step in range(len(SHARES)):
        sums = yield from ask(step, point)
        steps = [*steps * (step > _AVERAGED_FROM), (point, sums)]
        noise = sums[SCORE].deviation / point.score * SHARES[step][SCORE] ** 0.5
        average = _Average(steps, is_rough=step < _AVERAGED_FROM)
        point = average.next_point(family, spans, patients, noise, step + 1 < _AVERAGED_FROM)
        if average.is_rough:
            # The clipped information of a few far patients stays small however far their axis is
            # stretched. So no level or tail is stretched further than a visible one would be.
            floors = np.maximum(spans, reaches / 4) ** 2 * _VISIBLE * noise / patients
            point = _bounded(replace(point, whitening=average.whitening(floors)))
    estimate = average.estimate()
    pulls = _far_pulls(family, estimate.coefficients, reaches, average, patients)
    if not family.is_binary:
        # The longest scores are often all of one rare level, and then all pull its term.
        rows = _lengths(average.axes / average.values) / average.aligned
        pulls += ((spans - 2) / 3).clip(0, 1) * rows * (average.weights @ average.biases)
    return replace(estimate, covariance=estimate.covariance + np.diag(pulls**2))


def _reach(term: Term) -> float:
    """Give how many spreads a skewed number's long tail reaches, by its schema, or else 0."""
    if not isinstance(term, Number):
        return 0.0
    low, high = (np.array(term.column.bounds) - term.centres[0]) / term.spreads[0]
    # A drafted range leaves out the farthest values, and a model takes them as they are.
    return float(min(2 * high, _FARTHEST) if low > -1.5 and high > 4 else 0)


def _far_pulls(
    family: Family, slopes: Floats, reaches: Floats, average: "_Average", patients: float
) -> Floats:
    """Give how far a few clipped patients at the end of a long tail could move each slope.

    No histogram shows so few. If their outcomes are usual and not as predicted, m of them at z
    move the slope by the δ at which their score equals δ times the information.
    """
    leverages = _FAR_PATIENTS * reaches**2 / average.total
    if family.is_count:
        # Each one's score is μ z exp(−δ z), and their predicted count μ can be huge.
        counts = average.total / patients * np.expm1((slopes * reaches).clip(0, 50))
        moved = lambertw(counts * leverages).real / reaches.clip(1)
    elif family.is_ratio:
        moved = np.minimum(np.abs(slopes), leverages / reaches.clip(1))
    else:
        moved = np.abs(slopes) * leverages / (1 + leverages)
    return np.asarray((moved - _FAR_PATIENTS * average.point.score / average.total).clip(0))


class _Tail:
    """How large the patients' parts in a sum are, from a noised histogram.

    Beyond the last bin that stands clear of the noise, counts are taken to fall by nearly one ratio
    from bin to bin, until less than one patient is left. Each ratio is weighed by how well it fits,
    with a lean towards heavy tails.
    """

    _RATIOS, _STEEPENING, _LEAN = np.linspace(0.05, 0.75, 16), 0.98, 5

    def __init__(self, counts: Floats, noise: float, scale: float) -> None:
        self.lengths = scale * 2 ** ((np.arange(BINS + 8) + 0.5 - _BINS_BELOW) / 2)
        clear = np.flatnonzero(counts > 4 * noise + 10)
        first = last = int(clear[-1]) if len(clear) else int(np.argmax(counts))
        # A small last bin is too rough to go by alone.
        if last and counts[last] < min(counts[last - 1], 100 + 10 * noise):
            first -= 1
        ratios = self._RATIOS[:, None] * self._STEEPENING ** np.arange(BINS + 7 - first)
        model = np.pad(ratios, ((0, 0), (1, 0)), constant_values=1).cumprod(axis=1)
        known = last + 1 - first
        model *= max(counts[first : last + 1].sum(), noise) / model[:, :known].sum(axis=1)[:, None]
        expected = model[:, : BINS - first]
        variances = noise**2 + 0.25 + expected + (expected / 4) ** 2
        misfit = ((counts[first:] - expected) ** 2 / variances + np.log(variances)).sum(axis=1)
        self._chances = softmax(self._LEAN * self._RATIOS - misfit / 2)
        within = np.tile(counts[: last + 1].clip(0), (len(self._RATIOS), 1))
        self._counts = np.hstack([within, (model * (from_the_end(model) > 1))[:, known:]])

    def excess(self, bounds: Floats) -> Floats:
        """Give the total that each bound takes away, as a root mean square."""
        excess = self._counts @ (self.lengths[:, None] - bounds).clip(0)
        return np.asarray(np.sqrt(self._chances @ excess**2))

    def squares(self, bound: float) -> float:
        """Sum the squared lengths, each within a bound."""
        return float(self._chances @ self._counts @ np.minimum(self.lengths, bound) ** 2)

    def best_bound(self, noise: float) -> float:
        """Weigh noise, which is so many bounds, against the excess."""
        bounds = np.geomspace(self.lengths[0], self.lengths[-1], 4 * BINS)
        return float(bounds[np.argmin(np.hypot(noise * bounds, self.excess(bounds)))])


class _Average:
    """Newton's target from steps with one whitening, each weighed by its precision.

    With `is_rough`, the information's sizes are drawn together by the part of their spread that
    noise explains, so that neither a step nor a whitening follows the noise.

    Attributes
    ----------
    axes, values
        The information's directions, as coefficients, and its size along each. No size is under
        `floor`, about the most that noise alone gives.
    total
        The information of the intercept.
    """

    def __init__(self, steps: Sequence[tuple[Point, Mapping[str, Total]]], is_rough: bool) -> None:
        (self.point, self.sums), self.is_rough = steps[-1], is_rough
        histograms = [sums[LENGTHS] for _, sums in steps if LENGTHS in sums]
        weights, noise = _precisions([each.deviation**2 for each in histograms])
        self.tail = _Tail(weights @ [each.values for each in histograms], noise, self.point.scale)
        weights, self.noise = _precisions([sums[INFORMATION].deviation ** 2 for _, sums in steps])
        matrix = np.tensordot(weights, [sums[INFORMATION].matrix() for _, sums in steps], 1)
        values, self.vectors = np.linalg.eigh(matrix)
        self.floor = self.noise * max(2 * len(values), 9) ** 0.5
        self.is_weak = values < max(self.noise / _SWAMPED, self.floor / 2)
        if is_rough:
            chance = self.noise**2 * (len(values) + 1) / 2
            values = values - (values - values.mean()) * chance / max(values.var(), chance)
        self.values = np.maximum(values, self.floor / (1 + is_rough))
        self.axes = self.point.whitening.T @ self.vectors
        self.along = np.linalg.inv(self.axes)
        self.total = float(self.along[:, 0] ** 2 @ self.values)
        scores = np.array([sums[SCORE].values for _, sums in steps]) @ self.vectors
        self.targets = np.array([p.coefficients for p, _ in steps]) @ self.along.T
        self.targets += scores / self.values
        self.noises = np.array([sums[SCORE].deviation ** 2 for _, sums in steps])
        # How much of what is clipped may pull one term. With few terms it has nowhere else to go,
        # and with a single one the doubt about the tail's shape counts in full too.
        self.aligned = 0.22 + 10 / len(values) ** 3 if len(values) > 2 else 2.0
        self.biases = self.aligned * self.tail.excess(np.array([p.score for p, _ in steps]))
        self.weights, _ = _precisions(self.noises + len(steps) * self.biases**2)

    def next_point(
        self, family: Family, spans: Floats, patients: float, noise: float, is_narrow: bool
    ) -> Point:
        """Take Newton's step and choose the bounds.

        `noise` is that of a sum with the fit's whole budget, in bounds. While the fit is far off,
        a narrow bound's bias matters less than a wide one's noise.
        """
        point, size = self.point, len(self.values)
        move = self.weights @ self.targets - self.along @ point.coefficients
        if family.is_ratio:
            # Along no axis may the linear predictor change by over 1, as a root mean square.
            longest = np.sqrt(self.total / self.values)
            # Nor does the step follow noise, least of all in a rare level, where it would run away.
            prior = 9 * np.eye(size) + 2 * (self.axes.T * spans**2) @ self.axes
            variances = self.weights**2 @ self.noises / self.values**2
            move = np.linalg.solve(np.eye(size) + variances[:, None] * prior, move)
            move = move / max(1, float(np.linalg.norm(move / longest)))
        if is_narrow:
            score = 2.5 * (self.tail.squares(point.score * 2) / patients) ** 0.5
        else:
            score = self.tail.best_bound(noise / _AVERAGED_SHARE**0.5 / self.aligned)
            sampling = (self.tail.squares(score) / size) ** 0.5
            cheap = _CHEAP_NOISE * sampling * _AVERAGED_SHARE**0.5 / noise
            score = min(max(score, cheap), 8 * score)
        # The bound holds a usual event's score, even where events are too few to show.
        score = max(score, 1.3 * size**0.5 * family.is_ratio)
        squares = self.tail.squares(score)
        scale, usual = point.scale, self.values.sum()
        if self.is_rough:
            scale, usual = (squares / patients) ** 0.5, size * self.total
        blur = noise / (SHARES[0][INFORMATION] * (1 if is_narrow else 5)) ** 0.5
        information = usual * max(2 / patients, _CHEAP_INFORMATION_NOISE / blur / size)
        if leverages := self.sums.get(LEVERAGES):
            # Were a level's information clipped by half, Newton's steps in it would diverge.
            tail = _Tail(leverages.values, leverages.deviation, point.information)
            information = max(information, tail.best_bound(blur * (2 * size) ** 0.5 / 0.3))
        elif not is_narrow:
            information = max(information, point.information)
        products = squares * max(3 / patients, 0.02 / noise / size)
        moved = point.coefficients + self.axes @ move
        return _bounded(
            Point(moved, point.whitening, scale, score, information, min(products, score**2))
        )

    def whitening(self, floors: Floats) -> Floats:
        """Give what makes the information even, once each term has this share of `total` more."""
        information = np.diag(self.values / self.total) + (self.axes.T * floors) @ self.axes
        return np.asarray(np.linalg.solve(np.linalg.cholesky(information), self.axes.T))

    def estimate(self) -> NoisedEstimate:
        """Give the sandwich, with the averaged score's noise and clipping in its middle."""
        size, products = len(self.values), self.sums[PRODUCTS]
        noise = self.weights**2 @ self.noises
        noise += (self.weights @ self.biases) ** 2
        # The products differ from a multiple of the information only as far as they surely do.
        found = self.vectors.T @ products.matrix() @ self.vectors
        within = self.tail.squares(self.point.products**0.5)
        shape = np.diag(self.values / self.values.sum())
        gap = found - np.trace(found) * shape
        chance = products.deviation**2 * (size * (size + 1) / 2 - 1)
        gap *= 1 - chance / max(np.sum(gap**2), chance, 1e-300)
        whole = self.tail.squares(self.point.score)
        sizes, directions = np.linalg.eigh(whole * (shape + gap / within))
        middle = (directions * (sizes.clip(0) + noise)) @ directions.T
        # Near the floor, noise may have made up much of the information, so less is trusted.
        inverse = self.axes / (self.values - self.floor**2 / (2 * self.values))
        weak = inverse * self.is_weak
        target = self.weights @ self.targets
        late = self.weights[-2:] / self.weights[-2:].sum()
        contrast = np.append(np.zeros(len(self.weights) - 2), late) - self.weights
        return NoisedEstimate(
            self.axes @ target,
            inverse @ middle @ inverse.T,
            weak @ middle @ weak.T,
            self.axes @ (contrast @ self.targets),
            contrast**2 @ self.noises * inverse @ inverse.T,
            float(noise * size / whole),
        )


def _precisions(variances: Sequence[float] | Floats) -> tuple[Floats, float]:
    """Return the weights of the best average of figures, and its deviation."""
    precisions = 1 / np.array(variances)
    return precisions / precisions.sum(), float(precisions.sum() ** -0.5)


def _bounded(point: Point) -> Point:
    coefficients, whitening, *sizes = vars(point).values()
    return Point(
        coefficients.clip(-LARGEST, LARGEST),
        whitening / max(1, 2 * np.abs(whitening).max() / LARGEST),
        *np.clip(sizes, 1 / LARGEST, LARGEST).tolist(),
    )


def _bins(ratios: Floats) -> Indices:
    places = 2 * np.log2(np.nan_to_num(ratios, nan=np.inf)) + _BINS_BELOW
    return np.asarray(places.clip(0, BINS - 1), np.intp)


def _lengths(vectors: Floats) -> Floats:
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", vectors, vectors)))


def row_products(rows: Floats, parameters: Floats) -> Floats:
    """Return `rows @ parameters`, with each row's result depending on that row alone, to the bit.

    BLAS adds in an order that follows a row's place and the number of rows. Parameters that cancel
    can magnify that rounding to a row's whole part, so that one patient's absence moves others'.
    Here both factors are cut to about seven digits, so that every partial sum is exact.
    """
    bits = (np.finfo(np.float64).nmant + 1 - len(parameters).bit_length()) // 2
    return np.asarray(_shortened(rows, bits, axis=1) @ _shortened(parameters, bits, axis=0))


def _shortened(values: Floats, bits: int, axis: int) -> Floats:
    largest = np.abs(values).max(axis, keepdims=True)
    # The floor keeps a product of two units from underflowing.
    units = np.ldexp(1.0, np.maximum(np.frexp(largest)[1] - bits, -500))
    return np.asarray(np.rint(values / units) * units)

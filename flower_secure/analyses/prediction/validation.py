"""Validation at the sites: one histogram of the held-out patients, by outcome and by risk."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, ndtri

from flower_secure.analyses.analysis import Coordination
from flower_secure.analyses.prediction.examples import UNKNOWN, Examples, Fit, split_parameters
from flower_secure.analyses.prediction.performance import Histogram, group_starts
from flower_secure.analyses.prediction.private import COUNTS_SHARE
from flower_secure.analyses.query import require_ask
from flower_secure.analyses.row_products import row_products
from flower_secure.sums.bounded.inquiry import Ask, Shape
from flower_secure.sums.bounded.rows import Bins, Floats, Rows

SIZES, HISTOGRAM = "sizes", "validation"
_FEWEST_BINS, _MOST_NOISED_BINS, _MOST_BINS = 5, 20, 50
# Beside the 1 that counts them, a patient adds up to this for where their risk lies in its bin.
_POSITION = 0.3
_BOUND = (1 + _POSITION**2) ** 0.5
# How far a bin's mean risk may lie from what normal scores would give, in half widths of the bin.
_POSITION_SPREAD = 0.2


@dataclass(frozen=True, eq=False)
class Validated:
    """The held-out patients. There is no histogram if they are too few."""

    histogram: Histogram | None
    unknown: float
    deviation: float = 0.0


class Validation:
    """Both sides of the validation. It reads no training patient, so it has the whole budget."""

    def __init__(self, width: int, held_out: float, min_cell: int, is_exact: bool) -> None:
        self.width, self.held_out, self.min_cell, self.is_exact = (
            width,
            held_out,
            min_cell,
            is_exact,
        )
        self.most_steps = 0 if not held_out else 1 + self.is_exact

    def coordinate(self, fit: Fit) -> Coordination[Validated]:
        """Ask for the histogram. An exact study first counts its bins, and joins the small ones."""
        step = fit.steps
        if fit.held_counts is None:
            fewer = min(fit.counts[:2]) * self.held_out / (1 - self.held_out)
            # More bins lose less of the ranking, and gather more noise.
            bins = round(1.4 * (fewer / (fit.deviation * COUNTS_SHARE**0.5)) ** 0.5)
            edges, usual = _normal_bins(fit, min(max(bins, _FEWEST_BINS), _MOST_NOISED_BINS))
        elif min(fit.held_counts[:2]) < self.min_cell:
            return Validated(None, fit.held_counts[UNKNOWN])
        else:
            edges, _ = _normal_bins(fit, _MOST_BINS)
            (sizes,) = yield [Ask(step, SIZES, np.concatenate([fit.weights, edges]))]
            edges = edges[group_starts(self.min_cell, sizes.values.round(4).clip(0))[1:] - 1]
            usual, step = np.zeros(len(edges) + 1), step + 1
        (total,) = yield [Ask(step, HISTOGRAM, np.concatenate([fit.weights, edges]))]
        without, events, positions = total.values[:-1].reshape(3, -1)
        if self.is_exact:
            without, events = without.round(4), events.round(4)
        middles, halves = _middles_and_halves(edges)
        mass = _POSITION * (without + events).clip(1e-9)
        trust = 1 / (1 + (total.deviation / mass / _POSITION_SPREAD) ** 2)
        risks = trust * (middles + halves * (positions / mass).clip(-1, 1)) + (1 - trust) * usual
        histogram = Histogram(without, events, risks, total.deviation)
        is_lost = min(without.sum(), events.sum()) <= 2 * total.deviation * len(risks) ** 0.5
        return Validated(None if is_lost else histogram, total.values[-1], total.deviation)

    def shape(self, ask: Ask) -> Shape:
        """Describe a validation sum, or refuse it."""
        _, edges = split_parameters(ask, self.width)
        require_ask(self.held_out > 0 and len(edges) < _MOST_BINS)
        require_ask(bool((np.diff(edges, prepend=0, append=1) > 0).all()))
        require_ask(self.is_exact or ask.part == HISTOGRAM)
        length = len(edges) + 1 if ask.part == SIZES else 3 * (len(edges) + 1) + 1
        return Shape(length, _BOUND, 0.25 if self.is_exact else 1.0, (0.0, self.held_out))

    def contribute(self, ask: Ask, rows: Examples) -> Rows:
        """Give each row's part: its count, and its position, which is summed over both outcomes."""
        weights, edges = split_parameters(ask, self.width)
        logits = rows.matrix @ weights if self.is_exact else row_products(rows.matrix, weights)
        risks, count = expit(logits), len(edges) + 1
        bins = np.searchsorted(edges, risks)
        if ask.part == SIZES:
            return Bins(bins[:, None], rows.weights[:, None])
        middles, halves = _middles_and_halves(edges)
        cells = np.where(rows.classes == UNKNOWN, 3 * count, rows.classes * count + bins)
        positions = _POSITION * rows.weights * (risks - middles[bins]) / halves[bins]
        places = np.column_stack([cells, 2 * count + bins])
        return Bins(places, np.column_stack([rows.amounts, positions]))


def _normal_bins(fit: Fit, count: int) -> tuple[Floats, Floats]:
    """Return the inner edges and mean risks of bins that normal log odds would fill evenly."""
    mean = fit.moments[0] @ fit.weights
    spread = max(fit.weights @ fit.moments @ fit.weights - mean**2, 1e-4) ** 0.5
    # Wider than this, the outer edges would round to risks of 0 and 1.
    mean, spread = np.clip(mean, -12, 12), min(spread, 8)
    edges = expit(mean + spread * ndtri(np.arange(1, count) / count))
    within = expit(mean + spread * ndtri((np.arange(20 * count) + 0.5) / (20 * count)))
    return edges, within.reshape(count, -1).mean(axis=1)


def _middles_and_halves(edges: Floats) -> tuple[Floats, Floats]:
    halves = np.diff(edges, prepend=0, append=1) / 2
    return np.append(0, edges) + halves, halves

"""The vector of a sum: the tensors, a table of counts, and the weight and metrics."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from flower_secure.averaging.compression import Selection, select_values, selected_sizes
from flower_secure.averaging.layout import RANGES, Layout
from flower_secure.averaging.update import Update
from flower_secure.crypto.ring import Integers
from flower_secure.crypto.stream import Stream
from flower_secure.encoding import fixed_point, ranges
from flower_secure.encoding.fixed_point import LARGEST_SCALAR, decode_scalars, encode_scalars
from flower_secure.encoding.model import Model, Tensor
from flower_secure.errors import Refusal, RoundError
from flower_secure.protocol.messages import SumId
from flower_secure.sums.messages import (
    DP_SETTINGS,
    MAX_METRIC_LENGTH,
    MAX_METRICS,
    MAX_NAME_LENGTH,
    TRAIN,
    Metrics,
    MetricShape,
    is_array,
    is_total,
    shown,
)

_log = logging.getLogger("flwr.secure")

# Keeps a value at the very end of its range from rounding past the limit.
_RANGE_MARGIN = 1 - 2.0**-40

# From this size, a row of its own adds at most 1% to a tensor.
_OWN_ROW_VALUES = 100 * ranges.BUCKETS
_FEW_TENSORS = 4


@dataclass(frozen=True)
class Vector:
    """Where each part lies, how a site writes it and how the coordinator reads the sum.

    The counts are of magnitudes. Under distributed or central noise, whose ranges are public,
    there is instead one for each tensor, of the sites that train it, and two of the patients.
    """

    sum_id: SumId
    model: Model
    layout: Layout
    limit: int

    @cached_property
    def selection(self) -> Selection:
        """The values of each tensor that are sent in this round."""
        return select_values(self.model, self.layout.keep, self.sum_id.series, self.sum_id.round)

    @cached_property
    def _rows(self) -> Sequence[int]:
        return magnitude_rows(self.model) if self.layout.grouped else range(len(self.model))

    @cached_property
    def _places(self) -> list[slice]:
        purpose, tensors = self.sum_id.purpose, len(self.model)
        sizes = selected_sizes(self.model, self.selection) if purpose == TRAIN else []
        rows = max(self._rows, default=-1) + 2 + self.layout.counts_norms
        rows += len(self.layout.from_zero) if purpose == RANGES else 0
        counts = tensors + 2 if self.layout.has_public_ranges else ranges.BUCKETS * rows
        sizes.append(counts if purpose in (TRAIN, RANGES) else 0)
        return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]

    @property
    def tensors(self) -> list[slice]:
        """Where each tensor lies."""
        return self._places[:-1]

    @property
    def counts(self) -> slice:
        """Where the counts lie."""
        return self._places[-1]

    @property
    def length(self) -> int:
        """How many words the tensors and the counts take."""
        return int(self._places[-1].stop)

    @property
    def wide(self) -> int:
        """How many wide numbers follow: the weight, then the metrics."""
        metrics = sum(metric.size for metric in self.layout.metrics)
        return 0 if self.sum_id.purpose == RANGES else 1 + metrics

    def in_range(self, update: Update) -> bool:
        """Tell whether an update can be written with no clipping and at full precision."""
        magnitudes = dict(enumerate(update.magnitudes)) | self._values_magnitudes(update)
        spans = zip(magnitudes.values(), self.layout.ranges, strict=False)
        fits = all(magnitude <= span * _RANGE_MARGIN for magnitude, span in spans)
        fits &= max(map(abs, update.counts)) <= min(self.layout.ranges, default=0) * _RANGE_MARGIN
        return fits and update.weight >= self.layout.least_weight

    def is_outlier(self, update: Update) -> bool:
        """Tell whether an update is longer than the plan allows."""
        return self.layout.norm_bound is not None and self._norm(update) > self.layout.norm_bound

    def _norm(self, update: Update) -> float:
        """The unweighted change's L2 norm, without counters: those grow with a site's size."""
        pairs = zip(self.model.values(), update.pairs, strict=True)
        squares = (fixed_point.squared_change(*pair) for x, pair in pairs if x.dtype.kind == "f")
        return min(math.sqrt(sum(squares)), ranges.LARGEST)

    def _values_magnitudes(self, update: Update) -> dict[int, float]:
        """The weight times the largest value, of each tensor that is measured from zero."""
        return {
            at: min(update.weight * fixed_point.largest_change(update.tensors[at]), ranges.LARGEST)
            for at in self.layout.from_zero
            if at < len(update.tensors)
        }

    def write(self, update: Update, out: Integers) -> None:
        """Fill a zeroed vector with an update that is in range."""
        layout = self.layout
        dither = Stream() if layout.unbiased and not layout.has_public_ranges else None
        pairs = [
            (tensor, None if at in layout.from_zero else start)
            for at, (tensor, start) in enumerate(update.pairs)
        ]
        for place, span, pair in zip(self.tensors, layout.ranges, pairs, strict=False):
            fixed_point.quantize(*pair, update.weight * self.limit / span, out[place], dither)
        if layout.has_public_ranges:
            out[self.counts][:-2] = update.trained
            scale = self.limit / layout.ranges[0]
            fixed_point.quantize(np.array(update.counts, float), None, scale, out[self.counts][-2:])
        elif self.sum_id.purpose in (TRAIN, RANGES):
            values = self._values_magnitudes(update) if self.sum_id.purpose == RANGES else {}
            largest = np.zeros(max(self._rows, default=-1) + 1)
            np.maximum.at(largest, np.array(self._rows, np.intp), update.magnitudes)
            norm = [self._norm(update)] if layout.counts_norms else []
            marks = [*largest, *values.values(), update.weight, *norm]
            ranges.count_magnitudes(marks, out[self.counts])

    def read_magnitudes(self, total: Integers) -> ranges.Magnitudes:
        """Return what the summed counts say, with a bound for each tensor."""
        seen = ranges.Magnitudes.read(total[self.counts], self.layout.counts_norms)
        return replace(seen, bounds=tuple(seen.bounds[row] for row in self._rows))

    def scalars(self, update: Update) -> list[int]:
        """Return the wide numbers of an update that has the layout's metrics."""
        if not self.wide:
            return []
        numbers = [weight := Fraction(update.weight)]
        for shape in self.layout.metrics:
            factor = 1 if is_total(shape.name, self.layout.totals) else weight
            numbers += [factor * Fraction(x) for x in _as_list(update.metrics[shape.name])]
        return encode_scalars(numbers)

    def read_scalars(self, totals: Sequence[int]) -> tuple[float, Metrics]:
        """Return the total weight and the metrics."""
        weight, *numbers = decode_scalars(totals)
        if weight <= 0:
            raise RoundError("failed-check", "the total weight is not positive")
        metrics: Metrics = {}
        for shape in self.layout.metrics:
            divisor = 1 if is_total(shape.name, self.layout.totals) else weight
            values = [float(number / divisor) for number in numbers[: shape.size]]
            metrics[shape.name] = values[0] if shape.length is None else values
            del numbers[: shape.size]
        return int(weight) if weight.denominator == 1 else float(weight), metrics

    def read_tensor(self, position: int, start: Tensor, steps: Tensor, divisor: float) -> Tensor:
        """Return a tensor of the global model, moved by its summed steps over the divisor."""
        scale = divisor * self.limit / self.layout.ranges[position]
        if position in self.layout.from_zero:
            start = np.zeros_like(start)
        if (indices := self.selection[position]) is None:
            return fixed_point.restore(steps, scale, start)
        mean = start.flatten()
        mean[indices] = fixed_point.restore(steps, scale, mean[indices])
        return mean.reshape(start.shape)


def summable_metrics(update: Update) -> tuple[MetricShape, ...]:
    """List the metrics that can go into the sum."""
    shapes: list[MetricShape] = []
    for name, value in update.metrics.items():
        if name in DP_SETTINGS:
            continue
        numbers = _as_list(value)
        finite = all(abs(number) * max(1, update.weight) < LARGEST_SCALAR for number in numbers)
        small = len(name) <= MAX_NAME_LENGTH and len(numbers) <= MAX_METRIC_LENGTH
        if finite and small and len(shapes) < MAX_METRICS:
            shapes.append(MetricShape(name=name, length=len(numbers) if numbers is value else None))
        elif is_array(name):
            detail = f"the array {shown(name)!r} is not finite, or is too large to be summed"
            raise Refusal("too-large" if finite else "not-finite", detail)
        else:
            _log.warning("The metric %r is not finite or is too large: it stays here.", shown(name))
    return tuple(shapes)


def dp_settings(update: Update) -> tuple[float | None, ...]:
    """Return the metrics that leave in clear."""
    values = (update.metrics.get(name) for name in DP_SETTINGS)
    return tuple(x if isinstance(x, int | float) and math.isfinite(x) else None for x in values)


def _as_list(value: float | list[float]) -> list[float]:
    return value if isinstance(value, list) else [value]


def magnitude_rows(model: Model) -> list[int]:
    """Give each tensor's row in the table of magnitudes.

    A row costs as much as 96 values, so small tensors share with those of their kind and magnitude.
    The tolerance follows a tensor's magnitude above 1, so those of one row need about one grid.
    """
    rows: dict[object, int] = {}
    places = []
    for at, tensor in enumerate(model.values()):
        key: object = at
        if tensor.size < _OWN_ROW_VALUES and len(model) > _FEW_TENSORS:
            peak = fixed_point.largest_change(tensor)
            band = ranges.band_top(max(peak, 4)) if peak < ranges.LARGEST else None
            key = tensor.dtype.kind == "f", band
        places.append(rows.setdefault(key, len(rows)))
    return places

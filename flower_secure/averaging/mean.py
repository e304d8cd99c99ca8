"""From an opened sum to the round's mean, or to the reason why it must not be used."""

import math
from dataclasses import dataclass, field

import numpy as np

from flower_secure.averaging.held_back import Holders
from flower_secure.averaging.noise_grid import central_deviation
from flower_secure.averaging.options import AveragingOptions
from flower_secure.averaging.vector import Vector
from flower_secure.crypto.ring import Integers
from flower_secure.encoding import fixed_point
from flower_secure.encoding.model import Model, Tensor
from flower_secure.encoding.ranges import Magnitudes
from flower_secure.errors import RoundError
from flower_secure.privacy.noise import add_noise
from flower_secure.privacy.sum_noise import SumNoise
from flower_secure.protocol.values import Values
from flower_secure.sums.messages import TRAIN, Metrics, MetricShape


@dataclass(frozen=True)
class Mean:
    """A round's result. `tensors` is empty unless the round trained."""

    tensors: dict[str, Tensor]
    weight: float
    metrics: Metrics


@dataclass
class EarlierRounds:
    """What earlier rounds opened, from which the next one is planned."""

    magnitudes: Magnitudes | None = None
    scales: dict[str, float] = field(default_factory=dict)
    """For each tensor, max(1, the largest magnitude in the last mean)."""
    metrics: dict[str, tuple[MetricShape, ...]] = field(default_factory=dict)
    left_behind: set[str] = field(default_factory=set)
    holders: Holders = field(default_factory=Holders)


def read_mean(
    vector: Vector,
    opened: Values,
    sites: int,
    settings: AveragingOptions,
    earlier: EarlierRounds,
    tolerance: float,
) -> Mean:
    """Decode the sum of this many sites, and note its earlier."""
    total, (weight, metrics) = opened.words, vector.read_scalars(opened.wide)
    if vector.sum_id.purpose != TRAIN:
        return Mean({}, weight, metrics)
    if settings.noise is not None and vector.layout.has_public_ranges:
        tensors = _noised_tensors(vector, total, sites, settings.noise)
        _check_norm(tensors, vector.model, settings.max_norm)
        return Mean(tensors, weight, metrics)
    tensors = {
        name: vector.read_tensor(at, start, total[vector.tensors[at]], weight)
        for at, (name, start) in enumerate(vector.model.items())
    }
    _check_norm(tensors, vector.model, settings.max_norm)
    earlier.magnitudes = Magnitudes.read(total[vector.counts])
    for (name, tensor), span in zip(tensors.items(), vector.layout.ranges, strict=True):
        last = earlier.scales.get(name, 1.0)
        now = earlier.scales[name] = max(1.0, fixed_point.largest_change(tensor))
        worst_error = sites * span / vector.limit / 2 / weight
        if settings.bits is None and worst_error > tolerance * max(last, now):
            raise RoundError(
                "imprecise",
                f"the sites' weights or updates span too many orders of magnitude for tensor "
                f"{name!r}: its mean could be off by {worst_error:.1e}",
            )
    return Mean(tensors, weight, metrics)


def _noised_tensors(
    vector: Vector, total: Integers, sites: int, noise: SumNoise
) -> dict[str, Tensor]:
    terms, divisor = noise.terms(vector.sum_id.round), noise.divisor(vector.sum_id.round, sites)
    tensors = dict(vector.model)
    for at, (name, start) in enumerate(vector.model.items()):
        if not total[vector.counts][at]:
            continue
        steps: Tensor = total[vector.tensors[at]]
        if terms.mode == "central":
            step = vector.layout.ranges[at] / vector.limit
            deviation = central_deviation(terms, vector.counts.start, step)
            steps = add_noise(steps.astype(float), deviation / step)
        tensors[name] = vector.read_tensor(at, start, steps, divisor)
    return tensors


def _check_norm(tensors: Model, model: Model, bound: float | None) -> None:
    """Reject a mean that is too far from the global model. Counters and flags do not count."""
    if bound is None:
        return
    floats = (name for name, start in model.items() if start.dtype.kind == "f")
    changes = (np.subtract(tensors[name], model[name], dtype=np.float64) for name in floats)
    norm = math.sqrt(sum(np.square(change).sum() for change in changes))
    if not norm <= bound:
        detail = f"the mean moves the model by {norm:.4g}, and max_norm is {bound:g}"
        raise RoundError("norm-exceeded", detail)

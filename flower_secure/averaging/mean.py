"""From an opened sum to the round's mean, or to the reason why it must not be used."""

import logging
import math
from dataclasses import dataclass, field

import numpy as np

from flower_secure.averaging.compression import Holders
from flower_secure.averaging.layout import AveragingOptions
from flower_secure.averaging.noise_grid import central_deviation, share_deviation
from flower_secure.averaging.vector import Vector
from flower_secure.crypto.ring import Integers
from flower_secure.encoding import fixed_point
from flower_secure.encoding.model import Model, Tensor
from flower_secure.encoding.ranges import Magnitudes, least_scale
from flower_secure.errors import RoundError
from flower_secure.privacy.sum_noise import LEFT_OUT, BatchCounts, SumNoise
from flower_secure.protocol.values import Values
from flower_secure.sums.messages import TRAIN, Form, Metrics, MetricShape, parts_of
from flower_secure.sums.release import add_central_noise

_log = logging.getLogger("flwr.secure")

_VARIANCE_NAMES = ("running_var", "moving_variance")


@dataclass(frozen=True)
class Mean:
    """A round's result. `tensors` is empty unless the round trained."""

    tensors: dict[str, Tensor]
    weight: float
    metrics: Metrics
    is_unweighted: bool = False
    """Whether every site weighs 1."""


@dataclass
class EarlierRounds:
    """What earlier rounds opened, from which the next one is planned."""

    magnitudes: Magnitudes | None = None
    metrics: dict[str, tuple[MetricShape, ...]] = field(default_factory=dict)
    left_behind: set[str] = field(default_factory=set)
    holders: Holders = field(default_factory=Holders)
    form: tuple[Form, Form] | None = None
    """The form of the model that was sent, and that of the replies, if they differed."""
    velocity: dict[str, Tensor] = field(default_factory=dict)
    """Under momentum, each trained tensor's latest change."""
    counts: BatchCounts = field(default_factory=BatchCounts)
    is_noised: bool = False
    """Whether a site has reported DP settings with an update whose norm is counted."""


def read_mean(
    vector: Vector,
    opened: Values,
    sites: int,
    min_sites: int,
    settings: AveragingOptions,
    earlier: EarlierRounds,
    tolerance: float,
) -> Mean:
    """Decode the sum of this many sites, and note its magnitudes for the next round."""
    total, (weight, metrics) = opened.words, vector.read_scalars(opened.wide)
    if vector.sum_id.purpose != TRAIN:
        return Mean({}, weight, metrics)
    if settings.noise is not None and vector.layout.has_public_ranges:
        trained = _noised_tensors(vector, total, sites, min_sites, settings.noise, earlier.counts)
        _check_norm({**vector.model, **trained}, vector.model, settings.max_norm)
        if momentum := getattr(settings.noise, "momentum", 0):
            for name, tensor in trained.items():
                tensor += momentum * earlier.velocity.get(name, 0)
                earlier.velocity[name] = tensor - vector.model[name]
        return Mean({**vector.model, **trained}, weight, metrics)
    tensors = {
        name: vector.read_tensor(at, start, total[vector.tensors[at]], weight)
        for at, (name, start) in enumerate(vector.model.items())
    }
    _check_norm(tensors, vector.model, settings.max_norm)
    earlier.magnitudes = vector.read_magnitudes(total)
    if settings.bits is None:
        _check_precision(vector, tensors, earlier.magnitudes, weight / sites, tolerance)
    return Mean(tensors, weight, metrics)


def _check_precision(
    vector: Vector, tensors: Model, seen: Magnitudes, mean_weight: float, tolerance: float
) -> None:
    """Reject a mean that the grid was too coarse for, now that its magnitude is known."""
    for at, (name, span) in enumerate(zip(tensors, vector.layout.ranges, strict=True)):
        sent = span if at in vector.layout.from_zero else min(span, seen.bounds[at])
        worst_error = (span / vector.limit / 2 + sent * fixed_point.FLOAT_ERROR) / mean_weight
        least = least_scale(vector.model[name])
        if worst_error > tolerance * max(least, fixed_point.largest_change(tensors[name])):
            raise RoundError(
                "imprecise",
                f"the sites' weights or updates span too many orders of magnitude for tensor "
                f"{name!r}: its mean could be off by {worst_error:.1e}",
            )


def _noised_tensors(
    vector: Vector,
    total: Integers,
    sites: int,
    min_sites: int,
    noise: SumNoise,
    counts: BatchCounts,
) -> dict[str, Tensor]:
    terms, step = noise.terms(vector.sum_id.round), vector.layout.ranges[0] / vector.limit
    deviation = share_deviation(terms, min_sites) * math.sqrt(sites)
    if terms.mode == "central":
        deviation = central_deviation(terms, vector.counts.start + 2, step)

    def noised(steps: Tensor) -> Tensor:
        is_due = terms.mode == "central"
        return add_central_noise(steps.astype(float), deviation / step) if is_due else steps

    entries = noised(total[vector.counts][-2:]) * step
    counts.add(entries.tolist(), deviation, terms.bound, terms.sample_rate)
    if terms.unit == "patient" and counts.many_left_out:
        raise RoundError("bad-data", LEFT_OUT)
    divisor = noise.divisor(vector.sum_id.round, sites, counts)
    return {
        name: vector.read_tensor(at, start, noised(total[vector.tensors[at]]), divisor)
        for at, (name, start) in enumerate(vector.model.items())
        if total[vector.counts][at]
    }


def _check_norm(tensors: Model, model: Model, bound: float | None) -> None:
    """Reject a mean that is too far from the global model. Counters and flags do not count."""
    if bound is None:
        return
    floats = (
        name for name, start in model.items() if start.dtype.kind == "f" and not parts_of(name)
    )
    changes = (np.subtract(tensors[name], model[name], dtype=np.float64) for name in floats)
    norm = math.sqrt(sum(np.square(change).sum() for change in changes))
    if not norm <= bound:
        detail = f"the mean moves the model by {norm:.4g}, and max_norm is {bound:g}"
        raise RoundError("norm-exceeded", detail)


class VarianceFloor:
    """The least deviation of a round's noise, below which a BatchNorm's variance says nothing.

    Noise could take a variance below zero, so it is raised to this. That reads only the noised
    model, and so costs no privacy.
    """

    def __init__(self, noise: SumNoise | None) -> None:
        # Noise for patients goes only to trained weights.
        self._noise = noise if noise is not None and noise.unit == "site" else None
        self._names: list[str] | None = None
        self._has_warned = False

    def apply(self, model: Model, start: Model, round_number: int, sites: int) -> dict[str, Tensor]:
        """Return the model that a sum of this many sites gave, with its variances raised."""
        if self._noise is None:
            return dict(model)
        if self._names is None:
            self._names = find_variances(start)
        terms = self._noise.terms(round_number)
        floor = terms.noise_multiplier * terms.clipping_norm
        floor /= math.sqrt(sites) if terms.mode == "local" else sites
        low = [name for name in self._names if name in model and (model[name] < floor).any()]
        if low and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "The noise swamps the BatchNorm variances in tensors %s, so they are kept at %.2g "
                "or more. GroupNorm and LayerNorm keep no statistics, and do better under noise.",
                ", ".join(low),
                floor,
            )
        return {**model, **{name: np.maximum(model[name], floor) for name in low}}


def find_variances(model: Model) -> list[str]:
    """Name the running variances. Tensors that are only numbered are known by their neighbours."""
    names, tensors = list(model), list(model.values())
    if not all(name.isdecimal() for name in names):
        return [name for name in names if name.removesuffix(":0").endswith(_VARIANCE_NAMES)]
    return [name for at, name in enumerate(names) if _lies_like_a_variance(tensors, at)]


def _lies_like_a_variance(tensors: list[Tensor], at: int) -> bool:
    own = tensors[at]

    def alike(place: int) -> bool:
        return 0 <= place < len(tensors) and tensors[place].shape == own.shape

    if own.ndim != 1 or own.dtype.kind != "f" or not alike(at - 1) or (own < 0).any():
        return False
    # Torch lists the mean, the variance and a count of batches.
    if any(after.size == 1 and after.dtype.kind == "i" for after in tensors[at + 1 : at + 2]):
        return True
    # Keras ends a layer with the scale, the shift, the mean and the variance.
    ends_four = alike(at - 2) and alike(at - 3) and not alike(at + 1)
    return ends_four and bool((own > 0).all() and (tensors[at - 3] > 0).all())

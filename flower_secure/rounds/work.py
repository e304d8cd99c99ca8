"""A site's work for one round: checked, and kept until the sum that holds it is opened."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from flower_secure.encoding import fixed_point, ranges, scalars
from flower_secure.encoding.model import Model, Tensor, match_tensors, raw_bytes
from flower_secure.errors import Refusal
from flower_secure.protocol import wire
from flower_secure.protocol.base import Memory
from flower_secure.protocol.messages import SumId
from flower_secure.protocol.wire import Message
from flower_secure.rounds.messages import (
    DP_SETTINGS,
    MAX_METRIC_LENGTH,
    MAX_METRICS,
    MAX_NAME_LENGTH,
    TRAIN,
    Metrics,
    MetricShape,
)

_log = logging.getLogger("flwr.secure")


@dataclass(frozen=True, repr=False)
class Result:
    """What the site's own code returns."""

    weight: float
    tensors: Model = field(default_factory=dict)
    metrics: Metrics = field(default_factory=dict)


@dataclass(frozen=True)
class Task:
    """The global model, and the site's own code to run on it."""

    purpose: str
    model: Model
    run: Callable[[], Result]


class Facts(Message):
    """All of a site's work but its tensors."""

    sum_id: SumId
    model: bytes
    weight: float
    magnitudes: tuple[float, ...]
    """Each tensor's largest change, times the weight."""
    dtypes: tuple[str, ...]
    shapes: tuple[MetricShape, ...]
    metrics: tuple[tuple[float, ...], ...]
    dp_settings: tuple[float | None, ...]


@dataclass(frozen=True, repr=False)
class Work:
    """A result that is fit to be summed."""

    facts: Facts
    tensors: list[Tensor]

    @classmethod
    def check(cls, task: Task, result: Result, sum_id: SumId, model_digest: bytes) -> "Work":
        """Refuse a result that has nothing to add or cannot be added."""
        weight = float(result.weight)
        if weight == 0:
            raise Refusal("nothing-to-add", "the weight is 0")
        if not 1e-9 <= weight <= 1e18:
            raise Refusal("bad-weight", "the weight must be 0, or from 1e-9 to 1e18")
        tensors, magnitudes = [], []
        if task.purpose == TRAIN:
            tensors = match_tensors(task.model, result.tensors)
            for tensor, (name, start) in zip(tensors, task.model.items(), strict=True):
                magnitudes.append(_magnitude(name, tensor, start, weight))
        metrics = _summable(result.metrics, weight)
        facts = Facts(
            sum_id=sum_id,
            model=model_digest,
            weight=weight,
            magnitudes=tuple(magnitudes),
            dtypes=tuple(tensor.dtype.str for tensor in tensors),
            shapes=tuple(metrics),
            metrics=tuple(metrics.values()),
            dp_settings=tuple(_setting(result.metrics.get(name)) for name in DP_SETTINGS),
        )
        return cls(facts, tensors)


class Shelf:
    """Keeps the work of one purpose, since a sum may need a second attempt."""

    def __init__(self, memory: Memory, purpose: str) -> None:
        self._memory = memory
        self._facts, self._tensors = f"work/{purpose}", f"work/{purpose}/tensors"

    def put(self, work: Work) -> None:
        """Keep this work in place of any other."""
        self._memory[self._facts] = wire.encode(work.facts)
        self._memory[self._tensors] = b"".join(map(raw_bytes, work.tensors))

    def get(self, sum_id: SumId, model: Model, model_digest: bytes) -> Work | None:
        """Return the work done for this round, on this model."""
        if self._facts not in self._memory:
            return None
        facts = wire.decode(self._memory[self._facts], Facts)
        done_for = (facts.sum_id.series, facts.sum_id.round, facts.model)
        if done_for != (sum_id.series, sum_id.round, model_digest):
            return None
        data, at, tensors = self._memory[self._tensors], 0, []
        for dtype, start in zip(facts.dtypes, model.values(), strict=False):
            tensors.append(np.frombuffer(data, dtype, start.size, at).reshape(start.shape))
            at += tensors[-1].nbytes
        return Work(facts, tensors)

    def clear(self) -> None:
        """Forget the work."""
        self._memory.pop(self._facts, None)
        self._memory.pop(self._tensors, None)


def _magnitude(name: str, tensor: Tensor, start: Tensor, weight: float) -> float:
    change = fixed_point.largest_change(tensor, start)
    if not math.isfinite(change):
        raise Refusal("not-finite", f"tensor {name!r} holds NaN or infinity")
    if change * weight >= ranges.LARGEST:
        detail = f"the weight times the change in tensor {name!r} is over {ranges.LARGEST:.0e}"
        raise Refusal("too-large", detail)
    return change * weight


def _setting(value: float | list[float] | None) -> float | None:
    return value if isinstance(value, int | float) and math.isfinite(value) else None


def _summable(metrics: Metrics, weight: float) -> dict[MetricShape, tuple[float, ...]]:
    kept: dict[MetricShape, tuple[float, ...]] = {}
    for name, value in metrics.items():
        if name in DP_SETTINGS:
            continue
        numbers = tuple(value) if isinstance(value, list) else (value,)
        finite = all(abs(number) * max(1, weight) < scalars.LARGEST for number in numbers)
        small = len(name) <= MAX_NAME_LENGTH and len(numbers) <= MAX_METRIC_LENGTH
        if finite and small and len(kept) < MAX_METRICS:
            length = len(numbers) if isinstance(value, list) else None
            kept[MetricShape(name=name, length=length)] = numbers
        else:
            _log.warning("The metric %r is not finite or is too large: it stays here.", name)
    return kept

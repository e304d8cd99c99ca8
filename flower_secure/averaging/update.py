"""A site's work for one round, checked on its way to the sum."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import Self

import numpy as np

from flower_secure.encoding import fixed_point, ranges
from flower_secure.encoding.model import Tensor, match_tensors
from flower_secure.errors import Refusal
from flower_secure.sums.messages import TRAIN, Metrics
from flower_secure.sums.task import Result, Task


@dataclass(frozen=True, repr=False)
class Update:
    """A result that is fit to be summed.

    The change is `tensors` less `starts`. Once it has been noised or thinned, `tensors` is the
    change itself and `starts` is None.
    """

    weight: float
    metrics: Metrics
    tensors: Sequence[Tensor] = ()
    starts: Sequence[Tensor] | None = None
    trained: tuple[bool, ...] = ()
    """Under noise: which tensors the model's change applies to."""

    @classmethod
    def check(cls, task: Task, result: Result) -> Self:
        """Refuse a result that has nothing to add or cannot be added."""
        weight = float(result.weight)
        if weight == 0:
            raise Refusal("nothing-to-add", "the weight is 0")
        if not 1e-9 <= weight <= 1e18:
            raise Refusal("bad-weight", "the weight must be 0, or from 1e-9 to 1e18")
        if task.purpose != TRAIN:
            return cls(weight, result.metrics)
        tensors = match_tensors(task.model, result.tensors)
        update = cls(weight, result.metrics, tensors, list(task.model.values()))
        for name, magnitude in zip(task.model, update.magnitudes, strict=True):
            if not math.isfinite(magnitude):
                raise Refusal("not-finite", f"tensor {name!r} holds NaN or infinity")
            if magnitude >= ranges.LARGEST:
                detail = f"the weight times the change in {name!r} is over {ranges.LARGEST:.0e}"
                raise Refusal("too-large", detail)
        return update

    @property
    def pairs(self) -> list[tuple[Tensor, Tensor | None]]:
        """Each tensor with its start."""
        return list(zip_longest(self.tensors, self.starts or ()))

    @cached_property
    def magnitudes(self) -> tuple[float, ...]:
        """Each tensor's largest change, times the weight."""
        return tuple(self.weight * fixed_point.largest_change(*pair) for pair in self.pairs)

    def changes(self) -> Iterator[Tensor]:
        """Yield each tensor's change, flat and in float64."""
        for tensor, start in self.pairs:
            yield np.subtract(tensor, 0 if start is None else start, dtype=np.float64).ravel()

"""A metric's largest and smallest value, from a sum of the sites in each step of a scale."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from flower_secure.errors import SettingError
from flower_secure.protocol.wire import Message
from flower_secure.sums.messages import Metrics
from flower_secure.sums.names import qualified

MOST_STEPS = 1000
Scales = Mapping[str, tuple[float, float, float]]


class Scale(Message):
    """Equal steps over a metric's range."""

    name: Annotated[str, Field(max_length=100)]
    low: float
    step: Annotated[float, Field(gt=0)]
    steps: Annotated[int, Field(ge=1, le=MOST_STEPS)]

    @property
    def metric(self) -> str:
        """The name of its counts in the sum."""
        return qualified("steps", "", self.name)

    def count(self, value: float) -> list[float]:
        """Put a 1 on the value's edge or between two, so that a round figure comes back whole."""
        edges = self._edges
        place = np.searchsorted(edges, value, "left") + np.searchsorted(edges, value, "right")
        return [float(at == place) for at in range(2 * len(edges) + 1)]

    def read(self, counts: Sequence[float]) -> Metrics:
        """Round outwards. Beyond the range, that is to infinity."""
        edges, held = [-math.inf, *self._edges.tolist(), math.inf], np.flatnonzero(counts)
        lowest, highest = edges[(held[0] + 1) // 2], edges[held[-1] // 2 + 1]
        return {f"{self.name}-min": lowest, f"{self.name}-max": highest}

    @property
    def _edges(self) -> NDArray[np.float64]:
        return np.array(
            [float(f"{self.low + self.step * at:.12g}") for at in range(self.steps + 1)]
        )


def scales_of(given: Scales) -> tuple[Scale, ...]:
    """Check the strategy's `extreme_metrics`."""
    try:
        return tuple(
            Scale(name=name, low=low, step=step, steps=math.ceil((high - low) / step - 1e-9))
            for name, (low, high, step) in given.items()
        )
    except (AttributeError, TypeError, ValueError, ArithmeticError):
        allowed = f"a dict of names to (lowest, highest, step), with 1 to {MOST_STEPS} steps"
        raise SettingError("extreme_metrics", given, allowed) from None

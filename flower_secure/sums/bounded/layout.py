"""What the integers of a bounded sum stand for: one number a value, on a public scale."""

import math
from collections.abc import Sequence
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from flower_secure.encoding.ranges import fitting_bits
from flower_secure.errors import Refusal
from flower_secure.protocol.messages import Bytes32, site_limit
from flower_secure.protocol.wire import Blob, Message
from flower_secure.sums.bounded.inquiry import Ask, Execution, Protection, Shape

MOST_PATIENTS = 1 << 24
"""The scale allows for this many patients at a site, so that it says nothing of the real number."""

MOST_ASKS = 4096
# As for a model: see "Why ε holds for the integers that are sent" in docs/how-to/noise.md.
_LEAST_STEPS, _USUAL_STEPS, _TAIL = 16, 1024, 10
_LEAST_EXACT_STEPS = 1 << 16


class WrittenAsk(Message):
    """An ask on the wire."""

    analysis: Annotated[str, Field(max_length=200)]
    step: Annotated[int, Field(ge=0, lt=1 << 16)]
    part: Annotated[str, Field(max_length=200)]
    parameters: Blob

    @model_validator(mode="after")
    def _is_finite(self) -> Self:
        if not np.isfinite(self.read().parameters).all():
            raise ValueError("a parameter is not finite")
        return self

    @classmethod
    def of(cls, ask: Ask) -> Self:
        """Write an ask."""
        parameters = np.asarray(ask.parameters, "<f8").tobytes()
        return cls(analysis=ask.analysis, step=ask.step, part=ask.part, parameters=parameters)

    def read(self) -> Ask:
        """Return the ask."""
        return Ask(
            self.step, self.part, np.frombuffer(bytes(self.parameters), "<f8"), self.analysis
        )


class BoundedLayout(Message):
    """Asks that share one sum. With none, it asks only whether a site admits the inquiry."""

    inquiry: Bytes32
    execution: Execution
    asks: Annotated[tuple[WrittenAsk, ...], Field(max_length=MOST_ASKS)]
    bits: int
    sites: int
    """The plan's bits and number of sites, which a light site needs too."""
    instructions: bytes = b""


def lengths_of(shapes: Sequence[Shape]) -> tuple[int, int]:
    """Count the words and the wide numbers of a sum."""
    wide = sum(shape.length for shape in shapes if shape.is_wide)
    return sum(shape.length for shape in shapes) - wide, wide


def choose_bits(
    shapes: Sequence[Shape], protection: Protection, sites: int, bit_range: tuple[int, int]
) -> int:
    """Return the widest modulus for exact sums, and otherwise one that resolves the noise."""
    if protection.epsilon is None or not shapes:
        return bit_range[1]
    deviations = [protection.site_deviation(shape, sites) for shape in shapes]
    pairs = zip(shapes, deviations, strict=True)
    levels = max(2 * _USUAL_STEPS * _span(shape, noise) / noise for shape, noise in pairs)
    return fitting_bits(levels, sites, *bit_range)


def step_size(shape: Shape, deviation: float, layout: BoundedLayout) -> float:
    """Return what 1 stands for. It is a power of two, so that counts stay whole."""
    limit = site_limit(layout.bits, layout.sites)
    step = 2.0 ** math.ceil(math.log2(_span(shape, deviation) / limit))
    if step > (deviation / _LEAST_STEPS or shape.bound / _LEAST_EXACT_STEPS):
        detail = f"{layout.bits} bits are too coarse for this sum of {layout.sites} sites"
        raise Refusal("unsafe-range", detail)
    return max(step, 2.0 ** math.floor(math.log2(deviation / _USUAL_STEPS))) if deviation else step


def _span(shape: Shape, deviation: float) -> float:
    return MOST_PATIENTS * shape.bound + _TAIL * deviation

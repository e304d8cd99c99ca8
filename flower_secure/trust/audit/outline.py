"""A few numbers that are close for two models whose values are close, which hashes are not."""

import hashlib
import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from flower_secure.encoding.model import Model, Tensor

SIZE = 4
_BLOCK = 1 << 14
# Wide enough for a model that was rounded to float16.
_RELATIVE, _ABSOLUTE = 1e-3, 1e-6


def outline(model: Model) -> list[float] | None:
    """Sum the floating-point values under fixed signs, whatever their names, widths and order."""
    sums, signs = np.zeros(SIZE), _signs()
    with np.errstate(all="ignore"):
        for values in (tensor.ravel() for tensor in model.values() if tensor.dtype.kind == "f"):
            for number, start in enumerate(range(0, values.size, _BLOCK)):
                block = values[start : start + _BLOCK].astype(np.float64)
                block[np.isinf(block)] = 0  # A mask's infinities would drown the rest.
                sums += signs[:, number % _BLOCK] * (signs[:, : block.size] @ block)
    rounded = [float(f"{value:.4e}") for value in sums]
    return rounded if model and all(map(math.isfinite, rounded)) else None


def are_close(one: Sequence[float], other: Sequence[float]) -> bool:
    """Tell whether two outlines are of nearly the same model."""
    return math.dist(one, other) <= _RELATIVE * math.hypot(*one) + _ABSOLUTE


@cache
def _signs() -> Tensor:
    stream = hashlib.shake_128(b"flower-secure/outline").digest(SIZE * _BLOCK // 8)
    return 2.0 * np.unpackbits(np.frombuffer(stream, np.uint8)).reshape(SIZE, _BLOCK) - 1

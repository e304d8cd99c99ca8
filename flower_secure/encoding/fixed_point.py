"""Numbers as integers: a tensor's change, weights and metrics. All arithmetic is in float64."""

from collections.abc import Iterable, Iterator
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from flower_secure.crypto import wide
from flower_secure.crypto.ring import PIECE, Integers
from flower_secure.crypto.stream import Stream
from flower_secure.encoding.model import Tensor, cast_like

FLOAT_ERROR = 2.0**-49
"""The share of a change that `quantize` and `restore` can lose, in nine roundings of float64."""

_SCALAR_FRACTION_BITS = 64
LARGEST_SCALAR = 2.0 ** (wide.SITE_BITS - _SCALAR_FRACTION_BITS)
"""A weight or a metric must be under this in magnitude."""


def largest_change(tensor: Tensor, start: Tensor | None = None) -> float:
    """Return the largest magnitude of tensor - start: NaN or infinity if any entry is."""
    with np.errstate(invalid="ignore", over="ignore"):
        if start is None and tensor.dtype in (np.float32, np.float64):
            peaks = [tensor.max(initial=0), -tensor.min(initial=0)]
        else:
            peaks = [np.abs(change, out=change).max() for _, change in _changes(tensor, start)]
    return float(np.max(peaks, initial=0.0))


def squared_change(tensor: Tensor, start: Tensor | None = None) -> float:
    """Return the sum of the squares of tensor - start."""
    return sum(float(change @ change) for _, change in _changes(tensor, start))


def quantize(
    tensor: Tensor, start: Tensor | None, scale: float, out: Integers, dither: Stream | None = None
) -> None:
    """Write (tensor - start)·scale, rounded to the nearest, or without bias given a stream."""
    for place, change in _changes(tensor, start):
        change *= scale
        if dither is None:
            np.rint(change, out=change)
        else:
            # Adding the dither to the fraction alone is exact, however large the value.
            whole = np.floor(change)
            np.add(whole, dither.uniform(change.size) < change - whole, out=change)
        out[place] = change


def restore(total: Tensor, scale: float, start: Tensor) -> Tensor:
    """Return start + total/scale, in start's shape and type."""
    flat = start.ravel()
    mean = np.empty(flat.size, start.dtype)
    for at in range(0, flat.size, PIECE):
        place = slice(at, at + PIECE)
        change = total[place] / scale
        if not change.any():
            # float64 would round a large integer that no site touched.
            mean[place] = flat[place]
        else:
            change += flat[place]
            mean[place] = cast_like(change, start.dtype)
    return mean.reshape(start.shape)


def _changes(tensor: Tensor, start: Tensor | None) -> Iterator[tuple[slice, NDArray[np.float64]]]:
    flat, base = tensor.ravel(), None if start is None else start.ravel()
    scratch = np.empty(min(PIECE, flat.size))
    for at in range(0, flat.size, PIECE):
        place = slice(at, at + PIECE)
        change = scratch[: flat[place].size]
        change[:] = flat[place]
        if base is not None:
            change -= base[place]
        yield place, change


def encode_scalars(scalars: Iterable[Fraction]) -> list[int]:
    """Write weights and metrics to the nearest 2^-64, in numbers too wide to need a range."""
    return [round(scalar * (1 << _SCALAR_FRACTION_BITS)) for scalar in scalars]


def decode_scalars(numbers: Iterable[int]) -> list[Fraction]:
    """Read summed scalars."""
    return [Fraction(number, 1 << _SCALAR_FRACTION_BITS) for number in numbers]

"""The discrete Gaussian on the integers, by inverting a 128-bit table."""

from functools import cache
from itertools import accumulate

import gmpy2
import numpy as np
from numpy.typing import NDArray

from flower_secure.crypto.stream import Stream

_TABLE_BITS, _FIRST_BITS = 128, 16
# Big-endian strings sort as their numbers do, which lets NumPy search 128-bit entries.
_POINT = np.dtype(f"S{_TABLE_BITS // 8}")
_UNDECIDED = -128


def reach(deviation: float) -> int:
    """Return the largest magnitude drawn. Less than 2^-128 of the distribution lies beyond."""
    return int(13.4 * deviation)


def sample(count: int, deviation: float, stream: Stream) -> NDArray[np.int8]:
    """Draw x with a chance proportional to exp(-x² / 2·deviation²), for a deviation under 9."""
    edges, decided = _tables(deviation)
    first = stream.words(count, np.uint16)
    values = decided.take(first)
    # The first 16 bits settle all but about one draw in a thousand.
    undecided = np.flatnonzero(values == _UNDECIDED)
    points = stream.words(undecided.size * _POINT.itemsize // 2, np.uint16).view(">u2")
    points[:: _POINT.itemsize // 2] = first[undecided]
    values[undecided] = edges.searchsorted(points.view(_POINT), "right") - reach(deviation)
    return values


@cache
def _tables(deviation: float) -> tuple[NDArray[np.bytes_], NDArray[np.int8]]:
    most = reach(deviation)
    with gmpy2.context(precision=2 * _TABLE_BITS):
        spread = 2 * gmpy2.mpfr(deviation) ** 2
        sums = list(accumulate(gmpy2.exp(-(x * x) / spread) for x in range(-most, most + 1)))
        edges = [int(part / sums[-1] * 2**_TABLE_BITS) for part in sums[:-1]]
    # The last edges may round up to the end of the table, where no point lies.
    edges = [edge for edge in edges if edge < 2**_TABLE_BITS]
    tops = np.array([edge >> _TABLE_BITS - _FIRST_BITS for edge in edges])
    decided = (np.searchsorted(tops, np.arange(1 << _FIRST_BITS)) - most).astype(np.int8)
    decided[tops] = _UNDECIDED
    return np.array([edge.to_bytes(_POINT.itemsize) for edge in edges], _POINT), decided

"""The discrete Gaussian on the integers, by inverting a 128-bit table."""

from bisect import bisect_right
from functools import cache
from itertools import accumulate

import gmpy2
import numpy as np
from numpy.typing import NDArray

from flower_secure.crypto.stream import Stream

_TABLE_BITS, _FIRST_BITS = 128, 16
_REST_BYTES = (_TABLE_BITS - _FIRST_BITS) // 8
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
    rest = stream.words(undecided.size * _REST_BYTES, np.uint8).tobytes()
    points = (
        top << 8 * _REST_BYTES | int.from_bytes(rest[at * _REST_BYTES : (at + 1) * _REST_BYTES])
        for at, top in enumerate(first[undecided].tolist())
    )
    values[undecided] = [bisect_right(edges, point) - reach(deviation) for point in points]
    return values


@cache
def _tables(deviation: float) -> tuple[list[int], NDArray[np.int8]]:
    most = reach(deviation)
    with gmpy2.context(precision=2 * _TABLE_BITS):
        spread = 2 * gmpy2.mpfr(deviation) ** 2
        sums = list(accumulate(gmpy2.exp(-(x * x) / spread) for x in range(-most, most + 1)))
        edges = [int(part / sums[-1] * 2**_TABLE_BITS) for part in sums[:-1]]
    tops = np.array([edge >> 8 * _REST_BYTES for edge in edges]).clip(max=(1 << _FIRST_BITS) - 1)
    decided = (np.searchsorted(tops, np.arange(1 << _FIRST_BITS)) - most).astype(np.int8)
    decided[tops] = _UNDECIDED
    return edges, decided

"""Ring-LWE masks that add up: a·s + e + Δ·m in Z_q[x]/(x^2048 + 1), with q a power of two.

In a block of 2,048 values, position 2j is the coefficient of x^j and position 2j + 1 that of
x^(j + 1024). A block is then 1,024 complex numbers, and one twisted FFT multiplies in the ring.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

import gmpy2
import numpy as np
from numpy.typing import NDArray

from flower_secure.crypto import ring
from flower_secure.crypto.ring import PIECE, Integers, Words
from flower_secure.crypto.stream import Stream
from flower_secure.errors import RoundError

DEGREE = 2048
# The widest at which the core-SVP estimate, 121 bits, is above Kyber-512's.
MAX_MODULUS_BITS = 48
KEY_DEVIATION, ERROR_DEVIATION = 4.5, 6.4
# Past this many deviations, any of 2^29 summed errors lies with a chance under 2^-40.
_ERROR_TAIL = math.sqrt(2 * (40 + 29 + 1) * math.log(2))
# float64 multiplies 32-bit coefficients exactly by the summed key of this many sites.
_SITES_FOR_ONE_LIMB = 2048
_LIMB_BITS = MAX_MODULUS_BITS // 2
_MOST_ROUNDING = 0.25
_TWIST = np.exp(1j * np.pi * np.arange(DEGREE // 2) / DEGREE)
# The inverse FFT's division rides along with the untwisting.
_UNTWIST = _TWIST.conj() / (DEGREE // 2)

# The discrete Gaussian is drawn by inverting a table of its distribution.
_TABLE_BITS, _FIRST_BITS = 128, 16
# Big-endian strings sort as their numbers do, which lets NumPy search 128-bit entries.
_POINT = np.dtype(f"S{_TABLE_BITS // 8}")
_UNDECIDED = -128


def error_bits(sites: int) -> int:
    """Return log2 of Δ: the room below each value for the sum of the sites' errors."""
    return math.ceil(math.log2(2 * _ERROR_TAIL * ERROR_DEVIATION * math.sqrt(sites)))


@dataclass(frozen=True)
class Lattice:
    """One sum's public side. `seed` expands to a, block after block."""

    seed: bytes
    value_bits: int
    sites: int

    @property
    def modulus_bits(self) -> int:
        """log2 of q."""
        return self.value_bits + error_bits(self.sites)

    def hide(self, values: Integers) -> tuple[Words, Integers]:
        """Return the masked values, and the fresh key s that masks them."""
        secret, shift = Stream(), error_bits(self.sites)
        key = discrete_gaussian(DEGREE, KEY_DEVIATION, secret)
        masked = ring.zeros(values.size, self.modulus_bits)
        for place, mask in self.products(key, values.size):
            piece = masked[place]
            piece[:] = values[place]
            piece <<= shift
            piece += discrete_gaussian(piece.size, ERROR_DEVIATION, secret)
            piece += mask.astype(piece.dtype, copy=False)
        return ring.as_words(masked), key

    def reveal(self, total: Words, key_sum: Integers) -> Integers:
        """Turn the sum of masked vectors, in place, into the sum of their values."""
        shift = error_bits(self.sites)
        for place, mask in self.products(key_sum, total.size):
            piece = total[place]
            piece -= mask.astype(piece.dtype)
            piece += 1 << (shift - 1)
            piece >>= shift
        return ring.centre(total, self.value_bits)

    def products(self, key: Integers, length: int) -> Iterator[tuple[slice, NDArray[np.int64]]]:
        """Yield a·key, piece by piece, exact modulo q."""
        public = Stream(self.seed)
        spectrum = np.fft.fft(key.astype(np.float64).view(np.complex128) * _TWIST)
        one_limb = self.modulus_bits <= 32 and self.sites <= _SITES_FOR_ONE_LIMB
        for start in range(0, length, PIECE):
            size = min(PIECE, length - start)
            padded = -(-size // DEGREE) * DEGREE
            if one_limb:
                product = _multiply(public.words(padded, np.uint32).view(np.int32), spectrum)
            else:
                limbs = public.words(2 * padded, np.uint32).view(np.int32) >> (32 - _LIMB_BITS)
                product = _multiply(limbs[padded:], spectrum) << _LIMB_BITS
                product += _multiply(limbs[:padded], spectrum)
            yield slice(start, start + size), product[:size]


def _multiply(blocks: NDArray[np.int32], spectrum: NDArray[np.complex128]) -> NDArray[np.int64]:
    real = blocks.astype(np.float64)
    folded = real.view(np.complex128).reshape(-1, DEGREE // 2)
    folded *= _TWIST
    np.fft.fft(folded, out=folded)
    folded *= spectrum
    np.fft.ifft(folded, norm="forward", out=folded)
    folded *= _UNTWIST
    exact = np.rint(real)
    real -= exact
    if max(real.max(), -real.min()) > _MOST_ROUNDING:
        raise RoundError("failed-check", "a ring product is too large for float64 to be exact")
    return exact.astype(np.int64)


def gaussian_tail(deviation: float) -> int:
    """Return the largest magnitude drawn. Less than 2^-128 of the distribution lies beyond."""
    return int(13.4 * deviation)


def discrete_gaussian(count: int, deviation: float, stream: Stream) -> NDArray[np.int8]:
    """Draw x with a chance proportional to exp(-x² / 2·deviation²), for a deviation under 9."""
    edges, decided = _tables(deviation)
    first = stream.words(count, np.uint16)
    values = decided.take(first)
    # The first 16 bits settle all but about one draw in a thousand.
    undecided = np.flatnonzero(values == _UNDECIDED)
    points = stream.words(undecided.size * _POINT.itemsize // 2, np.uint16).view(">u2")
    points[:: _POINT.itemsize // 2] = first[undecided]
    values[undecided] = edges.searchsorted(points.view(_POINT), "right") - gaussian_tail(deviation)
    return values


@cache
def _tables(deviation: float) -> tuple[NDArray[np.bytes_], NDArray[np.int8]]:
    most = gaussian_tail(deviation)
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

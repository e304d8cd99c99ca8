"""Ring-LWE masks that add up: a·s + e + Δ·m in Z_q[x]/(x^2048 + 1), with q a power of two.

In a block of 2,048 values, position 2j is the coefficient of x^j and position 2j + 1 that of
x^(j + 1024). A block is then 1,024 complex numbers, and one twisted FFT multiplies in the ring.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from flower_secure.crypto import discrete_gaussian, ring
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
        key = discrete_gaussian.sample(DEGREE, KEY_DEVIATION, secret)
        masked = ring.zeros(values.size, self.modulus_bits)
        for place, mask in self.products(key, values.size):
            piece = masked[place]
            piece[:] = values[place]
            piece <<= shift
            piece += discrete_gaussian.sample(piece.size, ERROR_DEVIATION, secret)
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

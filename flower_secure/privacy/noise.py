"""Gaussian noise and Poisson sampling from a cryptographic stream."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from flower_secure.crypto.stream import Stream
from flower_secure.errors import SettingError

# Small enough that the temporaries of a piece stay in the cache.
_PIECE = 1 << 14
# A noised value is rounded to this fraction of the noise's standard deviation.
NOISE_GRID = 2.0**-10


def gaussian(
    count: int, stream: Stream | None = None, dtype: DTypeLike = np.float64
) -> NDArray[np.floating[Any]]:
    """Draw standard normal noise.

    The Box-Muller transform runs in float64 whatever `dtype` is. Its radius takes 63 random
    bits, so the tail ends at 9.42: a pair of ideal draws lies beyond with chance 2^-64.

    The last bits of a float betray which draws are possible. Round a noised value to a
    public grid before it is released, as `add_noise` does.

    Parameters
    ----------
    count
        How many values to draw.
    stream
        The source of randomness. By default a fresh one, keyed by the operating system.
    dtype
        The floating-point type of the result.
    """
    stream = stream or Stream()
    noise = np.empty(count + count % 2, dtype)
    for start in range(0, count, _PIECE):
        first, second = noise[start : start + _PIECE].reshape(2, -1)
        words = stream.words(len(first), np.uint64) >> np.uint64(1)
        radius = np.sqrt(-2.0 * np.log((words.view(np.int64) + 0.5) * 2.0**-63))
        # The tangent of half the angle gives the cosine and the sine for the price of one.
        tangent = np.tan((stream.uniform(len(first)) - 0.5) * math.pi)
        square = tangent * tangent
        radius /= 1.0 + square
        np.multiply(radius, 1.0 - square, out=first)
        np.multiply(radius, 2.0 * tangent, out=second)
    return noise[:count]


def add_noise(
    values: NDArray[np.floating[Any]], deviation: float, stream: Stream | None = None
) -> NDArray[np.float64]:
    """Add Gaussian noise to a vector, and round the result to `NOISE_GRID` deviations.

    Rounding costs no privacy, and it discards the low bits that floating-point attacks read.

    Parameters
    ----------
    values
        The secret vector. It is not changed.
    deviation
        The standard deviation of the noise.
    stream
        The source of randomness. By default a fresh one, keyed by the operating system.
    """
    if not 0 < deviation < math.inf:
        raise SettingError("deviation", deviation, "a finite number above 0")
    cell = deviation * NOISE_GRID
    noised = gaussian(len(values), stream).astype(np.float64, copy=False)
    noised *= deviation
    noised += values
    noised /= cell
    np.rint(noised, out=noised)
    noised *= cell
    # Turns -0.0 into 0.0, which would tell on which side of zero the value fell.
    noised += 0.0
    return noised


def poisson_sample(count: int, rate: float, stream: Stream | None = None) -> NDArray[np.intp]:
    """Choose each of `count` items independently, and return the chosen indices in order.

    The chance is `rate` rounded down to a multiple of 2^-64, so never more than accounted for.
    """
    if not 0 < rate <= 1:
        raise SettingError("sample_rate", rate, "above 0 and at most 1")
    if rate == 1:
        return np.arange(count)
    words = (stream or Stream()).words(count, np.uint64)
    return np.flatnonzero(words < np.uint64(int(rate * 2.0**64)))

"""Shamir sharing of many seeds at once.

A seed is 17 elements of the field of 65,521, so it has over 256 bits, a share's elements fit
16-bit words, and all polynomials are evaluated by one exact matrix product.
"""

import hashlib
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from flower_secure.crypto.stream import Stream

PRIME = 65_521
SEED_ELEMENTS = 17
SEED_MATERIAL_BYTES = 4 * SEED_ELEMENTS

Elements = NDArray[np.uint16]


def seed_from(material: bytes) -> Elements:
    """Turn `SEED_MATERIAL_BYTES` random bytes into a seed."""
    return np.asarray(np.frombuffer(material, "<u4") % PRIME, np.uint16)


def stream_of(seed: Elements) -> Stream:
    """Expand a seed."""
    return Stream(hashlib.sha256(seed.tobytes()).digest())


def split(seeds: Elements, threshold: int, holders: int) -> Elements:
    """Share an array. Row i of the result goes to holder i, whose point is i + 1."""
    coefficients = np.empty((threshold, seeds.size))
    coefficients[0] = seeds.ravel()
    coefficients[1:] = _uniform((threshold - 1) * seeds.size).reshape(-1, seeds.size)
    # einsum, since a threaded BLAS costs more to wake than this product takes.
    shares = np.einsum("ht,ts->hs", _powers(holders, threshold), coefficients).astype(np.int64)
    return np.asarray(shares % PRIME, np.uint16).reshape(holders, *seeds.shape)


def combine(holders: Sequence[int], shares: Elements) -> Elements:
    """Rebuild an array from the rows that these holders were given."""
    weights = []
    for holder in holders:
        numerator = denominator = 1
        for other in holders:
            if other != holder:
                numerator = numerator * (other + 1) % PRIME
                denominator = denominator * (other - holder) % PRIME
        weights.append(numerator * pow(denominator, -1, PRIME) % PRIME)
    total = np.tensordot(np.array(weights, np.int64), shares.astype(np.int64), axes=1)
    return (total % PRIME).astype(np.uint16)


def _uniform(count: int) -> Elements:
    stream = Stream()
    kept = np.empty(0, np.uint16)
    while kept.size < count:
        words = stream.words(count - kept.size + 64, np.uint16)
        kept = np.concatenate([kept, words[words < PRIME]])
    return kept[:count]


@lru_cache(maxsize=8)
def _powers(holders: int, threshold: int) -> NDArray[np.float64]:
    powers = np.ones((holders, threshold), np.int64)
    for degree in range(1, threshold):
        powers[:, degree] = powers[:, degree - 1] * np.arange(1, holders + 1) % PRIME
    return powers.astype(np.float64)

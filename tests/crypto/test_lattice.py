from bisect import bisect_right
from decimal import Decimal, localcontext
from itertools import accumulate

import numpy as np
import pytest
from scipy import stats

from flower_secure.crypto import lattice, ring
from flower_secure.crypto.lattice import DEGREE, Lattice
from flower_secure.crypto.stream import Stream
from flower_secure.errors import RoundError

SEED = bytes(32)


def coefficients(block):
    return np.concatenate([block[0::2], block[1::2]])


def schoolbook(left, right):
    """Multiply modulo x^2048 + 1, and modulo 2^64 as int64 does."""
    full = np.append(np.convolve(coefficients(left), coefficients(right)), 0)
    return full[:DEGREE] - full[DEGREE:]


@pytest.mark.parametrize(("value_bits", "sites"), [(23, 5), (19, 2048), (39, 5), (30, 50_000)])
def test_the_fft_equals_schoolbook_multiplication(value_bits, sites):
    public = Lattice(SEED, value_bits, sites)
    key = np.random.default_rng(sites).normal(0, 4.5 * sites**0.5, DEGREE).astype(np.int64)
    one = np.eye(1, DEGREE, dtype=np.int64)[0]
    (_, blocks), (_, products) = (next(public.products(k, 2 * DEGREE)) for k in (one, key))
    assert len(np.unique(blocks % 2**public.modulus_bits >> public.modulus_bits - 4)) == 16
    for block, product in zip(blocks.reshape(2, -1), products.reshape(2, -1), strict=True):
        assert np.array_equal(coefficients(product), schoolbook(block, key))


def test_a_key_too_large_to_multiply_exactly_is_an_error():
    key = np.random.default_rng(0).integers(-3000, 3000, DEGREE)
    with pytest.raises(RoundError, match="exact"):
        next(Lattice(SEED, 23, 5).products(key * 4, ring.PIECE))


@pytest.mark.parametrize("value_bits", [7, 11, 23, 31, 39])
def test_the_summed_key_opens_the_sum(value_bits):
    public, rng, length = Lattice(SEED, value_bits, 5), np.random.default_rng(1), ring.PIECE + 77
    limit = (2 ** (value_bits - 1) - 1) // 5
    vectors = rng.integers(-limit, limit + 1, (5, length))
    vectors[:, :2] = limit, -limit
    hidden = [public.hide(vector) for vector in vectors]
    total = sum(masked for masked, _ in hidden)
    key_sum = sum(key.astype(int) for _, key in hidden)
    assert np.array_equal(public.reveal(total, key_sum), vectors.sum(0))


def test_a_hidden_vector_has_a_fresh_key_and_errors_of_the_stated_size():
    public, zeros = Lattice(SEED, 23, 5), np.zeros(ring.PIECE, np.int32)
    (masked, key), (_, other) = public.hide(zeros), public.hide(zeros)
    errors = (masked - next(public.products(key, zeros.size))[1].astype(np.uint32)).view(np.int32)
    assert errors.std() == pytest.approx(6.4, rel=0.03)
    assert key.std() == pytest.approx(4.5, rel=0.1)
    assert np.mean(key == other) < 0.15


@pytest.mark.parametrize("deviation", [lattice.KEY_DEVIATION, lattice.ERROR_DEVIATION])
def test_the_sampler_follows_the_distribution_into_its_tails(deviation):
    draws = lattice.discrete_gaussian(8_000_000, deviation, Stream(SEED))
    support, edge = np.arange(-127, 128), int(4.6 * deviation)
    chances = np.exp(-(support**2) / (2 * deviation**2))
    expected = np.bincount(support.clip(-edge, edge) + edge, chances / chances.sum()) * draws.size
    assert stats.chisquare(np.bincount(draws.clip(-edge, edge) + edge), expected).pvalue > 1e-3


class Scripted(Stream):
    """Gives the first 16 bits of each point, and then the same further bits to all."""

    def __init__(self, first, rest):
        self.first, self.rest = first, rest

    def words(self, count, dtype):
        first, self.first = self.first, None
        return np.full(count, self.rest, dtype) if first is None else first


@pytest.mark.parametrize("rest", [0, 0x5A5A, 0xC3C3, 0xFFFF])
@pytest.mark.parametrize("deviation", [lattice.KEY_DEVIATION, lattice.ERROR_DEVIATION])
def test_the_sampler_equals_a_search_of_the_whole_table(deviation, rest):
    most = lattice.gaussian_tail(deviation)
    with localcontext(prec=80):
        spread = 2 * Decimal(deviation) ** 2
        sums = list(accumulate((-x * x / spread).exp() for x in range(-most, most + 1)))
        edges = [round(part / sums[-1] * 2**128) for part in sums[:-1]]
    first = np.arange(1 << 16, dtype=np.uint16)
    points = [int.from_bytes(top.to_bytes(2) + rest.to_bytes(2) * 7) for top in first.tolist()]
    draws = lattice.discrete_gaussian(first.size, deviation, Scripted(first, rest))
    assert draws.tolist() == [bisect_right(edges, point) - most for point in points]


@pytest.mark.parametrize("sites", [2, 5, 1000])
def test_the_errors_room(sites):
    room = 2 ** (lattice.error_bits(sites) - 1) / (6.4 * sites**0.5)
    assert 2**29 * 2 * stats.norm.sf(room) < 2**-40

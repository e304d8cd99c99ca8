"""Each fast kernel beside a slow, obvious twin."""

import itertools

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from flower_secure.crypto import channel, ring, shamir
from flower_secure.crypto.stream import Stream
from flower_secure.errors import WireError
from flower_secure.protocol.values import (
    CHECK_COLUMNS,
    CHECK_PRIME,
    check_coefficients,
    linear_form,
)

LENGTHS = [0, 1, 7, 8, 2049, ring.PIECE + 3]


def keystream(seed, size):
    blocks = b"".join(counter.to_bytes(16) for counter in range(-(-size // 16)))
    return Cipher(algorithms.AES(seed), modes.ECB()).encryptor().update(blocks)[:size]


def test_the_stream_is_aes_256_of_a_counter():
    assert Stream(bytes(32)).words(16, np.uint8).tobytes().hex() == (
        "dc95c078a2408989ad48a21492842087"
    )
    stream, seed = Stream(b"s" * 32), b"s" * 32
    drawn = b"".join(stream.words(size, np.uint8).tobytes() for size in (5, 300_000, 11))
    assert drawn == keystream(seed, 300_016)


def test_streams_without_a_seed_differ():
    assert Stream().words(4, np.uint64).tolist() != Stream().words(4, np.uint64).tolist()


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32, np.uint64])
def test_masks_in_pieces_equal_whole_masks(dtype):
    length = 2 * ring.PIECE + 5
    words = np.arange(length).astype(dtype)
    masks = [np.frombuffer(keystream(bytes([n]) * 32, words.nbytes), dtype) for n in range(3)]
    expected = words + masks[0] - masks[1] + masks[2]
    ring.apply_masks(words, [(Stream(bytes([n]) * 32), n != 1) for n in range(3)])
    assert np.array_equal(words, expected)


@pytest.mark.parametrize("bits", range(2, 61))
def test_packing_equals_a_string_of_bits(bits):
    rng = np.random.default_rng(bits)
    for length in LENGTHS:
        values = ring.zeros(length, bits)
        values[:] = rng.integers(-(1 << bits - 1), 1 << bits - 1, length)
        packed = ring.pack(ring.as_words(values), bits)
        digits = (values.astype(np.int64)[:, None] >> np.arange(bits)) & 1
        naive = np.packbits(digits.ravel().astype(np.uint8), bitorder="little").tobytes()
        assert bytes(packed) == naive.ljust(ring.packed_bytes(length, bits), b"\0")
        total = ring.as_words(ring.zeros(length, bits))
        ring.add_packed(total, packed, bits)
        assert np.array_equal(ring.centre(total, bits), values)


@pytest.mark.parametrize("bits", [16, 32, 60])
@pytest.mark.parametrize("length", LENGTHS)
def test_the_linear_form_equals_a_plain_sum(bits, length):
    rng = np.random.default_rng(length)
    values, seed = ring.zeros(length, bits), rng.bytes(32)
    values[:] = rng.integers(-(1 << bits - 1), 1 << bits - 1, length)
    values[:CHECK_COLUMNS] = -(1 << bits - 1)
    rows, columns = (part.tolist() for part in check_coefficients(seed, length))
    naive = sum(
        value * rows[at // CHECK_COLUMNS] * columns[at % CHECK_COLUMNS]
        for at, value in enumerate(values.tolist())
    )
    assert linear_form(values, seed) == naive % CHECK_PRIME


def interpolate_at_zero(points):
    total = 0
    for x, y in points:
        for other, _ in points:
            if other != x:
                y = y * other * pow(other - x, -1, shamir.PRIME)
        total += y
    return total % shamir.PRIME


@pytest.mark.parametrize("threshold", [2, 3, 5])
def test_any_threshold_of_shares_gives_the_seeds_and_one_fewer_does_not(threshold):
    seeds = shamir.seed_from(np.random.default_rng(1).bytes(4 * 68)).reshape(4, -1)
    shares = shamir.split(seeds, threshold, 5)
    for holders in map(list, itertools.combinations(range(5), threshold)):
        assert np.array_equal(shamir.combine(holders, shares[holders]), seeds)
        assert interpolate_at_zero([(h + 1, int(shares[h, 2, 9])) for h in holders]) == seeds[2, 9]
        assert np.mean(shamir.combine(holders[1:], shares[holders[1:]]) == seeds) < 0.1


def test_pair_keys_agree_and_depend_on_the_context():
    left, right = channel.RunKey(1, b"l" * 32), channel.RunKey(2, b"r" * 32)
    to_left, to_right = right.seal_half(1, left.public), left.seal_half(2, right.public)
    assert (len(left.public), len(to_left)) == (1216, 1168)
    key = left.agree(2, right.public, to_left, b"one", 32)
    assert key == right.agree(1, left.public, to_right, b"one", 32)
    assert key != left.agree(2, right.public, to_left, b"two", 32)


@pytest.mark.parametrize(
    ("make", "seal"),
    [(lambda key: channel.RunKey(1, key), channel.seal), (channel.CardKey, channel.seal_to_card)],
    ids=["run", "card"],
)
def test_a_sealed_secret_opens_for_its_recipient_and_purpose_only(make, seal):
    mine, other = make(b"l" * 32), make(b"r" * 32)
    sealed = seal(b"secret", mine.public, b"info")
    assert mine.unseal(sealed, b"info") == b"secret"
    for key, info in ((other, b"info"), (mine, b"else")):
        with pytest.raises(WireError):
            key.unseal(sealed, info)

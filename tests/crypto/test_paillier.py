import itertools
import random
from pathlib import Path

import gmpy2
import phe
import pytest

from flower_secure.crypto import paillier, threshold
from flower_secure.crypto.paillier import PublicKey
from flower_secure.errors import RoundError
from tests.stored_keys import SHORT_KEY_BITS


@pytest.fixture
def dealt():
    return threshold.deal(2048, 5, 3)


def open_with(key, shares, ciphertexts):
    parts = {share.holder: threshold.decrypt_partly(key, share, ciphertexts) for share in shares}
    return threshold.decrypt(key, ciphertexts, threshold.combine_parts(key, parts))


def test_known_answer():
    assert paillier.encrypt(PublicKey(126869, base=74384), [10100], [1]) == [935906717]


def test_the_table_equals_plain_exponentiation_at_every_window(dealt):
    key, rng = dealt[0].public, random.Random(0)
    modulus = key.modulus
    for count in (1, 20, 300):
        plaintexts = [rng.randrange(modulus) for _ in range(count)]
        exponents = [2**1024 - 1, *(rng.getrandbits(1024) for _ in range(count - 1))]
        fast = paillier.encrypt(key, plaintexts, exponents)
        for plaintext, exponent, ciphertext in list(zip(plaintexts, exponents, fast, strict=True))[
            :3
        ]:
            noise = gmpy2.powmod(key.base, exponent * modulus, modulus**2)
            assert ciphertext == (1 + plaintext * modulus) * noise % modulus**2


def test_exponents_have_half_the_bits_of_the_modulus(dealt):
    assert max(exponent.bit_length() for exponent in dealt[0].public.draw_exponents(64)) == 1024


def test_phe_decrypts_our_ciphertexts(dealt):
    key = dealt[0].public
    lines = Path(__file__).parents[1].joinpath("safe_primes.txt").read_text().splitlines()
    private = phe.PaillierPrivateKey(key.to_phe(), int(lines[1], 16), int(lines[2], 16))
    plaintexts = [0, 1, 10100, key.modulus - 1]
    ciphertexts = paillier.encrypt(key, plaintexts, key.draw_exponents(4))
    assert [private.raw_decrypt(int(value)) for value in ciphertexts] == plaintexts


@pytest.mark.parametrize("wrong", range(5))
def test_the_dealer_lets_out_no_key_with_a_wrong_share(monkeypatch, wrong):
    share = threshold.KeyShare
    monkeypatch.setattr(threshold, "KeyShare", lambda at, value: share(at, value + (at == wrong)))
    with pytest.raises(RoundError, match="that phe encrypted"):
        threshold.deal(SHORT_KEY_BITS, 5, 3)


def test_the_dealer_notices_a_wrong_plaintext(monkeypatch):
    monkeypatch.setattr(threshold, "decrypt", lambda *_: [0])
    with pytest.raises(RoundError, match="that phe encrypted"):
        threshold.deal(SHORT_KEY_BITS, 5, 3)


def test_any_three_holders_open_a_sum_of_phes_ciphertexts(dealt):
    key, shares = dealt
    theirs = [[key.public.to_phe().raw_encrypt(value)] for value in (40, 2**2000)]
    total = paillier.add(key.public, theirs)
    for group in itertools.combinations(shares, 3):
        assert open_with(key, group, total) == [40 + 2**2000]


def test_too_few_holders_or_a_wrong_share_is_an_error(dealt):
    key, shares = dealt
    ciphertexts = paillier.encrypt(key.public, [5], key.public.draw_exponents(1))
    wrong = threshold.KeyShare(2, shares[2].value + 1)
    for group in (shares[:2], [*shares[:2], wrong]):
        with pytest.raises(RoundError, match="wrong-decryption"):
            open_with(key, group, ciphertexts)


def test_threads_keep_the_order(dealt):
    key, shares = dealt
    plaintexts = list(range(37))
    ciphertexts = paillier.encrypt(key.public, plaintexts, key.public.draw_exponents(37))
    assert open_with(key, shares[1:4], ciphertexts) == plaintexts


@pytest.mark.parametrize("bits", [11, 32, 60])
def test_slots_equal_shifts(bits):
    rng, slots = random.Random(bits), 2047 // bits
    values = [rng.getrandbits(bits) for _ in range(slots - 2)] + [0] * 5
    packed = paillier.pack_slots(values, bits, slots)
    assert packed == [sum(value << bits * at for at, value in enumerate(values)), 0]
    assert paillier.unpack_slots(packed, bits, slots)[: len(values)] == values


@pytest.mark.fresh_primes
def test_safe_primes():
    prime = threshold.safe_prime(256)
    assert prime >> 254 == 3
    assert gmpy2.is_prime(prime)
    assert gmpy2.is_prime(prime // 2)


def test_a_share_does_not_print(dealt):
    assert str(dealt[1][0].value)[:20] not in repr(dealt[1][0])

"""Threshold decryption of Paillier ciphertexts, by Shoup's threshold RSA modulo N.

Modulo N a ciphertext c is r^N. The holders share d = 1/N mod p'q', so t of them can compute
w = r^(4Δ²) with Δ = n!, and then c^(4Δ²) / w^N = 1 + 4Δ²mN mod N².
"""

import math
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import TypeVar

import gmpy2
import numpy as np
from gmpy2 import mpz

from flower_secure.crypto.paillier import PublicKey
from flower_secure.errors import RoundError

_SIEVE_LIMIT = 1 << 19
_SIEVE_WINDOW = 1 << 19

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

# A thread starts in a small part of the time that one exponentiation takes.
_LEAST_SHARE = 2


@dataclass(frozen=True)
class ThresholdKey:
    """A public key whose secret is shared among `holders`, any `threshold` of whom decrypt."""

    public: PublicKey
    holders: int
    threshold: int

    @property
    def delta(self) -> int:
        """Δ = n!, which makes every Lagrange coefficient an integer."""
        return math.factorial(self.holders)


@dataclass(frozen=True)
class KeyShare:
    """One holder's secret. Holders count from 0, and holder i has the point i + 1."""

    holder: int
    value: int = field(repr=False)


def deal(key_bits: int, holders: int, threshold: int) -> tuple[ThresholdKey, list[KeyShare]]:
    """Make a key, split it and try the shares. The factors do not outlive this call."""
    first = second = safe_prime(key_bits // 2)
    while second == first:
        second = safe_prime(key_bits // 2)
    modulus, order = first * second, (first // 2) * (second // 2)
    coefficients = [pow(modulus, -1, order)]
    coefficients += [secrets.randbelow(order) for _ in range(threshold - 1)]
    shares = []
    for holder in range(holders):
        value = sum(term * (holder + 1) ** degree for degree, term in enumerate(coefficients))
        shares.append(KeyShare(holder, value % order))
    base = -(secrets.randbelow(modulus) ** 2) % modulus
    key = ThresholdKey(PublicKey(modulus, base), holders, threshold)
    _try_shares(key, shares)
    return key, shares


def _try_shares(key: ThresholdKey, shares: Sequence[KeyShare]) -> None:
    """Raise RoundError unless each share helps open a sum that `phe` encrypted and added.

    Only the dealer does this: a holder that decrypted a test would decrypt whatever was called one.
    """
    theirs = key.public.to_phe()
    first, second = (secrets.randbelow(theirs.max_int // 2) for _ in range(2))
    total = [mpz((theirs.encrypt(first) + theirs.encrypt(second)).ciphertext(be_secure=False))]
    parts = [(share.holder, decrypt_partly(key, share, total)) for share in shares]
    for start in range(0, key.holders, key.threshold):
        group = dict((parts * 2)[start : start + key.threshold])
        with suppress(RoundError):
            if decrypt(key, total, combine_parts(key, group)) == [first + second]:
                continue
        raise RoundError("wrong-decryption", "the new shares do not open a sum that phe encrypted")


def decrypt_partly(key: ThresholdKey, share: KeyShare, ciphertexts: Sequence[mpz]) -> list[mpz]:
    """Compute one holder's part. It needs the ciphertexts only modulo N."""
    modulus, exponent = mpz(key.public.modulus), mpz(2 * key.delta * share.value)
    return parallel_map(
        lambda value: gmpy2.powmod_sec(value % modulus, exponent, modulus), ciphertexts
    )


def combine_parts(key: ThresholdKey, parts: Mapping[int, Sequence[mpz]]) -> list[mpz]:
    """Compute w for each ciphertext from the parts of `threshold` holders."""
    modulus = mpz(key.public.modulus)
    holders = sorted(parts)[: key.threshold]
    weights = []
    for holder in holders:
        others = [other for other in holders if other != holder]
        numerator = 2 * key.delta * math.prod(other + 1 for other in others)
        weights.append(numerator // math.prod(other - holder for other in others))

    def root(values: Sequence[mpz]) -> mpz:
        product = mpz(1)
        for value, weight in zip(values, weights, strict=True):
            product = product * gmpy2.powmod(value, weight, modulus) % modulus
        return product

    try:
        return parallel_map(root, list(zip(*(parts[holder] for holder in holders), strict=True)))
    except ValueError:
        raise _wrong_decryption() from None


def decrypt(key: ThresholdKey, ciphertexts: Sequence[mpz], roots: Sequence[mpz]) -> list[int]:
    """Recover the plaintexts. It needs no secret, and it raises unless every w is right."""
    modulus = mpz(key.public.modulus)
    square, scale = modulus**2, mpz(4 * key.delta**2)
    unscale = gmpy2.invert(scale, modulus)

    def plaintext(pair: tuple[mpz, mpz]) -> int:
        ciphertext, root = pair
        lifted = gmpy2.powmod(ciphertext, scale, square) * gmpy2.powmod(root, -modulus, square)
        scaled, remainder = divmod(lifted % square, modulus)
        if remainder != 1:
            raise _wrong_decryption()
        return int(scaled * unscale % modulus)

    try:
        return parallel_map(plaintext, list(zip(ciphertexts, roots, strict=True)))
    except ValueError:
        raise _wrong_decryption() from None


def _wrong_decryption() -> RoundError:
    return RoundError("wrong-decryption", "the key holders' parts do not open the ciphertext")


def safe_prime(bits: int) -> int:
    """Draw p = 2q + 1 with q prime. The top two bits are set, so a product of two has 2·bits."""
    while True:
        start = secrets.randbits(bits - 1) | (3 << (bits - 3)) | 1
        for offset in _sieve(start):
            half = gmpy2.mpz(start + 2 * offset)
            prime = 2 * half + 1
            # With q prime, this Fermat test proves p prime (Pocklington).
            if gmpy2.powmod_sec(2, 2 * half, prime) == 1 and gmpy2.is_prime(half, 40):
                if prime.bit_length() == bits:
                    return int(prime)
                break


def _sieve(start: int) -> list[int]:
    """List the offsets i for which neither q = start + 2i nor 2q + 1 has a small factor."""
    alive = np.ones(_SIEVE_WINDOW, bool)
    base = gmpy2.mpz(start)
    for prime in _odd_primes():
        residue, half = int(base % prime), (prime + 1) // 2
        alive[-residue * half % prime :: prime] = False
        alive[-(residue + half) * half % prime :: prime] = False
    offsets: list[int] = np.flatnonzero(alive).tolist()
    return offsets


@cache
def _odd_primes() -> list[int]:
    alive = np.ones(_SIEVE_LIMIT, bool)
    for number in range(2, int(_SIEVE_LIMIT**0.5) + 1):
        alive[number * number :: number] = False
    primes: list[int] = (np.flatnonzero(alive[3:]) + 3).tolist()
    return primes


def parallel_map(work: Callable[[Item], Outcome], items: Sequence[Item]) -> list[Outcome]:
    """Map over the cores. It pays for long gmpy2 calls, which release the interpreter's lock."""
    workers = min(os.cpu_count() or 1, len(items) // _LEAST_SHARE)
    if workers < 2:
        return [work(item) for item in items]

    def run(part: Sequence[Item]) -> list[Outcome]:
        with gmpy2.context(allow_release_gil=True):
            return [work(item) for item in part]

    size = -(-len(items) // workers)
    with ThreadPoolExecutor(workers) as pool:
        parts = pool.map(run, [items[start : start + size] for start in range(0, len(items), size)])
        return [outcome for part in parts for outcome in part]

"""Keys for timing only, and what a real key costs to make.

The search for safe primes takes minutes at 4096 bits. Encrypting and opening cost the same under
ordinary primes of the same size, but the threshold scheme's proof needs safe ones: these keys
protect generated numbers only, and are never stored.
"""

import secrets
from functools import cache
from statistics import fmean

import gmpy2

from flower_secure.crypto import threshold
from flower_secure.crypto.paillier import PublicKey
from flower_secure.crypto.threshold import KeyShare, ThresholdKey
from flower_secure.simulations.overhead.cost import timed


@cache
def ordinary_primes(key_bits: int) -> tuple[int, int]:
    """Return two primes whose product has this many bits."""
    bits = key_bits // 2
    starts = (secrets.randbits(bits - 3) | (3 << (bits - 2)) for _ in range(2))
    first, second = (int(gmpy2.next_prime(start)) for start in starts)
    return first, second


@cache
def timing_key(key_bits: int, holders: int, needed: int) -> tuple[ThresholdKey, list[KeyShare]]:
    """Deal a key like `threshold.deal`, from ordinary primes."""
    first, second = ordinary_primes(key_bits)
    modulus, order = first * second, (first // 2) * (second // 2)
    terms = [secrets.randbelow(order) for _ in range(needed - 1)] + [pow(modulus, -1, order)]
    shares = []
    for holder in range(holders):
        value = 0
        for term in terms:
            value = value * (holder + 1) + term
        shares.append(KeyShare(holder, value % order))
    # A fixed base lets the keys of one size share their table of powers.
    base = -pow(3, modulus // 2 * 2, modulus) % modulus
    return ThresholdKey(PublicKey(modulus, base), holders, needed), shares


def dealing_seconds(key_bits: int, draws: int) -> float:
    """Return the mean time to deal a real key. One draw can take several times another."""
    return fmean(timed(lambda: threshold.deal(key_bits, 5, 3))[1] for _ in range(draws))


def dealing_effort(key_bits: int) -> float:
    """Return what that time is proportional to: one number in about bits² is a safe prime."""
    prime = ordinary_primes(key_bits)[0]
    return key_bits**2 * timed(lambda: gmpy2.powmod_sec(2, prime - 1, prime), repeats=5)[1]

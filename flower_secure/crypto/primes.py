"""Safe primes: p = 2q + 1 with q prime."""

import secrets
from functools import cache

import gmpy2
import numpy as np

_SIEVE_LIMIT = 1 << 19
_WINDOW = 1 << 19


def safe_prime(bits: int) -> int:
    """Draw a safe prime whose top two bits are set, so that a product of two has 2·bits."""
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
    alive = np.ones(_WINDOW, bool)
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

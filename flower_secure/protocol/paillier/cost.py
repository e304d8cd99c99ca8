"""How long a round of packed Paillier takes, from one exponentiation timed on this machine."""

import os
import secrets
import time

import gmpy2

# A ciphertext's cost in exponentiations modulo N: to encrypt it, and then, spread over the cores,
# for a holder's part and for the coordinator's.
_ENCRYPT, _OPEN = 0.15, 4.5


def packed_seconds(values: int, key_bits: int) -> float:
    """Estimate a round in which each party has a machine of its own."""
    number = gmpy2.mpz(secrets.randbits(key_bits)).bit_set(0).bit_set(key_bits - 1)
    started = time.thread_time()
    gmpy2.powmod_sec(number - 2, number, number)
    each = (time.thread_time() - started) * (_ENCRYPT + _OPEN / (os.cpu_count() or 1))
    return each * values / ((key_bits - 1) // 32)

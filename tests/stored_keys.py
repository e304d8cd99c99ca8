"""Paillier keys that cost a test little: from stored primes, and short where size is no matter."""

import itertools
from pathlib import Path

from flower_secure.crypto import threshold
from flower_secure.protocol import paillier

# It protects nothing, and is twenty times quicker. No test of a size's refusal uses this one.
SHORT_KEY_BITS = 640


def _read(name):
    lines = Path(__file__).with_name(name).read_text().splitlines()[1:]
    return [int(line, 16) for line in lines]


_FULL, _SHORT = _read("safe_primes.txt"), _read("short_safe_primes.txt")
_SEARCH = threshold.safe_prime


def use_stored_primes(patch):
    """Spare whatever deals a key in this process the search for primes."""
    full, short = itertools.cycle(_FULL), itertools.cycle(_SHORT)
    patch.setattr(
        threshold, "safe_prime", lambda bits: next(short if 2 * bits == SHORT_KEY_BITS else full)
    )


def search_in_earnest(patch):
    patch.setattr(threshold, "safe_prime", _SEARCH)


def allow_short_keys(patch):
    """Let the protocol take one more size, in this process only."""
    sizes = (*paillier.KEY_SIZES, SHORT_KEY_BITS)
    patch.setattr(paillier, "KEY_SIZES", sizes)

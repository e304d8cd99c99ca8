"""What a site adds to a sum, or what a sum opens to, and the check value that goes with it."""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flower_secure.crypto import channel, checksum, wide
from flower_secure.crypto.ring import Integers
from flower_secure.crypto.stream import Stream
from flower_secure.errors import RoundError
from flower_secure.protocol.messages import Plan

_BLIND_BITS = 128


@dataclass(frozen=True, repr=False)
class Values:
    """The plan's `length` words, and its wide numbers. A protocol opens only their totals."""

    words: Integers
    wide: Sequence[int] = ()

    @property
    def digest(self) -> bytes:
        """A hash of an opened sum."""
        digest = hashlib.sha256(self.words.astype("<i8").tobytes())
        digest.update(wide.pack(wide.join(self.wide), len(self.wide)))
        return digest.digest()


def with_check(plan: Plan, values: Values) -> Values:
    """Append a site's check value, as one more wide number."""
    # Unblinded, the sum would show how often the sites' own check values wrap the prime.
    blind = checksum.PRIME * secrets.randbits(_BLIND_BITS)
    return Values(values.words, [*values.wide, _linear_form(plan, values) + blind])


def checked(plan: Plan, opened: Values) -> Values:
    """Return an opened sum without its check value, or raise unless the two match."""
    total = Values(opened.words, opened.wide[:-1])
    if opened.wide[-1] % checksum.PRIME != _linear_form(plan, total):
        raise RoundError("failed-check", "the opened sum does not match its check value")
    return total


def _linear_form(plan: Plan, values: Values) -> int:
    seed = channel.derive(plan.digest, channel.label("check"), 64)
    factors = Stream(seed[32:]).words(len(values.wide), np.uint64).tolist()
    of_wide: int = sum(factor * x for factor, x in zip(factors, values.wide, strict=True))
    return (checksum.linear_form(values.words, seed[:32]) + of_wide) % checksum.PRIME

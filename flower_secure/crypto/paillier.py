"""Standard Paillier encryption (g = N + 1), packed, with a fixed base for the randomness.

A ciphertext is (1 + mN)·(h^N)^a mod N², where a has half as many bits as N (Damgård, Jurik
and Nielsen 2010).
"""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import gmpy2
import phe
from gmpy2 import mpz

from flower_secure.errors import WireError

_WINDOWS = range(1, 11)


@dataclass(frozen=True)
class PublicKey:
    """The modulus N, and the base h of all randomness."""

    modulus: int
    base: int

    @property
    def size(self) -> int:
        """Bytes of a number modulo N. A ciphertext has twice as many."""
        return (self.modulus.bit_length() + 7) // 8

    def to_phe(self) -> phe.PaillierPublicKey:
        """Return the same key as the `phe` package's type."""
        return phe.PaillierPublicKey(self.modulus)

    def slots(self, bits: int) -> int:
        """Return how many values of this width one plaintext holds."""
        return (self.modulus.bit_length() - 1) // bits

    def draw_exponents(self, count: int) -> list[int]:
        """Draw the secret exponents a."""
        return [secrets.randbits(self.modulus.bit_length() // 2) for _ in range(count)]


def encrypt(key: PublicKey, plaintexts: Sequence[int], exponents: Sequence[int]) -> list[mpz]:
    """Encrypt, with a fresh exponent from `draw_exponents` for each plaintext."""
    table = _table(key)
    table.prepare(len(plaintexts))
    return [table.encrypt(*pair) for pair in zip(plaintexts, exponents, strict=True)]


def add(key: PublicKey, vectors: Iterable[Sequence[mpz]]) -> list[mpz]:
    """Add encrypted vectors, one at a time."""
    square = mpz(key.modulus) ** 2
    remaining = iter(vectors)
    total = list(next(remaining))
    for vector in remaining:
        total = [left * right % square for left, right in zip(total, vector, strict=True)]
    return total


def add_twice(key: PublicKey, vectors: Sequence[Sequence[mpz]]) -> list[mpz]:
    """Do as `add`, and raise WireError unless `phe`, which shares none of our code, agrees."""
    total, theirs = add(key, vectors), key.to_phe()
    for ours, *column in zip(total, *vectors, strict=True):
        first, *others = (phe.EncryptedNumber(theirs, int(value)) for value in column)
        if sum(others, first).ciphertext(be_secure=False) != ours:
            raise WireError("phe adds the ciphertexts to another sum than flower-secure does")
    return total


def pack_slots(values: Sequence[int], bits: int, slots: int) -> list[int]:
    """Put values in [0, 2^bits) side by side, `slots` to a plaintext."""
    plaintexts = []
    for start in range(0, len(values), slots):
        plaintexts.append(int(gmpy2.pack(list(values[start : start + slots]), bits)))
    return plaintexts


def unpack_slots(plaintexts: Iterable[int], bits: int, slots: int) -> list[int]:
    """Undo `pack_slots`. The last plaintext's unused slots come back as zeros."""
    values: list[int] = []
    for plaintext in plaintexts:
        # A marker above the last slot keeps the leading zeros.
        values += map(int, gmpy2.unpack(mpz(plaintext).bit_set(bits * slots), bits)[:slots])
    return values


def to_bytes(numbers: Iterable[int | mpz], size: int) -> bytes:
    """Write numbers at a fixed width."""
    return b"".join(number.to_bytes(size, "big") for number in numbers)


def from_bytes(data: bytes | memoryview, size: int) -> list[mpz]:
    """Undo `to_bytes`."""
    if len(data) % size:
        raise WireError(f"{len(data)} bytes are not a whole number of {size}-byte numbers")
    return [mpz.from_bytes(bytes(data[at : at + size]), "big") for at in range(0, len(data), size)]


class _PowerTable:
    """Powers of h^N, one row for each window of the exponent.

    A power is stored as (t, u) with t < N and the value t·(1 + uN) mod N². Multiplying by it
    then takes a half-size product and an addition, since the u of a product is the sum of theirs.
    """

    def __init__(self, key: PublicKey) -> None:
        self._modulus = mpz(key.modulus)
        self._square = self._modulus**2
        self._base = gmpy2.powmod(key.base, self._modulus, self._square)
        self._exponent_bits = key.modulus.bit_length() // 2
        self._uses = 0
        self._rows: tuple[int, list[list[tuple[mpz, mpz]]]] = (0, [])

    def prepare(self, count: int) -> None:
        """Widen the windows when all the encryptions so far would have paid for it."""
        self._uses += count
        # An entry costs about as much to make as three cost to use.
        best = min(_WINDOWS, key=lambda window: (3 * 2**window + self._uses) / window)
        if best > self._rows[0]:
            self._rows = (best, self._build(best))

    def encrypt(self, plaintext: int, exponent: int) -> mpz:
        window, rows = self._rows
        square, mask = self._square, (1 << window) - 1
        product, lift = mpz(1), mpz(plaintext)
        for row in rows:
            low, high = row[exponent & mask]
            exponent >>= window
            product = product * low % square
            lift += high
        return (product + product * lift % self._modulus * self._modulus) % square

    def _build(self, window: int) -> list[list[tuple[mpz, mpz]]]:
        modulus = self._modulus
        carry, step = divmod(self._base, modulus)
        step_inverse = gmpy2.invert(step, modulus)
        step_lift = carry * step_inverse % modulus
        rows = []
        for _ in range(-(-self._exponent_bits // window)):
            low, inverse, lift = mpz(1), mpz(1), mpz(0)
            row = []
            for _ in range(1 << window):
                row.append((low, lift))
                carry, low = divmod(low * step, modulus)
                inverse = inverse * step_inverse % modulus
                lift = (lift + step_lift + carry * inverse) % modulus
            rows.append(row)
            step, step_inverse, step_lift = low, inverse, lift
        return rows


_table = lru_cache(maxsize=2)(_PowerTable)

"""Zero-knowledge proofs about a whole vector of ciphertexts, all modulo N.

Each first folds the vector into one number, with 128-bit exponents that a hash of it chooses.
"""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

import gmpy2
import numpy as np
from gmpy2 import mpz

from flower_secure.crypto import channel, paillier
from flower_secure.crypto.paillier import PublicKey
from flower_secure.crypto.stream import Stream
from flower_secure.crypto.threshold import KeyShare, ThresholdKey, parallel_map
from flower_secure.errors import WireError

_WEIGHT_BYTES = 16
_CHALLENGE_BYTES = 32


def prove_plaintexts(
    key: PublicKey, ciphertexts: Sequence[mpz], exponents: Sequence[int], context: bytes
) -> bytes:
    """Prove knowledge of each r with r^N = c mod N, which is to know the plaintexts.

    It is Guillou and Quisquater's proof for the folded ciphertext.
    """
    modulus = mpz(key.modulus)
    statement = _hash("plaintexts", key, context, ciphertexts)
    weights = _weights(statement, len(ciphertexts))
    folded = sum(weight * exponent for weight, exponent in zip(weights, exponents, strict=True))
    root, blind = gmpy2.powmod_sec(key.base, folded, modulus), secrets.randbelow(key.modulus)
    challenge = _hash("challenge", key, statement, [gmpy2.powmod_sec(blind, modulus, modulus)])
    response = blind * gmpy2.powmod_sec(root, int.from_bytes(challenge), modulus) % modulus
    return challenge + paillier.to_bytes([response], key.size)


def plaintext_proof_bytes(key: PublicKey) -> int:
    """Return the size of what `prove_plaintexts` returns."""
    return _CHALLENGE_BYTES + key.size


def check_plaintexts(
    key: PublicKey, ciphertexts: Sequence[mpz], proof: bytes, context: bytes
) -> None:
    """Raise WireError unless the proof was made for these ciphertexts, in this context."""
    modulus = mpz(key.modulus)
    challenge, response = _split(proof, plaintext_proof_bytes(key))
    statement = _hash("plaintexts", key, context, ciphertexts)
    folded = _fold(ciphertexts, _weights(statement, len(ciphertexts)), modulus)
    commitment = _quotient(response, modulus, folded, challenge, modulus)
    if _hash("challenge", key, statement, [commitment]) != challenge:
        raise WireError("the proof of plaintext knowledge is wrong")


@dataclass(frozen=True)
class Verifiers:
    """A random square v, and v to the power of each holder's share (Shoup 2000)."""

    base: int
    powers: tuple[int, ...]

    @classmethod
    def of(cls, key: ThresholdKey, shares: Sequence[KeyShare]) -> "Verifiers":
        """Make them, when the key is dealt."""
        modulus = key.public.modulus
        base = secrets.randbelow(modulus) ** 2 % modulus
        return cls(base, tuple(int(gmpy2.powmod_sec(base, s.value, modulus)) for s in shares))


def prove_part(
    key: ThresholdKey,
    verifiers: Verifiers,
    share: KeyShare,
    residues: Sequence[mpz],
    part: Sequence[mpz],
) -> bytes:
    """Prove that a partial decryption used the holder's own share (Chaum and Pedersen)."""
    modulus = mpz(key.public.modulus)
    statement, base, _ = _part_statement(key, verifiers, share.holder, residues, part)
    blind = secrets.randbits(8 * _part_response_bytes(key) - 1)
    commitments = [gmpy2.powmod_sec(value, blind, modulus) for value in (verifiers.base, base)]
    challenge = _hash("challenge", key.public, statement, commitments)
    response = blind + int.from_bytes(challenge) * share.value
    return challenge + response.to_bytes(_part_response_bytes(key))


def check_part(
    key: ThresholdKey,
    verifiers: Verifiers,
    holder: int,
    residues: Sequence[mpz],
    part: Sequence[mpz],
    proof: bytes,
) -> None:
    """Raise WireError unless the part is this holder's, for these ciphertexts."""
    modulus = mpz(key.public.modulus)
    challenge, response = _split(proof, _CHALLENGE_BYTES + _part_response_bytes(key))
    statement, base, weights = _part_statement(key, verifiers, holder, residues, part)
    commitments = [
        _quotient(verifiers.base, response, verifiers.powers[holder], challenge, modulus),
        _quotient(base, response, _fold(part, weights, modulus) ** 2, challenge, modulus),
    ]
    if _hash("challenge", key.public, statement, commitments) != challenge:
        raise WireError("the proof of the partial decryption is wrong")


def _part_statement(
    key: ThresholdKey,
    verifiers: Verifiers,
    holder: int,
    residues: Sequence[mpz],
    part: Sequence[mpz],
) -> tuple[bytes, mpz, list[int]]:
    modulus = mpz(key.public.modulus)
    numbers = [verifiers.base, verifiers.powers[holder], *residues, *part]
    statement = _hash("part", key.public, holder.to_bytes(2), numbers)
    weights = _weights(statement, len(residues))
    base = gmpy2.powmod(_fold(residues, weights, modulus), 4 * key.delta, modulus)
    return statement, base, weights


def _part_response_bytes(key: ThresholdKey) -> int:
    # The blind exceeds challenge × share by a further challenge's length, and so hides it.
    return key.public.size + 2 * _CHALLENGE_BYTES


def _hash(purpose: str, key: PublicKey, context: bytes, numbers: Sequence[int | mpz]) -> bytes:
    written = paillier.to_bytes([key.modulus, key.base, *numbers], 2 * key.size)
    return hashlib.sha256(channel.label(f"proof/{purpose}", context, written)).digest()


def _weights(statement: bytes, count: int) -> list[int]:
    drawn = Stream(statement).words(count * _WEIGHT_BYTES, np.uint8).tobytes()
    return [int(weight) for weight in paillier.from_bytes(drawn, _WEIGHT_BYTES)]


def _fold(values: Sequence[mpz], weights: Sequence[int], modulus: mpz) -> mpz:
    pairs = list(zip(values, weights, strict=True))
    product = mpz(1)
    for power in parallel_map(lambda pair: gmpy2.powmod(*pair, modulus), pairs):
        product = product * power % modulus
    return product


def _split(proof: bytes, size: int) -> tuple[bytes, int]:
    if len(proof) != size:
        raise WireError("a proof has the wrong length")
    return proof[:_CHALLENGE_BYTES], int.from_bytes(proof[_CHALLENGE_BYTES:])


def _quotient(base: int, power: int, divisor: int, challenge: bytes, modulus: mpz) -> mpz:
    """Return base^power / divisor^challenge."""
    if gmpy2.gcd(base * divisor, modulus) != 1:
        raise WireError("a proof holds a number that has no inverse")
    lower = gmpy2.powmod(divisor, -int.from_bytes(challenge), modulus)
    return gmpy2.powmod(base, power, modulus) * lower % modulus

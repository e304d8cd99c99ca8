"""A round's cryptography alone, timed without the engine. It works at any key size."""

import secrets
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from flower_secure.crypto import paillier, ring, shamir, threshold
from flower_secure.crypto.lattice import Lattice
from flower_secure.crypto.stream import SEED_BYTES, Stream
from flower_secure.errors import RoundError
from flower_secure.simulations.overhead.cost import LATTICE, SECRET_SHARE, Cost, timed
from flower_secure.simulations.overhead.keys import timing_key
from flower_secure.simulations.overhead.shape import Shape

_SAMPLE_VALUES, _SAMPLE_PARTS, _SAMPLE_SEEDS = 1 << 18, 18, 4
_REPEATS = 3


@dataclass(frozen=True)
class _Rates:
    """Seconds for each value or ciphertext."""

    protect: float
    add: float
    open: float
    part: float = 0.0


def crypto_cost(shape: Shape, sampled: bool) -> Cost:
    """Time each step once for one party. If `sampled`, time a short vector and scale it."""
    setup = shape.setup
    values = _SAMPLE_VALUES if sampled else shape.width
    site = coordinator = 0.0
    if setup.method == SECRET_SHARE:
        mask, rates = _masking(shape.wire_bits, values)
        site += shape.width * (rates.protect + mask * (shape.graph[0] + 1))
        site += _seed_sharing(*shape.graph)
        each = rates.add + mask * (shape.lost_neighbours + 1)
        return shape.cost(site, shape.width * (rates.open + setup.survivors * each))
    if setup.method == LATTICE:
        rates = _lattice(shape.value_bits, setup.sites, values)
        site += shape.width * rates.protect
        coordinator += shape.width * (setup.survivors * rates.add + rates.open)
    holders, needed = shape.committee
    count = max(1, _SAMPLE_PARTS // needed) if sampled else shape.ciphertexts
    rates = _paillier(setup.key_bits, holders, needed, count)
    adding = (setup.survivors - 1) * rates.add
    site += shape.ciphertexts * (rates.protect + rates.part + (adding if shape.pinned else 0))
    return shape.cost(site, coordinator + shape.ciphertexts * (adding + rates.open))


@cache
def _masking(bits: int, values: int) -> tuple[float, _Rates]:
    """Return the rate of one mask, and those of the steps around it."""
    words = ring.as_words(ring.zeros(values, bits))
    _, mask = timed(lambda: ring.apply_masks(words, [(Stream(), True)]), _REPEATS)
    packed, pack = timed(lambda: ring.pack(words, bits), _REPEATS)
    total = words.copy()
    _, add = timed(lambda: ring.add_packed(total, packed, bits), _REPEATS)
    _, centre = timed(lambda: ring.centre(total, bits), _REPEATS)
    return mask / values, _Rates(pack / values, add / values, centre / values)


@cache
def _seed_sharing(neighbours: int, needed: int) -> float:
    seeds = np.zeros((min(neighbours + 1, _SAMPLE_SEEDS), shamir.SEED_ELEMENTS), np.uint16)
    _, seconds = timed(lambda: shamir.split(seeds, needed, neighbours), _REPEATS)
    return seconds * (neighbours + 1) / len(seeds)


@cache
def _lattice(value_bits: int, sites: int, values: int) -> _Rates:
    lattice = Lattice(secrets.token_bytes(SEED_BYTES), value_bits, sites)
    (masked, key), hide = timed(lambda: lattice.hide(ring.zeros(values, value_bits)), _REPEATS)
    _, reveal = timed(lambda: lattice.reveal(masked.copy(), key), _REPEATS)
    _, packing = _masking(lattice.modulus_bits, values)
    return _Rates(hide / values + packing.protect, packing.add, reveal / values)


@cache
def _paillier(key_bits: int, holders: int, needed: int, count: int) -> _Rates:
    key, shares = timing_key(key_bits, holders, needed)
    public = key.public
    plaintexts = [secrets.randbits(key_bits - 2) for _ in range(count)]
    sent, encrypt = timed(
        lambda: paillier.encrypt(public, plaintexts, public.draw_exponents(count)), _REPEATS
    )
    total, add = timed(lambda: paillier.add(public, [sent, sent]), _REPEATS)
    parts = {
        share.holder: timed(partial(threshold.decrypt_partly, key, share, total))
        for share in shares[:needed]
    }
    values = {holder: part for holder, (part, _) in parts.items()}
    opened, opening = timed(
        lambda: threshold.decrypt(key, total, threshold.combine_parts(key, values))
    )
    if opened != [2 * plaintext for plaintext in plaintexts]:
        raise RoundError("wrong-decryption", "the timed steps did not give the sum")
    part = min(seconds for _, seconds in parts.values())
    return _Rates(encrypt / count, add / count, opening / count, part / count)

"""A round's sizes, and its cryptography timed without the engine. Both work at any key size."""

import secrets
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np

from flower_secure.crypto import channel, lattice, paillier, ring, shamir, stream, threshold, wide
from flower_secure.crypto.lattice import Lattice, gaussian_tail
from flower_secure.crypto.stream import Stream
from flower_secure.encoding import ranges
from flower_secure.errors import RoundError
from flower_secure.protocol.secret_share import SEED_BYTES
from flower_secure.protocol.sizing import committee_size, graph_size, majority
from flower_secure.simulations.overhead.cost import (
    LATTICE,
    PACKED,
    SECRET_SHARE,
    Cost,
    Setup,
    timed,
)
from flower_secure.simulations.overhead.engine import (
    LARGEST_CHANGE,
    WEIGHT,
    protocol_for,
    timing_key,
)

# Rough sizes of what travels beside the update: counts of magnitudes, the weight and the check
# value, a message's fields, a site's id in a plan, and a neighbour's public key.
_EXTRA_VALUES, _WIDE_NUMBERS = 2 * ranges.BUCKETS, 2
_FRAME_BYTES, _ID_BYTES = 300, 9
_NEIGHBOUR_BYTES = 55 + channel.RUN_KEY_BYTES + channel.SEALED_HALF_BYTES

_SAMPLE_VALUES, _SAMPLE_PARTS, _SAMPLE_SEEDS = 1 << 18, 18, 4
_REPEATS = 3


@dataclass(frozen=True)
class Workload:
    """The sizes that a set-up's cryptography works with.

    With `pinned`, the graph is complete, and all sites hold the key and get all ciphertexts.
    """

    setup: Setup
    pinned: bool = False

    @cached_property
    def value_bits(self) -> int:
        """The modulus that the engine picks for updates and weights like the generated ones."""
        setup = self.setup
        counts = np.zeros(2 * ranges.BUCKETS, np.int32)
        ranges.count_magnitudes([WEIGHT * LARGEST_CHANGE, WEIGHT], counts)
        seen = ranges.Magnitudes.read(counts)
        if setup.bits is not None:
            return ranges.coarse_grid(seen, setup.bits, setup.sites).bits
        # The key's size plays no part in this, and the protocol would refuse 1024 bits.
        protocol = protocol_for(replace(setup, key_bits=Setup.key_bits))
        bit_range = protocol.bit_range(setup.sites)
        return ranges.precise_grid(seen, [protocol.tolerance], setup.sites, *bit_range).bits

    @property
    def wire_bits(self) -> int:
        """The bits of a masked value."""
        room = lattice.error_bits(self.setup.sites) if self.setup.method == LATTICE else 0
        return self.value_bits + room

    @property
    def width(self) -> int:
        return self.setup.values + _EXTRA_VALUES

    @property
    def graph(self) -> tuple[int, int]:
        """A site's neighbours and their threshold. Paillier has none."""
        sites = self.setup.sites
        if self.setup.method != SECRET_SHARE:
            return 0, 0
        return (sites - 1, majority(sites)) if self.pinned else graph_size(sites, self.setup.risks)

    @property
    def lost_neighbours(self) -> float:
        """How many of a site's neighbours drop out, on average."""
        return self.graph[0] * self.setup.dropped / (self.setup.sites - 1)

    @property
    def committee(self) -> tuple[int, int]:
        """The key holders and their threshold."""
        sites = self.setup.sites
        if self.pinned:
            return sites, self.pinned_quorum
        return committee_size(sites, None, self.setup.risks)

    @property
    def pinned_quorum(self) -> int:
        """The sites that a pinned sum needs, if one may collude: 2t > n + 1."""
        return majority(self.setup.sites + 1)

    @property
    def ciphertexts(self) -> int:
        """How many a site sends."""
        setup = self.setup
        if setup.method == SECRET_SHARE:
            return 0
        length, bits = self.width, self.value_bits
        if setup.method == LATTICE:
            most = gaussian_tail(lattice.KEY_DEVIATION) * setup.sites
            length, bits = lattice.DEGREE, 1 + most.bit_length()
        # The wide numbers share one more.
        return -(-length // ((setup.key_bits - 1) // bits)) + 1

    def cost(self, site_seconds: float, coordinator_seconds: float) -> Cost:
        """Add the bytes and exchanges to the times."""
        setup, neighbours = self.setup, self.graph[0]
        plan = _FRAME_BYTES + _ID_BYTES * setup.sites
        masked = 0 if setup.method == PACKED else ring.packed_bytes(self.width, self.wire_bits)
        if setup.method == SECRET_SHARE:
            envelope = (neighbours + 1) * SEED_BYTES + channel.ENVELOPE_OVERHEAD
            left = neighbours - self.lost_neighbours
            task = setup.model_bytes + plan + neighbours * _NEIGHBOUR_BYTES
            share = _FRAME_BYTES + masked + neighbours * envelope + _WIDE_NUMBERS * wide.BYTES
            request = plan + left * envelope
            answer = (left + 1) * (self.lost_neighbours + 1) * SEED_BYTES
            openers = setup.survivors
        else:
            number = setup.key_bits // 8
            task = setup.model_bytes + plan + 2 * number
            share = _FRAME_BYTES + masked + self.ciphertexts * 2 * number
            answer = self.ciphertexts * number
            request = plan + 3 * number + (2 * setup.survivors if self.pinned else 1) * answer
            # Sealing a key share adds about as much as sealing a half.
            request += 0 if self.pinned else channel.SEALED_HALF_BYTES
            openers = self.committee[0]
        total = setup.sites * task + setup.survivors * share + openers * (request + answer)
        exchanges = 3 if self.pinned and (setup.method == SECRET_SHARE or setup.dropped) else 2
        return Cost(
            site_seconds, coordinator_seconds, share + answer, task + request, total, exchanges
        )


@dataclass(frozen=True)
class _Rates:
    """Seconds for each value or ciphertext."""

    protect: float
    add: float
    open: float
    part: float = 0.0


def crypto_cost(shape: Workload, sampled: bool) -> Cost:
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
    lattice = Lattice(secrets.token_bytes(stream.SEED_BYTES), value_bits, sites)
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

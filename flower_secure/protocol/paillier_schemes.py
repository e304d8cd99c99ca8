"""How a vector goes under a Paillier key."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import numpy as np

from flower_secure.crypto import channel, lattice, paillier, ring, wide
from flower_secure.crypto.lattice import gaussian_tail
from flower_secure.crypto.paillier import PublicKey
from flower_secure.crypto.ring import Integers, Words
from flower_secure.protocol.messages import MAX_BITS, TOLERANCE, Plan, site_limit
from flower_secure.protocol.values import Values
from flower_secure.protocol.wire import Frame


class Scheme(ABC):
    """Splits a vector into an open part and a secret part, which is packed and encrypted.

    The wide numbers are always secret. They follow in plaintexts of their own, a slot for each.
    """

    tolerance = TOLERANCE

    def __init__(self, plan: Plan, key: PublicKey) -> None:
        self.plan, self.key = plan, key

    @staticmethod
    @abstractmethod
    def bit_range(sites: int) -> tuple[int, int]:
        """Return the usual and the widest modulus, in bits."""

    @property
    @abstractmethod
    def sizes(self) -> tuple[int, int, int]:
        """The open part's bytes, and the secret part's length and bits."""

    @abstractmethod
    def split(self, values: Integers) -> tuple[Frame, Integers]:
        """Return the open part and the secret part."""

    @abstractmethod
    def add(self, open_parts: Iterable[Frame]) -> Words:
        """Return the sum of the open parts."""

    @abstractmethod
    def join(self, open_sum: Words, secret_sum: Integers) -> Integers:
        """Return the sum of the vectors."""

    @property
    def ciphertexts(self) -> int:
        """How many ciphertexts the secret part takes."""
        return self._word_plaintexts + -(-self.plan.wide_with_check // self.key.slots(wide.BITS))

    @property
    def _word_plaintexts(self) -> int:
        _, length, bits = self.sizes
        return -(-length // self.key.slots(bits))

    def to_plaintexts(self, secret: Values) -> list[int]:
        """Shift the values up to be positive, so that none borrows from the next, and pack."""
        bits = self.sizes[2]
        shifted = secret.words.astype(np.int64) + site_limit(bits, len(self.plan.cohort))
        numbers = [number + (1 << wide.SITE_BITS) for number in secret.wide]
        return [
            *paillier.pack_slots(shifted.tolist(), bits, self.key.slots(bits)),
            *paillier.pack_slots(numbers, wide.BITS, self.key.slots(wide.BITS)),
        ]

    def from_plaintexts(self, plaintexts: Sequence[int], contributors: int) -> Values:
        """Read the sum of this many sites' secret parts."""
        _, length, bits = self.sizes
        of_words, of_wide = plaintexts[: self._word_plaintexts], plaintexts[self._word_plaintexts :]
        shifted = np.array(paillier.unpack_slots(of_words, bits, self.key.slots(bits)), np.int64)
        secret = ring.zeros(length, bits)
        secret[:] = shifted[:length] - contributors * site_limit(bits, len(self.plan.cohort))
        slots = paillier.unpack_slots(of_wide, wide.BITS, self.key.slots(wide.BITS))
        shift = contributors << wide.SITE_BITS
        return Values(secret, [slot - shift for slot in slots[: self.plan.wide_with_check]])


class Packed(Scheme):
    """The whole vector is encrypted."""

    @staticmethod
    def bit_range(sites: int) -> tuple[int, int]:
        """Any width will do."""
        return 32, MAX_BITS

    @property
    def sizes(self) -> tuple[int, int, int]:
        """There is no open part."""
        return 0, self.plan.length, self.plan.bits

    def split(self, values: Integers) -> tuple[Frame, Integers]:
        """Keep all of it secret."""
        return b"", values

    def add(self, open_parts: Iterable[Frame]) -> Words:
        """The open parts are empty."""
        return ring.as_words(ring.zeros(0, self.plan.bits))

    def join(self, open_sum: Words, secret_sum: Integers) -> Integers:
        """The secret sum is the sum."""
        return secret_sum


class LatticeMasked(Scheme):
    """The vector goes under a Ring-LWE mask, and only the mask's short key is encrypted."""

    tolerance = 1e-5

    def __init__(self, plan: Plan, key: PublicKey) -> None:
        super().__init__(plan, key)
        seed = channel.derive(plan.digest, channel.label("lattice"))
        self._lattice = lattice.Lattice(seed, plan.bits, len(plan.cohort))

    @staticmethod
    def bit_range(sites: int) -> tuple[int, int]:
        """Leave room for the errors, within 32 bits if that is enough."""
        error_bits = lattice.error_bits(sites)
        usual = 32 if error_bits + sites.bit_length() <= 24 else 40
        return usual - error_bits, lattice.MAX_MODULUS_BITS - error_bits

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The masked vector is open, and the key is secret."""
        masked = ring.packed_bytes(self.plan.length, self._lattice.modulus_bits)
        most = gaussian_tail(lattice.KEY_DEVIATION) * len(self.plan.cohort)
        return masked, lattice.DEGREE, 1 + most.bit_length()

    def split(self, values: Integers) -> tuple[Frame, Integers]:
        """Mask under a fresh key."""
        masked, key = self._lattice.hide(values)
        return ring.pack(masked, self._lattice.modulus_bits), key

    def add(self, open_parts: Iterable[Frame]) -> Words:
        """Add the masked vectors."""
        bits = self._lattice.modulus_bits
        total = ring.as_words(ring.zeros(self.plan.length, bits))
        for part in open_parts:
            ring.add_packed(total, part, bits)
        return total

    def join(self, open_sum: Words, secret_sum: Integers) -> Integers:
        """Take the summed key's mask off the sum."""
        return self._lattice.reveal(open_sum, secret_sum)


SCHEMES: dict[str, type[Scheme]] = {"packed": Packed, "lattice": LatticeMasked}


def scheme_for(name: str, plan: Plan, key: PublicKey) -> Scheme:
    """Return the named scheme, or the packed one for a plan that is too wide to be safe in it."""
    kind = SCHEMES[name]
    return (kind if plan.bits <= kind.bit_range(len(plan.cohort))[1] else Packed)(plan, key)

"""Wide integers as several small values, which can be summed with no carries between them."""

from collections.abc import Iterable

from flower_secure.protocol.messages import limb_bits, limb_count


def split(number: int, bits: int, limit: int) -> list[int]:
    """Write a number under 2^bits in magnitude as values of at most `limit` in magnitude."""
    size, sign = limb_bits(limit), -1 if number < 0 else 1
    mask = (1 << size) - 1
    return [sign * (abs(number) >> size * at & mask) for at in range(limb_count(bits, limit))]


def join(limbs: Iterable[int], limit: int) -> int:
    """Read one split number, or a sum of them."""
    size = limb_bits(limit)
    return sum(int(limb) << size * at for at, limb in enumerate(limbs))

"""Integers too wide for a word. They are masked and added whole, so no carry is ever opened."""

from collections.abc import Iterable, Sequence

import numpy as np

from flower_secure.crypto.stream import Stream

SITE_BITS = 191
"""What one site adds is under 2 to this power in magnitude."""
BYTES = 26
BITS = 8 * BYTES
"""Room for a sign, and for the sum of 2^16 sites."""

_HALF = 1 << (BITS - 1)


def join(numbers: Sequence[int]) -> int:
    """Write signed numbers side by side in one integer. Such integers add up place by place."""
    written = b"".join((number + _HALF).to_bytes(BYTES) for number in numbers)
    return int.from_bytes(written) - _halves(len(numbers))


def split(joined: int, count: int) -> list[int]:
    """Undo `join`, for a residue too."""
    written = pack(joined + _halves(count), count)
    starts = range(0, len(written), BYTES)
    return [int.from_bytes(written[start : start + BYTES]) - _HALF for start in starts]


def pack(joined: int, count: int) -> bytes:
    """Write the residue of this many joined numbers."""
    return (joined & ((1 << BITS * count) - 1)).to_bytes(BYTES * count)


def total_mask(masks: Iterable[tuple[Stream, bool]], count: int) -> int:
    """Add (True) or subtract (False) each stream's next bytes, read as one integer."""
    return sum(
        (1 if add else -1) * int.from_bytes(stream.words(BYTES * count, np.uint8).tobytes())
        for stream, add in masks
    )


def _halves(count: int) -> int:
    return int.from_bytes(_HALF.to_bytes(BYTES) * count)

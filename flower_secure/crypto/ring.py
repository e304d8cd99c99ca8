"""Vectors of integers modulo 2^bits, in machine words and on the wire."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flower_secure.crypto.stream import Stream

Integers = NDArray[np.signedinteger[Any]]
Words = NDArray[np.unsignedinteger[Any]]

# Values worked on at a time, so that they stay in the cache from one pass to the next.
PIECE = 1 << 15


def word_bytes(bits: int) -> int:
    """Return the size of the smallest word that holds a residue."""
    return 2 if bits <= 16 else 4 if bits <= 32 else 8


def zeros(length: int, bits: int) -> Integers:
    """Allocate a signed vector wide enough for this modulus."""
    return np.zeros(length, f"<i{word_bytes(bits)}")


def as_words(values: Integers) -> Words:
    """View signed values as residues."""
    return values.view(f"<u{values.itemsize}")


def centre(words: Words, bits: int) -> Integers:
    """Turn residues, in place, into their representatives in [-2^(bits-1), 2^(bits-1))."""
    values: Integers = words.view(f"<i{words.itemsize}")
    if spare := 8 * words.itemsize - bits:
        values <<= spare
        values >>= spare
    return values


def apply_masks(words: Words, masks: Iterable[tuple[Stream, bool]]) -> None:
    """Add (True) or subtract (False) each stream's words, in place."""
    streams = list(masks)
    scratch = np.empty(min(PIECE, words.size), words.dtype)
    for start in range(0, words.size, PIECE):
        piece = words[start : start + PIECE]
        mask = scratch[: piece.size]
        for stream, add in streams:
            (np.add if add else np.subtract)(piece, stream.fill(mask), out=piece)


def packed_bytes(length: int, bits: int) -> int:
    """Return the size of a packed vector."""
    return -(-length // 8) * bits if bits % 8 else length * bits // 8


def pack(words: Words, bits: int) -> memoryview:
    """Write the low bits of each word, least significant first, with no gaps."""
    if bits == 8 * words.itemsize:
        return words.view(np.uint8).data
    packed = np.empty(packed_bytes(words.size, bits), np.uint8)
    for start in range(0, words.size, PIECE):
        piece = _pack_piece(words[start : start + PIECE], bits)
        packed[start * bits // 8 :][: piece.size].reshape(piece.shape)[...] = piece
    return packed.data


def add_packed(total: Words, packed: bytes | memoryview, bits: int) -> None:
    """Add a packed vector of the same length. Bits above the modulus are left arbitrary."""
    if bits == 8 * total.itemsize:
        total += np.frombuffer(packed, total.dtype)
        return
    for start in range(0, total.size, PIECE):
        piece = total[start : start + PIECE]
        first, size = start * bits // 8, packed_bytes(piece.size, bits)
        piece += _unpack_piece(packed[first : first + size], bits)[: piece.size].astype(total.dtype)


def _pack_piece(words: Words, bits: int) -> NDArray[np.uint8]:
    if bits % 8 == 0:
        return words.view(np.uint8).reshape(-1, words.itemsize)[:, : bits // 8]
    # Eight values fill a whole number of bytes.
    groups = np.zeros((-(-words.size // 8), 8), np.uint64)
    groups.ravel()[: words.size] = words
    groups &= np.uint64((1 << bits) - 1)
    lanes = np.zeros((len(groups), bits // 8 + 1), np.uint64)
    for column in range(8):
        lane, shift = divmod(column * bits, 64)
        lanes[:, lane] |= groups[:, column] << np.uint64(shift)
        if shift + bits > 64:
            lanes[:, lane + 1] |= groups[:, column] >> np.uint64(64 - shift)
    return lanes.view(np.uint8)[:, :bits]


def _unpack_piece(packed: bytes | memoryview, bits: int) -> NDArray[np.uint64]:
    padded = bytes(packed) + bytes(16)

    def read(count: int, offset: int, stride: int) -> NDArray[np.uint64]:
        return np.ndarray(count, np.uint64, padded, offset, (stride,))

    if bits % 8 == 0:
        return read(8 * len(packed) // bits, 0, bits // 8)
    groups = np.empty((len(packed) // bits, 8), np.uint64)
    for column in range(8):
        offset, shift = divmod(column * bits, 8)
        groups[:, column] = read(len(groups), offset, bits) >> np.uint64(shift)
        if shift + bits > 64:
            groups[:, column] |= read(len(groups), offset + 8, bits) << np.uint64(64 - shift)
    return groups.ravel()

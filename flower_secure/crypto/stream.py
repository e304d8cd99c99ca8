"""Random bytes in bulk: AES-256 in counter mode."""

import secrets
from typing import TypeVar

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

SEED_BYTES = 32
# Small enough that a piece is still in the cache when it is used.
_PIECE_BYTES = 1 << 17
_ZEROS = memoryview(bytes(_PIECE_BYTES))

Word = TypeVar("Word", bound=np.unsignedinteger)


class Stream:
    """The keystream of a seed, or of a fresh key from the operating system."""

    def __init__(self, seed: bytes | None = None) -> None:
        key = secrets.token_bytes(SEED_BYTES) if seed is None else seed
        self._cipher = Cipher(algorithms.AES256(key), modes.CTR(bytes(16))).encryptor()

    def fill(self, out: NDArray[Word]) -> NDArray[Word]:
        """Overwrite a contiguous vector with the next bytes."""
        view = out.view(np.uint8).data
        for start in range(0, len(view), _PIECE_BYTES):
            piece = view[start : start + _PIECE_BYTES]
            self._cipher.update_into(_ZEROS[: len(piece)], piece)
        return out

    def words(self, count: int, dtype: type[Word]) -> NDArray[Word]:
        """Draw uniform unsigned integers."""
        return self.fill(np.empty(count, dtype))

    def uniform(self, count: int) -> NDArray[np.float64]:
        """Draw uniform multiples of 2^-53 in [0, 1)."""
        top = (self.words(count, np.uint64) >> np.uint64(11)).view(np.int64)
        return np.multiply(top, 2.0**-53, dtype=np.float64)

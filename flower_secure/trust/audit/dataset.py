"""A fingerprint of the data that a site used. It is keyed, so a reader cannot test a guess."""

import hashlib
import hmac
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from flower_secure.crypto import channel
from flower_secure.encoding.model import model_digest
from flower_secure.errors import FileError
from flower_secure.files import clear_drafts, create_atomically, make_folder

KEY_FILE = "fingerprint.key"
_KEY_BYTES = 32

_noted: ContextVar[list[bytes] | None] = ContextVar("noted data", default=None)


def note_dataset(*parts: ArrayLike | os.PathLike[str]) -> None:
    """Name the data that this call of the app uses, for the fingerprint in the site's audit log.

    Each part is an array, a table, bytes, or the `Path` of a file. Outside `secure_mod` this does
    nothing. `DPClient` calls it by itself.
    """
    if (noted := _noted.get()) is not None:
        noted.extend(map(_digest, parts))


@contextmanager
def watching() -> Iterator[list[bytes]]:
    """Collect the digests of the data that is noted in the block."""
    noted: list[bytes] = []
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)


def fingerprint(key_file: Path, digests: Sequence[bytes]) -> str:
    """Return HMAC-SHA256 of the digests, under a key that is made on first use."""
    try:
        if not key_file.exists():
            make_folder(key_file.parent)
            create_atomically(key_file, secrets.token_bytes(_KEY_BYTES), 0o600)
        clear_drafts(key_file.parent)
        key = key_file.read_bytes()
    except OSError as error:
        raise FileError(f"the key {key_file} cannot be used: {error.strerror}") from None
    if len(key) != _KEY_BYTES:
        raise FileError(f"the key {key_file} is damaged: restore it, or remove it for a new one")
    return hmac.digest(key, channel.label("dataset", *digests), "sha256").hex()


def _digest(part: ArrayLike | os.PathLike[str]) -> bytes:
    if isinstance(part, os.PathLike):
        with open(part, "rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    array = np.asarray(part)
    # An array of objects holds addresses, which differ from one process to the next.
    return model_digest({"": array.astype(str) if array.dtype.hasobject else array})

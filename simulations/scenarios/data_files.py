"""The user's files, which the run config names and so the coordinator chooses."""

import hashlib
import os
import stat
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from flower_secure.errors import FileError

FINGERPRINT_KEY = "data-fingerprint"
# With a label, a checksum that is published beside a file does not give its fingerprint.
_LABEL = b"flower-secure simulation data v1"


def fingerprint(files: Sequence[Path]) -> str:
    """Give a value that only someone who can read the files knows.

    A site trains on a named file only if the coordinator sends this, and so has the rows already.
    """
    digests = [_digest(path) for path in files]
    for path, digest in zip(files, digests, strict=True):
        if digests.count(digest) > 1:
            raise FileError(f"{path} is given twice, or has a copy: keep a patient at one site")
    return hashlib.sha256(b"".join(digests)).hexdigest()


def _digest(path: Path) -> bytes:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise FileError(f"{path} is not a file")
        return _read_digest(path, (status.st_ino, status.st_size, status.st_ctime_ns))
    except OSError as error:
        raise FileError(f"{path} cannot be read: {error.strerror}") from None


@lru_cache(maxsize=1024)
def _read_digest(path: Path, _version: tuple[int, ...]) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.sha256(_LABEL)).digest()

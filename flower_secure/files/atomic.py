"""Writes that a crash leaves either undone or whole.

The content goes to a hidden draft beside the file. Its writer holds a lock, which the system
releases when the process dies, so the next writer can tell an abandoned draft from one in use.
"""

import errno
import fcntl
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from flower_secure.errors import FileError

_TOKEN_BYTES = 8
_LOCK = ".flower-secure-{}.lock"


def write_atomically(path: Path, content: bytes, mode: int = 0o644) -> None:
    """Replace a file so that a crash leaves either the old content or the new, whole."""
    with naming_failure(path):
        make_folder(path.parent)
        with drafted(path.parent, content, mode) as draft:
            draft.replace(path)
        sync_folder(path.parent)


def create_atomically(path: Path, content: bytes, mode: int) -> None:
    """Make a file, whole, in a folder that exists, unless it is there. May raise OSError."""
    # Unlike a rename, a link leaves in place the file of a process that came first.
    with drafted(path.parent, content, mode) as draft, suppress(FileExistsError):
        os.link(draft, path)
    sync_folder(path.parent)


@contextmanager
def naming_failure(path: Path) -> Iterator[None]:
    """Turn the system's refusal to write into a FileError."""
    try:
        yield
    except OSError as error:
        raise FileError(f"{path} cannot be written: {error.strerror}") from None


def make_folder(folder: Path) -> None:
    """Make a folder and its parents, so that they outlast a power cut."""
    if folder.is_dir():
        return
    new = [each for each in (folder, *folder.parents) if not each.exists()]
    with suppress(FileExistsError):  # Of a file in the way, the write says "Not a directory".
        folder.mkdir(parents=True, exist_ok=True)
    for each in new:
        sync_folder(each.parent)


def sync_folder(folder: Path) -> None:
    """Wait until the folder's list of names is on the disk."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # A folder may allow writing but no reading, and some network shares cannot sync one.
        if error.errno not in (errno.EACCES, errno.EINVAL):
            raise


@contextmanager
def drafted(folder: Path, content: bytes, mode: int) -> Iterator[Path]:
    """Give a file that holds the content, on the disk, until the block ends."""
    clear_drafts(folder)
    with _new_lock(folder) as lock:
        draft = lock.with_suffix(".draft")
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        yield draft


def clear_drafts(folder: Path) -> None:
    """Remove the drafts of writers that were killed."""
    for lock in folder.glob(_LOCK.format("[0-9a-f]" * 2 * _TOKEN_BYTES)):
        # It may be in use, gone by now, or another user's.
        with suppress(OSError), open(os.open(lock, os.O_RDWR | os.O_NOFOLLOW), "wb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _remove(lock)


@contextmanager
def _new_lock(folder: Path) -> Iterator[Path]:
    # The draft itself is not locked: once it is a ledger, closing it would drop SQLite's locks.
    while True:
        lock = folder / _LOCK.format(secrets.token_hex(_TOKEN_BYTES))
        with lock.open("xb") as file:
            try:
                with suppress(OSError):  # On a disk without locks, nobody clears drafts either.
                    fcntl.flock(file, fcntl.LOCK_EX)
                if lock.exists():  # Or another writer cleared it just before it was held.
                    yield lock
                    return
            finally:
                _remove(lock)


def _remove(lock: Path) -> None:
    lock.with_suffix(".draft").unlink(missing_ok=True)
    lock.unlink(missing_ok=True)

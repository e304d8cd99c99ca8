"""Writing a user's files: paths are checked first, and a crash leaves a write undone or whole.

The content goes to a hidden draft beside the file. Its writer holds a lock, which the system
releases when the process dies, so the next writer can tell an abandoned draft from one in use.

A later run may replace a result, but only while nobody has changed it. A hidden record in the
folder has a line for each result written there: the format's version, the SHA-256 and the name. A
line that cannot be read vouches for nothing.
"""

import errno
import fcntl
import hashlib
import logging
import os
import re
import secrets
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from urllib.parse import quote

from flower_secure.errors import FileError

_log = logging.getLogger("flwr.secure")

_TOKEN_BYTES = 8
_LOCK = ".flower-secure-{}.lock"

# A disk that is full may still take a few bytes, beside the file's name.
_TRIAL_BYTES = 4096
PASSWORDS_PLACE = (
    "put the password in a file of its own, and name that in a line `-- password-file: FILE`"
)

RECORD_FORMAT = 1
RECORD_FILE = ".flower-secure-outputs"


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


def set_aside(path: Path) -> None:
    """Keep a file, if it is there, under a name that says when it was last in use."""
    if os.path.lexists(path):
        time = datetime.now(UTC).strftime("%Y%m%d-%H%M%S-%f")
        with naming_failure(path):
            path.rename(path.with_stem(f"{path.stem}-until-{time}"))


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


def refuse_url(data: Path | str) -> None:
    """Refuse a database's URL in place of a path, without repeating it: it may hold a password."""
    if re.search(r"\w:/", str(data)) and not os.path.exists(data):
        raise FileError(
            "the data is named by a URL: name a .sql file, with the line `-- database: URL` above "
            f"its query, and {PASSWORDS_PLACE}"
        )


def require_distinct(files: Iterable[Path]) -> None:
    """Refuse a file that is given twice, or with a copy. One that is unreadable is passed over."""
    by_size: defaultdict[int, list[Path]] = defaultdict(list)
    for path in files:
        if os.path.isfile(path) and (size := path.stat().st_size):
            by_size[size].append(path)
    seen: dict[str, Path] = {}
    for path in (path for alike in by_size.values() if len(alike) > 1 for path in alike):
        with suppress(OSError):
            if (first := seen.get(content := digest(path))) is None:
                seen[content] = path
            elif _same_file(first, path):
                other = "" if first == path else f", also as {first}"
                raise FileError(f"{path} is given twice{other}: give it once")
            else:
                raise FileError(f"{path} is a copy of {first}: give only one of them")


def require_no_input(path: Path, inputs: Iterable[Path | None]) -> None:
    """Refuse to write to one of `inputs`, under any name."""
    for other in inputs:
        if other is not None and _same_file(path, other):
            spelled = "" if other == path else f" as {other}"
            raise FileError(f"{path} is also an input{spelled}, and is not overwritten")


def require_writable(path: Path, inputs: Iterable[Path | None] = (), size: int = 0) -> None:
    """Refuse a path that is one of `inputs`, or beside which `size` bytes cannot be written now.

    Its folder is made, and the file itself is left as it is.
    """
    require_no_input(path, inputs)
    with naming_failure(path):
        make_folder(path.parent)
        with suppress(FileNotFoundError):
            mode = path.stat().st_mode
            if not stat.S_ISREG(mode):
                kind = "a folder" if stat.S_ISDIR(mode) else "not an ordinary file"
                raise FileError(f"{path} cannot be written: it is {kind}")
            # The system would let root write in spite of the file's mode.
            if not (mode & 0o222 and os.access(path, os.W_OK)):
                raise FileError(f"{path} cannot be written: it is read-only")
        with drafted(path.parent, bytes(max(size, _TRIAL_BYTES)), 0o600):
            pass


def digest(path: Path) -> str:
    """Return a file's SHA-256, in hex."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _same_file(one: Path, other: Path) -> bool:
    """See through links and spellings, also of a file that is yet to be made."""
    first, second = os.path.realpath(one), os.path.realpath(other)
    with suppress(OSError):
        return os.path.samefile(first, second)
    return first == second


def require_replaceable(path: Path, inputs: Iterable[Path | None] = ()) -> None:
    """`require_writable`, which also refuses to replace anything but an untouched result."""
    require_writable(path, inputs)
    require_writable(path.parent / RECORD_FILE)
    with naming_failure(path):
        if _is_expendable(path):
            return
        reason = "was changed after flower-secure wrote it" if _recorded(path) else "exists already"
    raise FileError(f"{path} {reason}, and is not overwritten: move it, or write elsewhere")


def write_output(path: Path, content: bytes, mode: int = 0o644) -> None:
    """Write a result atomically, and record it.

    By now the budget is spent, so a file that may hold a person's work stops nothing: it is
    renamed.
    """
    with naming_failure(path):
        make_folder(path.parent)
        with drafted(path.parent, content, mode) as draft:
            written = digest(draft)
            if path.is_file() and not _is_expendable(path) and digest(path) != written:
                _set_aside(path)
            # First, so that the record covers whichever content a crash leaves.
            _record(path, written)
            draft.replace(path)
        sync_folder(path.parent)


def record_output(path: Path) -> None:
    """Record a result that was written bit by bit, such as a log."""
    with naming_failure(path):
        _record(path, digest(path))


def remove_output(path: Path) -> None:
    """Remove an earlier result, or rename one that may hold a person's work."""
    with naming_failure(path):
        if _is_expendable(path):
            path.unlink(missing_ok=True)
        else:
            _set_aside(path)


def keep_outputs(folder: Path) -> None:
    """Let no later run replace a folder's results: real sites cannot give them again for free."""
    with naming_failure(folder / RECORD_FILE):
        (folder / RECORD_FILE).unlink(missing_ok=True)


def _is_expendable(path: Path) -> bool:
    return not path.exists() or not path.stat().st_size or digest(path) in _recorded(path)


def _recorded(path: Path) -> set[str]:
    record = path.parent / RECORD_FILE
    lines = record.read_text("ascii", "replace").splitlines() if record.exists() else []
    own = re.compile(rf"{RECORD_FORMAT} (\w+) {re.escape(_recorded_name(path))}")
    return {found[1] for line in lines if (found := own.fullmatch(line))}


def _record(path: Path, content: str) -> None:
    if content in _recorded(path):
        return
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
    with open(os.open(path.parent / RECORD_FILE, flags, 0o666), "wb") as record:
        # The break comes first, since a full disk may have cut the last line short.
        record.write(f"\n{RECORD_FORMAT} {content} {_recorded_name(path)}".encode())
        record.flush()
        os.fsync(record.fileno())


def _recorded_name(path: Path) -> str:
    return quote(os.fsencode(path.name))


def _set_aside(path: Path) -> None:
    names = (path.with_stem(f"{path.stem}.kept-{number}") for number in count(1))
    kept = path.rename(next(name for name in names if not os.path.lexists(name)))
    _log.warning("%s may have been edited, so it is kept as %s.", path, kept.name)

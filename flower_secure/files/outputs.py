"""Results that a later run may replace, but only while nobody has changed them.

A hidden record in the folder has a line for each result written there: the format's version, the
SHA-256 and the name. A line that cannot be read vouches for nothing.
"""

import logging
import os
import re
from collections.abc import Iterable
from itertools import count
from pathlib import Path
from urllib.parse import quote

from flower_secure.errors import FileError
from flower_secure.files.atomic import drafted, make_folder, naming_failure, sync_folder
from flower_secure.files.checks import digest, require_writable

FORMAT = 1
RECORD_FILE = ".flower-secure-outputs"

_log = logging.getLogger("flwr.secure")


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


def _is_expendable(path: Path) -> bool:
    return not path.exists() or not path.stat().st_size or digest(path) in _recorded(path)


def _recorded(path: Path) -> set[str]:
    record = path.parent / RECORD_FILE
    lines = record.read_text("ascii", "replace").splitlines() if record.exists() else []
    own = re.compile(rf"{FORMAT} (\w+) {re.escape(_name(path))}")
    return {found[1] for line in lines if (found := own.fullmatch(line))}


def _record(path: Path, content: str) -> None:
    if content in _recorded(path):
        return
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
    with open(os.open(path.parent / RECORD_FILE, flags, 0o666), "wb") as record:
        # The break comes first, since a full disk may have cut the last line short.
        record.write(f"\n{FORMAT} {content} {_name(path)}".encode())
        record.flush()
        os.fsync(record.fileno())


def _name(path: Path) -> str:
    return quote(os.fsencode(path.name))


def _set_aside(path: Path) -> None:
    names = (path.with_stem(f"{path.stem}.kept-{number}") for number in count(1))
    kept = path.rename(next(name for name in names if not os.path.lexists(name)))
    _log.warning("%s may have been edited, so it is kept as %s.", path, kept.name)

"""Checks of a user's paths, to be made before any work is done or any budget is spent."""

import hashlib
import os
import re
import stat
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from flower_secure.errors import FileError
from flower_secure.files.atomic import drafted, make_folder, naming_failure

# A disk that is full may still take a few bytes, beside the file's name.
_TRIAL_BYTES = 4096
PASSWORDS_PLACE = (
    "put the password in a file of its own, and name that in a line `-- password-file: FILE`"
)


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

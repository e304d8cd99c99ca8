"""Rules for every file that the package stores."""

import os
import tempfile
from pathlib import Path

from flower_secure.errors import FileError


def write_atomically(path: Path, content: bytes, mode: int = 0o644) -> None:
    """Replace a file so that a crash leaves either the old content or the new, whole."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as folder:
            draft = Path(folder, path.name)
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
    except OSError as error:
        raise FileError(f"{path} cannot be written: {error.strerror}") from None


def check_format(path: Path, kind: str, found: object, newest: int) -> None:
    """Refuse a file whose format this release does not know."""
    if type(found) is not int or found < 1:
        raise FileError(f"{path} has no format version, so it is not a {kind} of flower-secure")
    if found > newest:
        raise FileError(
            f"{path} is a {kind} of format {found}, and this release reads up to format {newest}: "
            "upgrade flower-secure"
        )

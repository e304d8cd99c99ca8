"""The version that every stored file carries."""

from pathlib import Path

from flower_secure.errors import FileError


def check_format(path: Path, kind: str, found: object, newest: int) -> None:
    """Refuse a file whose format this release does not know."""
    if type(found) is not int or found < 1:
        raise FileError(f"{path} has no format version, so it is not a {kind} of flower-secure")
    if found > newest:
        raise FileError(
            f"{path} is a {kind} of format {found}, and this release reads up to format {newest}: "
            "upgrade flower-secure"
        )

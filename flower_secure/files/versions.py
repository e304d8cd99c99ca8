"""The version that every stored file carries, and the reading of those that hold tensors."""

from pathlib import Path
from typing import Any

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


def read_tensors(
    path: Path, kind: str, newest: int, key: str = "flower-secure-format"
) -> tuple[dict[str, str], dict[str, Any]]:
    """Give a safetensors file's metadata, whose `key` has its version, and its arrays."""
    import safetensors  # Most commands need none.

    unreadable = f"{path} cannot be read as a safetensors file"
    try:
        path.open("rb").close()  # safetensors would call every fault a missing file.
    except OSError as error:
        raise FileError(f"{unreadable}: {error.strerror}") from None
    try:
        with safetensors.safe_open(path, "numpy") as saved:
            metadata, names = saved.metadata() or {}, saved.keys()
            written = metadata.get(key, "")
            is_version = written.isdecimal() and len(written) < 10
            check_format(path, kind, int(written) if is_version else None, newest)
            return metadata, {name: saved.get_tensor(name) for name in names}
    except (OSError, ValueError, safetensors.SafetensorError):
        raise FileError(unreadable) from None
    except (TypeError, AttributeError):
        raise FileError(f"{unreadable}: it has numbers of a type that NumPy lacks") from None

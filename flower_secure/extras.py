"""Libraries that only some users need."""

from importlib import import_module
from typing import Any

from flower_secure.errors import FileError


def import_extra(module: str, extra: str, why: str) -> Any:
    """Import a library, or raise FileError with the command that installs it."""
    try:
        return import_module(module)
    except ImportError:
        raise FileError(
            f"{why}, which needs {module}: pip install 'flower-secure[{extra}]'"
        ) from None

"""One line for a failure of the machine. A fault in the code keeps its traceback."""

import errno
import os
import shlex
import sys
from collections.abc import Sequence

# How torch, Python's threads and the system's loader say that memory ran out.
_NO_MEMORY = ("can't allocate memory", "can't start new thread", "failed to map segment")


def describe_failure(error: Exception, arguments: Sequence[str]) -> str | None:
    """Name the cause and the path. Where the system gives none, the command's words have it."""
    command = f"`{shlex.join(arguments)}`"
    if _is_lack_of_memory(error):
        return f"there is not enough memory for {command}"
    if not isinstance(error, OSError) or error.errno is None:
        return None
    # A library's own text may quote a cell.
    cause = os.strerror(error.errno)
    if isinstance(error.filename, str | bytes | os.PathLike):
        return f"{os.fsdecode(error.filename)} cannot be used: {cause}"
    if _drop_stuck_output():
        return f"standard output cannot be written: {cause}"
    return f"{command} failed: {cause}"


def _is_lack_of_memory(error: Exception) -> bool:
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return True
    is_of_loader_or_library = isinstance(error, RuntimeError | ImportError | OSError)
    return is_of_loader_or_library and any(words in str(error) for words in _NO_MEMORY)


def _drop_stuck_output() -> bool:
    """Tell whether output is stuck, and keep Python from failing on it again as it exits."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return True
    return False

"""Runs a user's code in a forked process, where it leaves no trace. It is no sandbox.

What the code changes in memory ends with that process. It can open no file and no connection, and
those that were open lead nowhere.
"""

import builtins
import json
import os
import signal
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

_MOST_SECONDS = 15
_ACTS = ("os.", "shutil.", "socket.", "sqlite3.", "subprocess.")
_HARMLESS = ("os.listdir", "os.scandir", "os.putenv")


def run_isolated(function: Callable[[], Any]) -> Any:
    """Return what the function does, through JSON, or None if it fails or cannot be run."""
    if not hasattr(os, "fork"):
        return None
    reader, writer = Pipe(duplex=False)
    with reader, writer, suppress(OSError, EOFError):
        with warnings.catch_warnings():
            # A lock that another thread held can stall the child, which the time limit ends.
            warnings.simplefilter("ignore", DeprecationWarning)
            child = os.fork()
        if child == 0:
            try:
                _cut_off(writer.fileno())
                writer.send_bytes(json.dumps(function()).encode())
            finally:
                os._exit(0)
        try:
            writer.close()
            return json.loads(reader.recv_bytes()) if reader.poll(_MOST_SECONDS) else None
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    return None


def _cut_off(kept: int) -> None:
    import resource

    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(map(int, os.listdir("/dev/fd"))) - {kept, nowhere}:
        os.dup2(nowhere, descriptor)
    # This limit also stops compiled code, such as torch.save, which no audit hook sees.
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, usual[1]))
    plain_import = builtins.__import__

    def import_with_files(*arguments: Any, **named: Any) -> Any:
        before = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, usual)
        try:
            return plain_import(*arguments, **named)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, before)

    builtins.__import__ = import_with_files
    sys.addaudithook(_refuse_acts)


def _refuse_acts(event: str, arguments: tuple[Any, ...]) -> None:
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or (event.startswith(_ACTS) and event not in _HARMLESS):
        raise PermissionError(f"{event} is not allowed in a trial")

"""Follow a command's output, and look elsewhere while it is silent."""

import subprocess
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

POLL_SECONDS = 0.1


def follow(
    command: list[str],
    environment: dict[str, str],
    on_line: Callable[[str], object],
    poll: Callable[[], object],
) -> int:
    """Run a command, and give its exit status. Both callbacks run in the caller's thread.

    `poll` is called between lines, during silence, and once more after the command has ended. If it
    returns True, the command is ended, and counts as a success.
    """
    lines: SimpleQueue[str | None] = SimpleQueue()
    process = subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )
    try:
        threading.Thread(target=_read, args=(process, lines), daemon=True).start()
        while True:
            if poll() is True:
                return 0
            try:
                line = lines.get(timeout=POLL_SECONDS)
            except Empty:
                continue
            if line is None:
                break
            on_line(line)
        process.wait()
    finally:
        process.kill()
        process.wait()
    poll()
    return process.returncode


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def _read(process: subprocess.Popen[str], lines: SimpleQueue[str | None]) -> None:
    assert process.stdout is not None
    try:
        with process.stdout:
            for line in process.stdout:
                lines.put(line)
    finally:
        lines.put(None)

"""Run a command, and end it with all that it started when standard input closes.

    python -m flower_secure.simulations.launch.process_guard COMMAND...

The pipe closes however the parent ends, so this also holds after a SIGKILL. Signalling a process
group would not do: Flower starts a session of its own, and Ray's workers outlive their parents.
So the guard follows sessions, which orphans keep.
"""

import os
import select
import subprocess
import sys
from contextlib import suppress

import psutil

POLL_SECONDS = 0.5


class ProcessTree:
    """The descendants of this process, and whatever shares a session with one."""

    def __init__(self) -> None:
        self._sessions: set[int] = set()

    def refresh(self) -> list[psutil.Process]:
        """Return the living members, and remember their sessions."""
        descendants = set(psutil.Process().children(recursive=True))
        members = {}
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                session = os.getsid(process.pid)
                related = process in descendants or session in self._sessions
                if related and process.status() != psutil.STATUS_ZOMBIE:
                    members[process] = session
        # An empty session is forgotten, because its id may go to a stranger.
        self._sessions = set(members.values())
        return list(members)

    def kill(self) -> None:
        # A member may start another between the listing and its death.
        while members := self.refresh():
            for process in members:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(members, timeout=0.05)


def guard(command: list[str]) -> None:
    tree = ProcessTree()
    # In its own session, so that the tree never includes the guard or its caller.
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    try:
        while child.poll() is None and not select.select([sys.stdin], [], [], POLL_SECONDS)[0]:
            tree.refresh()
    finally:
        tree.kill()


if __name__ == "__main__":
    guard(sys.argv[1:])

"""What Flower's runtime keeps private: its home, its error codes, its identity and its polling."""

import time
from pathlib import Path

from flwr.common.constant import ErrorCode
from flwr.compat.common import recorddict_compat
from flwr.supercore.task_identity import TaskIdentity
from flwr.supercore.utils import get_flwr_home

__all__ = ["ErrorCode", "recorddict_compat"]  # Flower has these in no public module.

_SHORTEST_SECONDS, _SECONDS_A_MESSAGE = 0.02, 0.002
# Flower's own interval.
LONGEST_SECONDS = 3.0
_SHARE_OF_WAIT = 0.15


def audit_folder() -> Path:
    """Return where audit logs go if nobody names a file: under Flower's home, a folder a run."""
    return get_flwr_home() / "flower-secure" / "audit"


def run_folder(run: int) -> Path:
    """Return the folder of one run's logs."""
    return audit_folder() / str(run)


def send_as(run: int, node: int) -> None:
    """Make this process's messages those of a node, where Flower's runtime did not start it."""
    TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 1, run, node


def is_simulated(grid: object) -> bool:
    """Tell whether a grid is that of Flower's simulation engine, which runs in this process."""
    return type(grid).__name__ == "InMemoryGrid"


class Backoff:
    """How often to ask a SuperLink, which never calls back.

    A pause is a share of the time waited so far: an answer is seen soon, and idling is cheap.
    """

    def __init__(self, longest: float = LONGEST_SECONDS) -> None:
        self._longest = longest
        self.reset()

    def reset(self) -> None:
        """Start again with short pauses, since something has happened."""
        self._since = time.monotonic()

    @property
    def waited(self) -> float:
        """The seconds since then."""
        return time.monotonic() - self._since

    def pause(self, at_most: float = LONGEST_SECONDS, awaited: int = 1) -> None:
        """Sleep until it is time to ask again. Asking for many messages is itself work."""
        due = max(_SHORTEST_SECONDS + _SHARE_OF_WAIT * self.waited, _SECONDS_A_MESSAGE * awaited)
        time.sleep(max(0, min(due, self._longest, at_most)))


def quicken_downloads(grid: object) -> None:
    """Spare a deployment's grid the second that it sleeps when a reply is still on its way up."""
    if (client := getattr(grid, "_runtime_client", None)) is None:
        return
    pull = client.PullObject

    def pull_when_there(request: object) -> object:
        backoff = Backoff()
        while True:
            found = pull(request)
            if found.object_available or not found.object_found or backoff.waited > LONGEST_SECONDS:
                return found
            backoff.pause()

    client.PullObject = pull_when_there

"""How a run is going, in Flower's log and as lines of JSON in a file that a launcher names."""

import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import get_args

from flower_secure.errors import FlowerSecureError

FILE_VARIABLE = "FLOWER_SECURE_EVENTS"

_log = logging.getLogger("flwr")


@dataclass(frozen=True)
class Progressed:
    """How the run is going, in words for its user."""

    text: str


@dataclass(frozen=True)
class Warned:
    """Something went wrong, and the run goes on."""

    text: str


@dataclass(frozen=True)
class Failed:
    """Why the run ends without a result."""

    cause: str


@dataclass(frozen=True)
class Finished:
    """Every result is on disk."""


Event = Progressed | Warned | Failed | Finished
_TYPES: dict[str, type[Event]] = {each.__name__: each for each in get_args(Event)}


LISTENER: ContextVar[Callable[[Event], object] | None] = ContextVar("listener", default=None)
"""Takes the events where the coordinator runs in the launcher's own process."""


def send(event: Event) -> None:
    """Tell the launcher. Under a bare `flwr run` there is none."""
    if (listener := LISTENER.get()) is not None:
        listener(event)
    elif path := os.environ.get(FILE_VARIABLE):
        line = json.dumps({"type": type(event).__name__, **asdict(event)})
        with open(path, "ab", buffering=0) as file:  # One write, so that threads cannot mix lines.
            file.write(f"{line}\n".encode())


class EventFile:
    """The launcher's end."""

    def __init__(self, path: Path) -> None:
        path.touch(mode=0o600, exist_ok=False)
        self.environment = {FILE_VARIABLE: str(path)}
        self._path, self._read = path, 0

    def take(self) -> list[Event]:
        """Give the events since the last call. One that is half written is left for the next."""
        with self._path.open("rb") as file:
            file.seek(self._read)
            *lines, _unfinished = file.read().split(b"\n")
        self._read += sum(len(line) + 1 for line in lines)
        return [_TYPES[fields.pop("type")](**fields) for fields in map(json.loads, lines)]


def announce(*lines: str) -> None:
    for line in lines:
        send(Progressed(line))
        _log.info("flower-secure: %s", line)


@contextmanager
def telling_warnings() -> Iterator[None]:
    """Send an event for each warning that the strategy or Flower logs in the block."""
    handler = _WarningSender()
    _log.addHandler(handler)
    try:
        yield
    finally:
        _log.removeHandler(handler)


@contextmanager
def telling_failure() -> Iterator[None]:
    """Say why the block failed. The exception goes on: only that makes Flower fail the run."""
    try:
        yield
    except Exception as error:
        if isinstance(error, FlowerSecureError):
            _log.error("%s", error)
        send(Failed(_one_line(str(error)) or type(error).__name__))
        raise


class _WarningSender(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING:
            send(Warned(_one_line(record.getMessage())))


def _one_line(text: str) -> str:
    return " ".join(text.split())

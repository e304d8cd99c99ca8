"""Tell how a run is going, both in Flower's log and as events for a launcher."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from flower_secure.errors import FlowerSecureError
from flower_secure.simulations.app.events import Failed, Progressed, Warned, send

_log = logging.getLogger("flwr")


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

"""A site's sense of time: whether a request is still wanted, and when its reply may leave."""

import logging
import struct
import time

from flwr.app import Message, Metadata

from flower_secure.errors import Refusal
from flower_secure.protocol.base import Memory

_log = logging.getLogger("flwr.secure")

EXPIRED = "expired"
_LEAD = "clock-lead"
_SECONDS = struct.Struct(">d")


def require_unexpired(request: Metadata, memory: Memory) -> None:
    """Refuse a request for whose reply the coordinator no longer waits.

    The least age of any request in this run is taken as how far the site's clock is ahead. So the
    first request is never refused, and that one is a greeting, which costs nothing.
    """
    age = time.time() - request.created_at
    lead = min(age, *_SECONDS.unpack(memory[_LEAD])) if _LEAD in memory else age
    memory[_LEAD] = _SECONDS.pack(lead)
    # A clock that is behind may be put right at any moment.
    if (late := age - max(lead, 0) - request.ttl) > 0:
        raise Refusal(EXPIRED, f"the coordinator stopped waiting for this reply {late:.0f} s ago")


def dated_as(request: Metadata, reply: Message) -> Message:
    """Give a reply its request's times, so that it shows nothing of the site's clock.

    By its own times, the SuperLink would drop the reply of a site whose clock is ahead.
    """
    reply.metadata.created_at, reply.metadata.ttl = request.created_at, request.ttl
    return reply


class Padding:
    """Holds one reply back, counting from when it was made or from an earlier `time.monotonic`."""

    def __init__(self, started: float | None = None) -> None:
        self._started = time.monotonic() if started is None else started
        self._has_waited = False

    def wait(self, seconds: float) -> None:
        """Wait, once, until `seconds` have passed. Work that overruns doubles them."""
        if not seconds or self._has_waited:
            return
        self._has_waited = True
        padded = _doubled(seconds, time.monotonic() - self._started)
        if padded > seconds:
            _log.warning(
                "The work overran the site's reply-seconds of %g, so the reply leaves after %g s, "
                "which the coordinator can see. Raise the setting.",
                seconds,
                padded,
            )
        wait_until(self._started + padded)


def leaving_time(started: float, seconds: float) -> float:
    """The `time.monotonic` at which our node sends the reply to a task that has just ended.

    `Padding` hides only what happens inside the mod. A further tenth of its time hides the rest of
    a task: checking the data's hash, and an app's import, `lifespan` and state.
    """
    if not seconds:
        return started
    took = time.monotonic() - started
    in_mod = _doubled(seconds, took) / 2 if took > seconds else 0
    return started + in_mod + _doubled(seconds / 10, took - in_mod)


def wait_until(moment: float) -> None:
    """Sleep until that `time.monotonic`."""
    time.sleep(max(0, moment - time.monotonic()))


def now() -> float:
    """The clock that `leaving_time` goes by. All processes of a machine share it."""
    return time.monotonic()


def _doubled(seconds: float, least: float) -> float:
    while seconds < least:
        seconds *= 2
    return seconds

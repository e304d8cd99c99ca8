"""Carries an exchange over a grid, and limits the waits that Flower's own code leaves open."""

import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress

from flwr.app import DEFAULT_TTL, Message
from flwr.serverapp import Grid

from flower_secure.errors import RoundError
from flower_secure.flower import envelope
from flower_secure.flower.runtime import Backoff, quicken_downloads

Watch = Callable[[Collection[int], float], object]

_LONGEST_PAUSE_SECONDS = 1.0
# How long a site that is not needed is waited for at least. A grid that cannot be polled has
# to be told the whole wait, and Flower's own SuperNodes take seconds for any reply.
_GRACE_SECONDS, _BLIND_GRACE_SECONDS, _GRACE_SHARE_OF_TIMEOUT = 1.0, 15.0, 0.1

# Flower's sampling lists the nodes this often when it need not wait.
_LISTINGS_WITHOUT_WAITING = 2


class Courier:
    """Takes the place of a grid's `send_and_receive`, which sleeps up to 3 s between its pulls.

    Attributes
    ----------
    timeout
        For loops that pass none, and take none from a strategy.
    watch
        Is told, again and again, which nodes are awaited and for how long.
    heard
        The nodes that have answered after an exchange had gone on without them.
    has_mod, reads_config
        The nodes that `secure_mod` has answered for, and those that failed without a config.
    """

    def __init__(self, grid: Grid) -> None:
        self.timeout: float | None = None
        self.watch: Watch = lambda awaited, seconds: None
        self.heard: set[int] = set()
        self.has_mod: set[int] = set()
        self.reads_config: set[int] = set()
        self._grid, self._send = grid, grid.send_and_receive
        self._can_poll = _sends_by_polling(grid)
        self._lingering: dict[str, float] = {}

    @classmethod
    def of(cls, grid: Grid) -> "Courier":
        """Return the grid's own, which Flower's loops then use too."""
        if isinstance(courier := getattr(grid.send_and_receive, "__self__", None), cls):
            return courier
        courier = cls(grid)
        grid.send_and_receive = courier.send_and_receive  # type: ignore[method-assign]
        quicken_downloads(grid)
        return courier

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = math.nan
    ) -> Iterable[Message]:
        """Do as a grid does, and let our requests expire when the wait for them ends."""
        timeout = self.timeout if timeout is not None and math.isnan(timeout) else timeout
        messages = list(messages)
        for message in messages:
            if timeout is not None and (request := envelope.read_request(message.content)):
                # A legacy server's `round_timeout` arrives as the TTL, and may be the shorter.
                has_own = request.legacy and message.metadata.ttl != DEFAULT_TTL
                message.metadata.ttl = min(message.metadata.ttl, timeout) if has_own else timeout
        return [reply for reply in self.carry(messages, timeout) if isinstance(reply, Message)]

    def carry(
        self,
        messages: list[Message],
        timeout: float | None,
        is_enough: Callable[[], bool] = lambda: False,
    ) -> Iterator[Message | int]:
        """Yield each reply as it comes, and last the nodes that were not waited for to the end.

        Once the replies are enough, the others get as long again as those took.
        """
        limit = math.inf if timeout is None else timeout
        nodes = [message.metadata.dst_node_id for message in messages]
        if not (ids := self._push(messages)):
            brief = min(_BLIND_GRACE_SECONDS, limit * _GRACE_SHARE_OF_TIMEOUT)
            yield from self._send(messages, timeout=brief if is_enough() else timeout)
            return
        del messages
        awaited = {name: node for name, node in zip(ids, nodes, strict=False) if name}
        grace = min(_GRACE_SECONDS, limit * _GRACE_SHARE_OF_TIMEOUT)
        backoff = Backoff(getattr(self._grid, "pull_interval", _LONGEST_PAUSE_SECONDS))
        started, end = time.monotonic(), limit
        while awaited and (waited := time.monotonic() - started) < end:
            if end == limit and is_enough():
                end = min(limit, waited + max(grace, waited))
            self.watch(awaited.values(), waited)
            backoff.pause(end - waited, len(awaited))
            for reply in self._pull(awaited):
                backoff.reset()
                yield reply
        self.heard -= {*awaited.values()}
        if end < limit:
            self._lingering |= dict.fromkeys(awaited, started + limit)
            yield from awaited.values()

    def _push(self, messages: list[Message]) -> list[str]:
        if self._can_poll and messages:
            with suppress(NotImplementedError):
                return list(self._grid.push_messages(messages))
            self._can_poll = False
        return []

    def _pull(self, awaited: dict[str, int]) -> Iterator[Message]:
        now = time.monotonic()
        lingering = [name for name, end in list(self._lingering.items()) if end > now]
        for reply in self._grid.pull_messages([*awaited, *lingering]):
            if self._lingering.pop(answers := reply.metadata.reply_to_message_id, None):
                self.heard.add(reply.metadata.src_node_id)
            elif awaited.pop(answers, None) is not None:
                yield reply


def _sends_by_polling(grid: Grid) -> bool:
    """A grid that changes only `send_and_receive`, to log or to drop, must not be bypassed."""
    owners = (vars(each) for each in (grid, *type(grid).__mro__))
    owner = next((each for each in owners if "send_and_receive" in each), {})
    return "push_messages" in owner and "pull_messages" in owner


def limit_exchanges(grid: Grid, timeout: float) -> None:
    """Give the grid a default timeout, for loops that pass none and take none from a strategy."""
    Courier.of(grid).timeout = timeout


@contextmanager
def limit_sampling(grid: Grid, timeout: float) -> Iterator[None]:
    """Stop a strategy that keeps polling for sites which do not come."""
    list_nodes = grid.get_node_ids
    times: list[float] = []

    def list_until_timeout() -> Iterable[int]:
        nodes = list(list_nodes())
        times.append(time.monotonic())
        if len(times) > _LISTINGS_WITHOUT_WAITING and times[-1] - times[0] > timeout:
            detail = (
                f"after {timeout:g} s, {len(nodes)} sites are online and the strategy still waits "
                "for more: start them, or lower its min_available_nodes and min_train_nodes"
            )
            raise RoundError("too-few-sites", detail)
        return nodes

    grid.get_node_ids = list_until_timeout  # type: ignore[method-assign]
    try:
        yield
    finally:
        grid.get_node_ids = list_nodes  # type: ignore[method-assign]

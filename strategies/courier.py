"""Sends an exchange over a grid that has to be polled, and returns as soon as it is answered."""

from collections.abc import Callable, Collection, Iterable

from flwr.app import Message
from flwr.serverapp import Grid

from flower_secure.flower.polling import Backoff

Watch = Callable[[Collection[int], float], object]


class Courier:
    """Takes the place of a grid's `send_and_receive`, which sleeps 3 s between its pulls."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self.watch: Watch = lambda awaited, seconds: None

    @classmethod
    def of(cls, grid: Grid) -> "Courier":
        courier = cls(grid)
        grid.send_and_receive = courier.send_and_receive
        return courier

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None):
        messages = list(messages)
        ids = self._grid.push_messages(messages)
        awaited = {i: m.metadata.dst_node_id for i, m in zip(ids, messages) if i}
        replies, backoff = [], Backoff(1)
        while awaited and (timeout is None or backoff.waited < timeout):
            backoff.pause()
            for reply in self._grid.pull_messages(list(awaited)):
                replies.append(reply)
                awaited.pop(reply.metadata.reply_to_message_id, None)
            if awaited:
                self.watch(awaited.values(), backoff.waited)
        return replies

"""A Flower grid that calls the sites in this process, one after another, and meters them."""

import copy
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable, Mod

from flower_secure.simulations.virtual_site import DirectGrid


class LocalGrid(DirectGrid):
    """`build_app` is given mods to put innermost, which keep the training off the meter."""

    def __init__(self, build_app: Callable[[Sequence[Mod]], ClientApp], sites: int) -> None:
        super().__init__(build_app([self._leave_out_training]), sites)
        self.added_seconds: defaultdict[int, float] = defaultdict(float)
        """Each site's CPU time, less that of its training."""
        self.bytes_up: Counter[int] = Counter()

    def clear_meters(self) -> None:
        self.added_seconds.clear()
        self.bytes_up.clear()

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        # Strategies share records among messages, and SecAgg+'s mod changes what it is sent.
        return [self.deliver(copy.deepcopy(message)) for message in messages]

    def deliver(self, message: Message) -> Message:
        site = message.metadata.dst_node_id
        started = time.process_time()
        reply = super().deliver(message)
        self.added_seconds[site] += time.process_time() - started
        if reply.has_content():
            self.bytes_up[site] += sum(record.count_bytes() for record in reply.content.values())
        return reply

    def _leave_out_training(
        self, message: Message, context: Context, call_next: ClientAppCallable
    ) -> Message:
        started = time.process_time()
        reply = call_next(message, context)
        self.added_seconds[context.node_id] -= time.process_time() - started
        return reply

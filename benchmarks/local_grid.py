"""A Flower grid that calls the sites in this process, one after another, and meters them."""

import copy
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable, Mod
from flwr.supercore.task_identity import TaskIdentity

RUN = 1
_FIRST_SITE = 101


class LocalGrid:
    """`build_app` is given mods to put innermost, which keep the training off the meter."""

    def __init__(self, build_app: Callable[[Sequence[Mod]], ClientApp], sites: int) -> None:
        TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 1, RUN, 1
        self.run = SimpleNamespace(run_id=RUN)
        self.added_seconds: defaultdict[int, float] = defaultdict(float)
        """Each site's CPU time, less that of its training."""
        self.bytes_up: Counter[int] = Counter()
        self._app = build_app([self._leave_out_training])
        self._contexts = {
            site: Context(RUN, site, {"partition-id": place}, RecordDict(), {})
            for place, site in enumerate(range(_FIRST_SITE, _FIRST_SITE + sites))
        }

    def clear_meters(self) -> None:
        self.added_seconds.clear()
        self.bytes_up.clear()

    def get_node_ids(self) -> list[int]:
        return list(self._contexts)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        # Strategies share records among messages, and SecAgg+'s mod changes what it is sent.
        return [self.deliver(copy.deepcopy(message)) for message in messages]

    def deliver(self, message: Message) -> Message:
        site = message.metadata.dst_node_id
        started = time.process_time()
        reply = self._app(message, self._contexts[site])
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

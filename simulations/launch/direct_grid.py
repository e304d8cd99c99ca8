"""As much of Flower's grid as a strategy uses, with the sites called in this process."""

from collections.abc import Iterable
from types import SimpleNamespace

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from flower_secure.flower.runtime import send_as

_RUN, _COORDINATOR, _FIRST_SITE = 1, 1, 101


class DirectGrid:
    """A site's node config has its `partition-id` and nothing else, so it names no ledger."""

    def __init__(self, app: ClientApp, sites: int) -> None:
        send_as(_RUN, _COORDINATOR)
        self.run, self._app = SimpleNamespace(run_id=_RUN), app
        self._contexts = {
            node: Context(_RUN, node, {"partition-id": place}, RecordDict(), {})
            for place, node in enumerate(range(_FIRST_SITE, _FIRST_SITE + sites))
        }

    def get_node_ids(self) -> list[int]:
        return list(self._contexts)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return [self.deliver(message) for message in messages]

    def deliver(self, message: Message) -> Message:
        return self._app(message, self._contexts[message.metadata.dst_node_id])

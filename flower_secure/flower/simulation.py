"""Flower's simulation engine, spared the work that it repeats for every node or message.

Flower finds a node's requests by checking all that wait, checks them all again whenever it looks
for replies, and pickles the ClientApp anew for each. Here each node has a queue, a look for replies
checks little else, and the app is pickled once.
"""

import pickle
from collections import deque
from datetime import UTC, datetime
from functools import lru_cache
from itertools import islice
from typing import Any

from flwr.app import Message
from flwr.server.superlink.linkstate.in_memory_linkstate import InMemoryLinkState
from flwr.simulation.ray_transport.ray_actor import BasicActorPool
from ray import cloudpickle

# Each look for replies also checks this many unanswered requests, to notice those that expired.
_UNANSWERED_CHECKED = 20

_store_request = InMemoryLinkState.store_message_ins
_get_requests = InMemoryLinkState.get_message_ins
_get_replies = InMemoryLinkState.get_message_res
_submit = BasicActorPool.submit
# The ids of the requests that each node has yet to take. A node's random id belongs to one run.
_queues: dict[int, deque[str]] = {}


def quicken_engine(on: bool = True) -> None:
    """Change the engine of this process, or change it back, while no message is on its way."""
    state: Any = InMemoryLinkState
    pool: Any = BasicActorPool
    state.store_message_ins = _put_in_queue if on else _store_request
    state.get_message_ins = _take_from_queue if on else _get_requests
    state.get_message_res = _get_present_replies if on else _get_replies
    pool.submit = _submit_pickled if on else _submit


def _put_in_queue(state: InMemoryLinkState, message: Message) -> str | None:
    if (message_id := _store_request(state, message)) is not None:
        _queues.setdefault(message.metadata.dst_node_id, deque()).append(message_id)
    return message_id


def _take_from_queue(state: InMemoryLinkState, node_id: int, limit: int | None) -> list[Message]:
    taken: list[Message] = []
    while _queues.get(node_id) and len(taken) != limit:
        message_id = _queues[node_id].popleft()
        state._check_stored_messages({message_id})  # This deletes it if it has expired.
        if (message := state.message_ins_store.get(message_id)) is not None:
            message.metadata.delivered_at = datetime.now(UTC).isoformat()
            taken.append(message)
    return taken


def _get_present_replies(
    state: InMemoryLinkState, message_ids: set[str], run_id: int
) -> list[Message]:
    with state.lock:
        answered = message_ids.intersection(state.message_ins_id_to_message_res_id)
        return _get_replies(state, {*answered, *islice(message_ids, _UNANSWERED_CHECKED)}, run_id)


@lru_cache(maxsize=1)
class _Pickled:
    """Stands for an object on its way to Ray's workers, which each time get a fresh copy of it."""

    def __init__(self, thing: object) -> None:
        self._bytes = cloudpickle.dumps(thing)  # type: ignore[no-untyped-call]

    def __reduce__(self) -> tuple[object, tuple[bytes]]:
        return pickle.loads, (self._bytes,)


def _submit_pickled(pool: BasicActorPool, call: object, job: Any) -> Any:
    pickled: Any = (_Pickled(job[0]), *job[1:])
    return _submit(pool, call, pickled)


def main() -> None:
    """Do as the command `flwr-simulation` does, with these changes."""
    from flwr.simulation.app import flwr_simulation

    quicken_engine()
    flwr_simulation()

"""A node's task and its answer, as bytes that pass between the node and a worker.

The node only carries them. Nothing of a message or a bundle is parsed outside the worker, but for
the message's head.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Self, cast

import msgpack
from flwr.app import Context, Error, Message, RecordDict, UserConfig
from flwr.app.message import remove_content_from_message
from flwr.common import serde
from flwr.common.config import get_fused_config_from_fab
from flwr.proto.message_pb2 import Message as MessageProto
from flwr.proto.recorddict_pb2 import RecordDict as RecordDictProto
from flwr.proto.run_pb2 import Run as RunProto
from flwr.supercore.constant import TaskType
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_tree,
    no_object_id_recompute,
)
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supercore.run import Run

from flower_secure.flower.runtime import send_as


@dataclass(frozen=True, repr=False)
class _Packed:
    def to_bytes(self) -> bytes:
        """Write the fields."""
        return cast(bytes, msgpack.packb([vars(self)[each.name] for each in fields(self)]))

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Undo `to_bytes`."""
        return cls(*msgpack.unpackb(data))


@dataclass(frozen=True, repr=False)
class Answer(_Packed):
    """A reply in the parts that a SuperLink takes, and the `Context.state` to keep.

    The node holds it back until `leaves_at`, a `time.monotonic`.
    """

    head: bytes
    tree: bytes
    objects: dict[str, bytes]
    state: bytes
    leaves_at: float = 0.0

    @classmethod
    def of(cls, reply: Message, state: bytes) -> "Answer":
        """Take a reply apart."""
        reply.metadata.__dict__["_message_id"] = reply.object_id
        head = serde.message_to_proto(remove_content_from_message(reply)).SerializeToString()
        with no_object_id_recompute():
            objects = {name: part.deflate() for name, part in get_all_nested_objects(reply).items()}
            return cls(head, get_object_tree(reply).SerializeToString(), objects, state)


@dataclass(frozen=True, repr=False)
class NodeTask(_Packed):
    """One message, its run, and the bundle that the coordinator wants it answered by."""

    node: int
    run: bytes
    bundle: bytes
    head: bytes
    objects: dict[str, bytes]
    state: bytes = b""

    @property
    def series(self) -> int:
        """The runs of one series share their `Context.state`."""
        return self._run.series_id

    @property
    def run_id(self) -> int:
        """The run that the message says it belongs to."""
        return self._head.metadata.run_id

    @property
    def overrides(self) -> UserConfig:
        """The run config that the coordinator gave."""
        return self._run.override_config

    @property
    def is_for_client_app(self) -> bool:
        """Whether it is the kind of task that a ClientApp answers."""
        return self._run.primary_task_type != TaskType.AGENT_APP

    def run_config(self) -> UserConfig:
        """Return this bundle's own config, with the run's overrides."""
        return get_fused_config_from_fab(self.bundle, self._run)

    def open(self, node_config: Mapping[str, bool | int | float | str]) -> tuple[Message, Context]:
        """Return the message, and a context that has no run config yet. It can be done once."""
        sent = self._head.metadata
        send_as(sent.run_id, self.node)
        message = cast(Message, inflate_object_from_contents(sent.message_id, self.objects))
        message.metadata.__dict__["_message_id"] = sent.message_id
        state = serde.recorddict_from_proto(RecordDictProto.FromString(self.state))
        config = dict(node_config)
        return message, Context(sent.run_id, self.node, config, state, {}, series_id=self.series)

    def answer(self, reply: Message, state: RecordDict) -> Answer:
        """Pack what the app gave."""
        return Answer.of(reply, serde.recorddict_to_proto(state).SerializeToString())

    def failure(self, code: int, reason: str) -> Answer:
        """Answer with an error, and keep the state as it was."""
        reply, sent = Message(Error(code, reason), reply_to=self._head), self._head.metadata
        reply.metadata.created_at, reply.metadata.ttl = sent.created_at, sent.ttl
        return Answer.of(reply, self.state)

    @cached_property
    def _run(self) -> Run:
        return serde.run_from_proto(RunProto.FromString(self.run))

    @cached_property
    def _head(self) -> Message:
        return serde.message_from_proto(MessageProto.FromString(self.head))

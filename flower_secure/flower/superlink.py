"""Flower's SuperLink as an ASGI app that keeps its state in memory and runs no code."""

import os
from base64 import b64decode
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey
from flwr.app import Message
from flwr.common.constant import NOOP_ACCOUNT_NAME, NOOP_FLWR_AID, TIMESTAMP_HEADER, Status
from flwr.proto.message_pb2 import ObjectTree
from flwr.server.superlink.linkstate.in_memory_linkstate import InMemoryLinkState
from flwr.server.superlink.linkstate.utils import create_message_error_unavailable_res_message
from flwr.supercore.constant import (
    FLEET_HTTP_PUBLIC_KEY_HEADER,
    FLEET_HTTP_SIGNATURE_HEADER,
    NodeStatus,
)
from flwr.supercore.primitives.asymmetric import public_key_to_bytes, verify_signature
from flwr.supercore.run import RunStatus
from flwr.superlink.main import create_app
from flwr.superlink.routers.fleet import node_auth

FLEET_PREFIX = "/v1/fleet"
# Flower admits a clock that is ahead by the first, or behind by their sum. Its own are 5 and 300.
_CLOCK_SECONDS = {"SYSTEM_TIME_TOLERANCE": 150, "TIMESTAMP_TOLERANCE": 155}


class SuperLink:
    """One that admits these nodes, by name, and no others."""

    def __init__(self, node_keys: Mapping[str, EllipticCurvePublicKey]) -> None:
        os.environ.pop("FLWR_DATABASE", None)
        vars(node_auth).update(_CLOCK_SECONDS)
        self.app = create_app()
        self.app.state.enable_supernode_auth = True
        factory = self.app.state.linkstate_factory
        self._state = factory.state_instance = _State(
            factory.federation_manager, factory.objectstore_factory.store()
        )
        self._members = {public_key_to_bytes(key): (name, key) for name, key in node_keys.items()}
        for written, (name, _) in self._members.items():
            self._state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, written, 0, name=name)

    def connected(self) -> list[str]:
        """Name the members whose nodes are there."""
        return sorted(node.name for node in self._state.get_node_info(statuses=[NodeStatus.ONLINE]))

    def signer(self, headers: Mapping[str, str]) -> tuple[str, float] | None:
        """Give the member that signed a request and the time on its clock, whatever that is."""
        try:
            name, key = self._members[b64decode(headers[FLEET_HTTP_PUBLIC_KEY_HEADER])]
            stamp, signature = headers[TIMESTAMP_HEADER], headers[FLEET_HTTP_SIGNATURE_HEADER]
            if verify_signature(key, stamp.encode(), b64decode(signature)):
                return name, datetime.fromisoformat(stamp).timestamp()
        except (KeyError, ValueError):
            pass
        return None


class _State(InMemoryLinkState):
    """Flower's state, changed so that any request or response may be lost on its way.

    Our node confirms a message before it starts on it, and polls only when it has nothing in hand.
    So a message is offered until it is confirmed, and never after: no task is done twice.
    """

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._uploading: dict[str, Message] = {}  # Replies that lack objects, by push session.
        self._yet_to_poll: set[int] = set()

    def activate_node(self, node_id: int, heartbeat_interval: float) -> bool:
        """Admit a node again if it may not have heard that it was admitted."""
        with self.lock:
            if super().activate_node(node_id, heartbeat_interval):
                self._yet_to_poll.add(node_id)
            return node_id in self._yet_to_poll

    def get_message_ins(
        self, node_id: int, limit: int | None, *, run_id: int | None = None
    ) -> list[Message]:
        """Offer again what the node has not confirmed, and report what it has left unanswered."""
        with self.lock:
            self._yet_to_poll.discard(node_id)
            for name, request in self.message_ins_store.items():
                sent = request.metadata
                if sent.dst_node_id != node_id or name in self.message_ins_id_to_message_res_id:
                    continue
                if name in self.object_store:
                    sent.delivered_at = ""
                else:
                    lost = create_message_error_unavailable_res_message(sent, "node_unavail")
                    self._store_generated_message(lost)
                    self.message_res_store[lost.metadata.message_id] = lost
                    self.message_ins_id_to_message_res_id[name] = lost.metadata.message_id
            return super().get_message_ins(node_id, limit, run_id=run_id)

    def store_message_and_object_tree(
        self, message: Message, object_tree: ObjectTree, session_id: str
    ) -> tuple[bool, list[str]]:
        """Hold a reply back until it is whole. The grid would wait for it, and read no other."""
        if not (answered := message.metadata.reply_to_message_id):
            return super().store_message_and_object_tree(message, object_tree, session_id)
        with self.lock:
            if answered not in self.message_ins_store:
                return False, []
            if not (missing := self.preregister_object_tree(object_tree, session_id)):
                return self.store_message_res(message) is not None, []
            self._uploading[session_id] = message
            return True, missing

    def store_object(
        self, run_id: int, session_id: str, object_id: str, object_content: bytes
    ) -> bool:
        """Hand a reply on with its last object, which ends its session."""
        with self.lock:
            stored = super().store_object(run_id, session_id, object_id, object_content)
            is_last = stored and session_id not in self._object_push_sessions
            if is_last and (reply := self._uploading.pop(session_id, None)):
                self.store_message_res(reply)
            return stored

    def finish_task(self, task_id: int, sub_status: str, details: str) -> bool:
        """Free a run's messages as it ends."""
        if finished := super().finish_task(task_id, sub_status, details):
            self.cleanup_run(self.task_store[task_id].run_id)
        return finished

    def create_run(self, *args: Any, **kwargs: Any) -> int:
        """Forget the runs that have ended, and their bundles."""
        created = super().create_run(*args, **kwargs)
        ended = self.get_run_info(statuses=[Status.FINISHED])
        with self.lock_task_store, self.lock:
            for run in ended:
                self.cleanup_run(run.run_id)
                self.run_ids.pop(run.run_id, None)
                self.flwr_aid_to_run_ids[run.flwr_aid].discard(run.run_id)
                self.task_store.pop(run.primary_task_id or 0, None)
                self.run_series_store.pop(run.series_id, None)
                self.run_series_context_store.pop(run.series_id, None)
            for bundle in {*self.fab_store} - {each.run.fab_hash for each in self.run_ids.values()}:
                del self.fab_store[bundle]
            for session in {*self._uploading} - {*self._object_push_sessions}:
                del self._uploading[session]
        return created

    def get_run_status(self, run_ids: set[int]) -> dict[int, RunStatus]:
        """Tell a node that is late that a forgotten run has ended."""
        ended = dict.fromkeys(run_ids, RunStatus(Status.FINISHED, "", ""))
        return ended | super().get_run_status(run_ids)

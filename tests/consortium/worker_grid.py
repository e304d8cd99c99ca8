"""A grid whose sites are the real worker, called in this process, as a lying SuperLink could."""

import tempfile
from contextvars import copy_context
from pathlib import Path
from types import SimpleNamespace

from flwr.common.serde import run_to_proto
from flwr.proto.message_pb2 import Message as MessageProto
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supercore.run import Run

from flower_secure.clients import clock
from flower_secure.clients.node import worker
from flower_secure.clients.node.worker import Order
from flower_secure.flower.node_task import Answer, NodeTask
from flower_secure.flower.runtime import send_as


def task_of(message, bundle, state=b"", **claims):
    run = Run.create_empty(message.metadata.run_id)
    vars(run).update({"series_id": message.metadata.run_id, **claims})
    parts, written = Answer.of(message, b""), run_to_proto(run).SerializeToString()
    return NodeTask(message.metadata.dst_node_id, written, bundle, parts.head, parts.objects, state)


def reply_in(answer):
    name = MessageProto.FromString(answer.head).metadata.message_id
    return inflate_object_from_contents(name, answer.objects)


class WorkerGrid:
    def __init__(self, policies, bundle, run_id, **claims):
        self.run = SimpleNamespace(run_id=run_id)
        self._policies, self._bundle, self._claims = dict(enumerate(policies, 101)), bundle, claims
        self._states, self.answers = {}, []
        self.nodes = {}  # By policy: a real node, which answers in place of this process.
        send_as(run_id, 1)

    def get_node_ids(self):
        return list(self._policies)

    def send_and_receive(self, messages, *, timeout=None):
        return [self._deliver(message) for message in messages]

    def _send(self, written):
        self.answers.append(Answer.from_bytes(written))

    def _deliver(self, message):
        policy = self._policies[node := message.metadata.dst_node_id]
        task = task_of(message, self._bundle, self._states.get(node, b""), **self._claims)
        if policy in self.nodes:
            return reply_in(self.nodes[policy].answer(task))
        with tempfile.TemporaryDirectory() as folder:
            config = {"secure-policy": str(policy)}
            order = Order(policy=policy, node_config=config, folder=Path(folder))
            copy_context().run(worker.answer, order.model_dump_json(), task.to_bytes(), self._send)
        answer = self.answers[-1]
        clock.wait_until(answer.leaves_at)
        self._states[node] = answer.state
        send_as(self.run.run_id, 1)
        return reply_in(answer)

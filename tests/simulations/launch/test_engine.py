import time

import pytest
from flwr.app import Message, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.proto.task_pb2 import Task
from flwr.server.superlink.fleet.vce.vce_api import _register_nodes
from flwr.server.superlink.linkstate import LinkStateFactory
from flwr.server.superlink.linkstate.in_memory_linkstate import RunRecord
from flwr.supercore.constant import FLWR_IN_MEMORY_DB_NAME, NOOP_FEDERATION_ID
from flwr.supercore.object_store import ObjectStoreFactory
from flwr.supercore.run import Run
from flwr.superlink.federation import NoOpFederationManager
from flwr.superlink.grid.inmemory_grid import InMemoryGrid

from flower_secure.flower.runtime import send_as
from flower_secure.flower.simulation import quicken_engine
from flower_secure.simulations.launch.launcher import run_flower_app

NODES = 200
PYPROJECT = """
[project]
name = "probe"
version = "1.0.0"
[tool.flwr.app]
publisher = "tests"
components = {serverapp = "probe:server", clientapp = "probe:client"}
"""
APP = """
import time
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

client = ClientApp()
client.query()(lambda message, context: Message(RecordDict(), reply_to=message))
server = ServerApp()

@server.main()
def main(grid, context):
    while not (nodes := list(grid.get_node_ids())):
        time.sleep(0.1)
    replies = grid.send_and_receive([Message(RecordDict(), nodes[0], "query") for _ in range(3)])
    print("SEEN", sum(each.has_content() for each in replies), grid.state.get_message_ins.__name__)
    from flower_secure.flower.simulation import quicken_engine
    quicken_engine(False)
    print("UNDONE", grid.state.get_message_ins.__name__)
"""


@pytest.fixture
def grid():
    """Flower's own state and grid, set up as its engine does, with our changes."""
    states = LinkStateFactory(FLWR_IN_MEMORY_DB_NAME, NoOpFederationManager(), ObjectStoreFactory())
    run = Run.create_empty(1)
    run.primary_task_id, run.federation_id = 1, NOOP_FEDERATION_ID
    states.state().run_ids[1] = RunRecord(run=run)
    states.state().task_store[1] = Task(task_id=1, run_id=1)
    _register_nodes(NODES, states)
    grid = InMemoryGrid(states)
    grid.set_run(run)
    send_as(1, SUPERLINK_NODE_ID)
    quicken_engine()
    yield grid
    quicken_engine(False)


def ask(grid, nodes, ttl=None):
    return grid.push_messages([Message(RecordDict(), node, "query", ttl=ttl) for node in nodes])


def answer(grid, node):
    (request,) = grid.state.get_message_ins(node_id=node, limit=1)
    reply = Message(RecordDict(), reply_to=request)
    reply.metadata.__dict__["_message_id"] = f"to-{request.metadata.message_id}"
    assert grid.state.store_message_res(reply)


def test_a_node_gets_its_own_requests_once_and_in_order(grid):
    one, other, *_ = grid.get_node_ids()
    first, _, second = ask(grid, [one, other, one])
    turns = [grid.state.get_message_ins(node_id=one, limit=1) for _ in range(3)]
    assert [[each.metadata.message_id for each in turn] for turn in turns] == [
        [first],
        [second],
        [],
    ]


def test_an_exchange_checks_each_message_a_fixed_number_of_times(grid, monkeypatch):
    checked, check = [], grid.state._check_stored_messages
    monkeypatch.setattr(
        grid.state,
        "_check_stored_messages",
        lambda ids, *run: (checked.extend(ids), check(ids, *run)),
    )
    nodes = list(grid.get_node_ids())
    waiting = set(ask(grid, nodes))
    for node in nodes:
        answer(grid, node)
        (reply,) = grid.pull_messages(waiting)
        assert reply.metadata.src_node_id == node
        waiting.remove(reply.metadata.reply_to_message_id)
    assert 3 * NODES <= len(checked) <= 25 * NODES


def test_an_expired_request_is_not_delivered_and_its_sender_is_told(grid):
    node, *_ = grid.get_node_ids()
    sent = ask(grid, [node], ttl=0.2)
    time.sleep(0.2)
    assert grid.state.get_message_ins(node_id=node, limit=1) == []
    (reply,) = grid.pull_messages(sent)
    assert reply.has_error()


@pytest.mark.slow
def test_the_launcher_gives_any_app_the_queues(tmp_path):
    (tmp_path / "pyproject.toml").write_text(PYPROJECT)
    (tmp_path / "probe.py").write_text(APP)
    lines = []
    run_flower_app(tmp_path, {}, nodes=1, on_line=lines.append)
    assert "SEEN 3 _take_from_queue" in "\n".join(lines)
    assert "UNDONE get_message_ins" in "\n".join(lines)

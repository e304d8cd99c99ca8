"""The worker, against Flower's own Runtime API, filled as a lying SuperLink could fill it."""

import os
import socket
import subprocess
import sys
import threading

import pytest
import uvicorn
from flwr.app import Context, Message, Metadata, RecordDict
from flwr.cli.install import install_from_fab
from flwr.common.constant import ErrorCode
from flwr.supercore.constant import TaskType
from flwr.supercore.fab import Fab
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree
from flwr.supercore.object_store import ObjectStoreFactory
from flwr.supercore.run import Run
from flwr.supernode.main import create_app
from flwr.supernode.nodestate import NodeStateFactory

from flower_secure.clients.node.bundle import Bundle
from tests.consortium_files import make_consortium
from tests.deployment.federation import LOOPBACK, PATIENCE_SECONDS
from tests.deployment.marking_app import MarkingApp

pytestmark = pytest.mark.slow

RUN, NODE, SERIES = 7, 11, 13
SECRET = b"known to the SuperNode and its workers"


class Node:
    """The part of a SuperNode that faces its workers."""

    def __init__(self, folder, state, port):
        self.folder, self.state, self._port = folder, state, port
        self.files = make_consortium(folder / "consortium")
        (folder / "secret").write_bytes(SECRET)

    def approve(self, app):
        self.files.edit_policy("site-0", approved_bundles=[Bundle.build(app.folder).digest])

    def ask(self, app, kind=TaskType.CLIENT_APP, stored_config=None, **claims):
        """Have a worker answer one message for a run of this app."""
        run = Run.create_empty(RUN)
        run.fab_id, run.fab_version, run.series_id = "tests/marking", "1.0.0", SERIES
        run.fab_hash = self.state.store_fab(Fab("", Bundle.build(app.folder).content, {}))
        vars(run).update(claims)
        self.state.store_run(run)
        own = {"secure-policy": str(self.files.policy("site-0"))}
        context = Context(RUN, NODE, own, RecordDict(), stored_config or {}, series_id=SERIES)
        self.state.set_run_series_context(SERIES, context)
        self.state.create_task(task_type=kind, run_id=RUN, fab_hash=run.fab_hash)
        self._store_query()
        arguments = [self.folder / "secret", self.files.policy("site-0"), os.getpid(), self.folder]
        worker = [
            sys.executable,
            "-m",
            "flower_secure.clients.node.worker",
            f"{LOOPBACK}:{self._port}",
        ]
        subprocess.run([*worker, *map(str, arguments)], check=True, timeout=PATIENCE_SECONDS)
        (reply,) = self.state.get_messages_legacy(is_reply=True)
        return reply

    def _store_query(self):
        def query(message_id):
            metadata = Metadata(RUN, message_id, 1, NODE, "", "", 4e9, 3600.0, "query")
            return Message(content=RecordDict(), metadata=metadata)

        message = query(query("").object_id)
        self.state.store_message(message)
        self.state.object_store.preregister(RUN, get_object_tree(message))
        for object_id, part in get_all_nested_objects(message).items():
            self.state.object_store.put(object_id, part.deflate())


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setenv("FLWR_HOME", str(tmp_path / "flower"))
    factory = NodeStateFactory(ObjectStoreFactory())
    factory.state().set_node_id(NODE)
    server = uvicorn.Server(uvicorn.Config(create_app(factory, SECRET), log_config=None))
    with socket.create_server((LOOPBACK, 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        node = Node(tmp_path, factory.state(), listener.getsockname()[1])
        thread.start()
        yield node
        server.should_exit = True
        thread.join()


@pytest.fixture
def approved(node, tmp_path):
    app = MarkingApp(tmp_path / "approved")
    node.approve(app)
    return app


@pytest.fixture
def other(tmp_path):
    return MarkingApp(tmp_path / "other")


def test_an_approved_bundle_runs_with_its_own_config_and_the_runs_overrides(node, approved):
    reply = node.ask(approved, stored_config={"planted": 1}, override_config={"overridden": "yes"})
    assert not reply.has_error()
    assert approved.ran
    seen = node.state.get_run_series_context(SERIES).state["seen"]
    assert dict(seen) == {"word": "own", "overridden": "yes"}
    signed = node.state.get_run_series_context(SERIES).state["bundle"]["hash"]
    assert signed == Bundle.build(approved.folder).digest


def test_an_unapproved_bundle_is_not_even_unpacked(node, approved, other):
    error = node.ask(other).error
    assert error.code == ErrorCode.INVALID_FAB
    assert f"approved-bundles does not list {Bundle.build(other.folder).digest}" in error.reason
    assert not other.ran
    assert set(node.folder.rglob("marking_client.py")) == {approved.client, other.client}
    assert '"unapproved-bundle"' in (node.files.folder / "site-0" / "audit.jsonl").read_text()


def test_the_hash_comes_from_the_bytes_and_not_from_their_label(node, approved, other, monkeypatch):
    label, content = Bundle.build(approved.folder).digest, Bundle.build(other.folder).content
    monkeypatch.setattr(node.state, "get_fab", lambda _: Fab(label, content, {}))
    assert node.ask(approved).error.code == ErrorCode.INVALID_FAB
    assert not other.ran


def test_the_stated_version_cannot_lead_to_a_bundle_installed_earlier(node, approved, other):
    earlier = install_from_fab(Bundle.build(other.folder).content, skip_prompt=True)
    # Flower's own loader looks for NAME.VERSION.HASH, with the first two as the run states them.
    earlier.rename(earlier.with_name(f"tests.marking.2.{Bundle.build(approved.folder).digest[:8]}"))
    assert not node.ask(approved, fab_version="2").has_error()
    assert approved.ran
    assert not other.ran


def test_an_agent_task_is_refused_even_with_an_approved_bundle(node, approved):
    error = node.ask(approved, TaskType.AGENT_APP).error
    assert "runs ClientApps only" in error.reason
    assert not approved.ran


def test_nothing_runs_under_a_policy_that_cannot_be_read(node, approved):
    node.files.edit_policy("site-0", mistyped=1)
    assert node.ask(approved).error.reason == "flower-secure: site-error"
    assert not approved.ran


def test_what_an_app_raises_on_import_stays_at_the_site(node, other):
    other.client.write_text("raise ValueError('Jane Doe')")
    node.approve(other)
    error = node.ask(other).error
    assert error.code == ErrorCode.LOAD_CLIENT_APP_EXCEPTION
    assert "Jane Doe" not in error.reason

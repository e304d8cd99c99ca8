"""A node's workers, given tasks as a lying SuperLink could make them."""

import json
import threading
from dataclasses import replace

import psutil
import pytest
from flwr.app import Message, RecordDict
from flwr.cli.install import install_from_fab
from flwr.common.constant import ErrorCode
from flwr.common.serde import recorddict_from_proto
from flwr.proto.recorddict_pb2 import RecordDict as RecordDictProto
from flwr.supercore.constant import TaskType

from flower_secure.clients.node.supernode import Node
from flower_secure.flower.fab import Bundle
from flower_secure.flower.runtime import send_as
from flower_secure.trust.identity import PASSPHRASE_VARIABLE
from flower_secure.trust.policy import load_policy
from tests.consortium.worker_grid import reply_in, task_of
from tests.consortium_files import PASSPHRASE, make_consortium
from tests.deployment.marking_app import MarkingApp

pytestmark = pytest.mark.slow

RUN, NODE = 7, 11


class Site:
    def __init__(self, folder):
        self.files = make_consortium(folder / "consortium", passphrase_file=None)
        policy = load_policy(self.files.policy("site-0"))
        self.node = Node(policy, {"secure-policy": str(policy.path)}, PASSPHRASE.encode())

    def approve(self, app):
        self.files.edit_policy("site-0", approved_bundles=[Bundle.build(app.folder).digest])

    def ask(self, app, **claims):
        """Have a worker answer one message for a run of this app."""
        send_as(RUN, 1)
        query = Message(RecordDict(), dst_node_id=NODE, message_type="query")
        answer = self.node.answer(task_of(query, Bundle.build(app.folder).content, **claims))
        self.state = recorddict_from_proto(RecordDictProto.FromString(answer.state))
        return reply_in(answer)


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(PASSPHRASE_VARIABLE, PASSPHRASE)
        site = Site(tmp_path_factory.mktemp("node"))
    yield site
    site.node.close()


@pytest.fixture
def approved(node, tmp_path):
    app = MarkingApp(tmp_path / "approved")
    node.approve(app)
    return app


@pytest.fixture
def other(tmp_path):
    return MarkingApp(tmp_path / "other")


def test_an_approved_bundle_runs_with_its_own_config_and_the_runs_overrides(node, approved):
    assert not node.ask(approved, override_config={"overridden": "yes"}).has_error()
    assert approved.ran
    assert dict(node.state["seen"]) == {"word": "own", "overridden": "yes"}
    assert node.state["bundle"]["hash"] == Bundle.build(approved.folder).digest


def test_an_unapproved_bundle_never_runs(node, approved, other):
    error = node.ask(other).error
    assert error.code == ErrorCode.INVALID_FAB
    assert f"approved-bundles does not list {Bundle.build(other.folder).digest}" in error.reason
    assert not other.ran
    assert '"unapproved-bundle"' in (node.files.folder / "site-0" / "audit.jsonl").read_text()


def test_the_hash_comes_from_the_bytes_and_not_from_their_label(node, approved, other):
    label = Bundle.build(approved.folder).digest
    assert node.ask(other, fab_hash=label).error.code == ErrorCode.INVALID_FAB
    assert not other.ran


def test_the_stated_version_cannot_lead_to_a_bundle_installed_earlier(node, approved, other):
    earlier = install_from_fab(Bundle.build(other.folder).content, skip_prompt=True)
    # Flower's own loader looks for NAME.VERSION.HASH, with the first two as the run states them.
    earlier.rename(earlier.with_name(f"tests.marking.2.{Bundle.build(approved.folder).digest[:8]}"))
    assert not node.ask(approved, fab_version="2").has_error()
    assert approved.ran
    assert not other.ran


def test_an_agent_task_is_refused_even_with_an_approved_bundle(node, approved):
    error = node.ask(approved, primary_task_type=TaskType.AGENT_APP).error
    assert "runs ClientApps only" in error.reason
    assert not approved.ran


def test_nothing_runs_under_a_policy_that_cannot_be_read(node, approved):
    node.files.edit_policy("site-0", mistyped=1)
    reason = node.ask(approved).error.reason
    node.files.edit_policy("site-0", mistyped=None)
    assert reason == "flower-secure: site-error"
    assert not approved.ran


def test_what_an_app_raises_on_import_stays_at_the_site(node, other):
    other.client.write_text("raise ValueError('Jane Doe')")
    node.approve(other)
    error = node.ask(other).error
    assert error.code == ErrorCode.LOAD_CLIENT_APP_EXCEPTION
    assert "Jane Doe" not in error.reason


WITNESS = """
import json, os, random
import numpy as np
import torch
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flower_secure.privacy import noise

app = ClientApp()

@app.query()
def query(message, context):
    seen = {
        "process": os.getpid(),
        "folder": os.path.dirname(__file__),
        "python": random.random(),
        "numpy": np.random.random(),
        "torch": torch.rand(1, dtype=torch.float64).item(),
        "noise": noise.gaussian(1)[0],
    }
    found = hasattr(np, "left_behind") or "LEFT_BEHIND" in os.environ
    np.left_behind = os.environ["LEFT_BEHIND"] = "yes"
    told = ConfigRecord({"seen": json.dumps(seen), "found": found, "parent": os.getppid()})
    return Message(RecordDict({"told": told}), reply_to=message)
"""


def test_two_tasks_share_no_state_and_no_random_stream(node, other):
    other.client.write_text(WITNESS)
    node.approve(other)
    first, second = (node.ask(other).content["told"] for _ in range(2))
    assert not first["found"]
    assert not second["found"]
    ones, others = json.loads(first["seen"]), json.loads(second["seen"])
    assert [name for name in ones if ones[name] == others[name]] == []
    warm = psutil.Process(first["parent"])
    assert second["parent"] == warm.pid
    assert PASSPHRASE_VARIABLE not in warm.environ()
    assert not [file for file in warm.open_files() if str(node.files.folder) in file.path]


def test_a_task_that_kills_its_process_or_the_warm_one_does_not_stop_the_node(node, other):
    other.client.write_text("import os; os.kill(os.getppid(), 9); os.kill(os.getpid(), 9)")
    node.approve(other)
    assert node.ask(other).error.reason == "flower-secure: site-error"
    other.client.write_text(WITNESS)
    node.approve(other)
    assert not node.ask(other).has_error()


def test_a_task_is_not_lost_to_a_warm_process_that_is_slow_to_die(node, other):
    other.client.write_text(WITNESS)
    node.approve(other)
    warm = psutil.Process(node.ask(other).content["told"]["parent"])
    # Stopped, it looks alive and takes no task, as a killed one does while its memory is freed.
    warm.suspend()
    threading.Timer(2, warm.kill).start()
    assert node.ask(other).content["told"]["parent"] != warm.pid


def test_a_task_that_no_worker_can_open_gets_an_error(node, approved):
    send_as(RUN, 1)
    query = Message(RecordDict(), dst_node_id=NODE, message_type="query")
    task = replace(task_of(query, Bundle.build(approved.folder).content), objects={})
    assert reply_in(node.node.answer(task)).error.reason == "flower-secure: site-error"
    assert not approved.ran

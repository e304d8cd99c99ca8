"""An approved app that fails where `secure_mod` cannot catch it."""

import sys
from contextlib import closing

import pytest
from flwr.app import Message, RecordDict

from flower_secure.clients.node.bundle import Bundle
from flower_secure.clients.node.supernode import Node
from flower_secure.flower.task_identity import send_as
from flower_secure.trust.policy import load_policy
from tests.consortium.worker_grid import WorkerGrid, reply_in, task_of
from tests.consortium_files import PASSPHRASE
from tests.deployment.marking_app import MarkingApp

APP = """
from flwr.clientapp import ClientApp
from flower_secure.clients import secure_mod
from flower_secure.errors import FileError

app = ClientApp(mods=[secure_mod])
"""
FAULTS = {
    "lifespan": "@app.lifespan()\ndef read(context):\n    float('patient 4711')\n    yield\n",
    "import": "float('patient 4711')\n",
    "file on import": "raise FileError('patient 4711')\n",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_its_text_stays_at_the_site_and_the_refusal_is_recorded(parties, caplog, request, fault):
    request.addfinalizer(lambda: sys.modules.pop("marking_client", None))
    app = MarkingApp(parties.folder / "app")
    app.client.write_text(APP + FAULTS[fault])
    parties.approve(app.folder, "--epsilon", 1, at=["north"])
    grid = WorkerGrid([parties.site("north").policy], Bundle.build(app.folder).content, 77)
    (reply,) = grid.send_and_receive([Message(RecordDict(), 101, "train")])
    assert "patient 4711" in caplog.text
    assert "4711" not in reply.error.reason
    (recorded,) = parties.statement("north").exact
    assert (recorded.kind, recorded.names) == ("refusal", ("site-error",))
    assert parties.refusals("north") == ["site-error"]


@pytest.mark.slow
def test_the_death_of_its_process_is_recorded_and_it_is_not_run_again(parties):
    app, tally = MarkingApp(parties.folder / "app"), parties.folder / "tally"
    app.client.write_text(f"import os\nprint(file=open({str(tally)!r}, 'a', 1))\nos._exit(1)")
    parties.approve(app.folder, "--epsilon", 1, at=["north"])
    policy = load_policy(parties.site("north").policy)
    send_as(77, 1)
    task = task_of(Message(RecordDict(), 101, "train"), Bundle.build(app.folder).content)
    with closing(Node(policy, {"secure-policy": str(policy.path)}, PASSPHRASE.encode())) as node:
        assert reply_in(node.answer(task)).error.reason == "flower-secure: site-error"
    assert tally.read_text() == "\n"
    (recorded,) = parties.statement("north").exact
    assert (recorded.kind, recorded.names) == ("refusal", ("site-error",))
    assert parties.refusals("north") == ["site-error"]

"""An approved app that fails where `secure_mod` cannot catch it."""

import sys
import time
from contextlib import closing

import pytest
from flwr.app import Message, RecordDict

from flower_secure.clients import clock
from flower_secure.clients.node.supernode import Node
from flower_secure.flower.fab import Bundle
from flower_secure.flower.runtime import ErrorCode, send_as
from flower_secure.trust.policy import load_policy
from tests.consortium.worker_grid import WorkerGrid, reply_in, task_of
from tests.consortium_files import PASSPHRASE
from tests.deployment.marking_app import MarkingApp

APP = """
from flwr.clientapp import ClientApp
from flower_secure.clients import secure_mod
from flower_secure.errors import FileError, Refusal

app = ClientApp(mods=[secure_mod])
"""


@pytest.fixture(autouse=True)
def _imported_well_at_the_approval(monkeypatch):
    monkeypatch.setattr(Bundle, "import_failure", lambda bundle: None)


FAULTS = {
    "lifespan": "@app.lifespan()\ndef read(context):\n    float('patient 4711')\n    yield\n",
    "import": "float('patient 4711')\n",
    "file on import": "raise FileError('patient 4711')\n",
    "refusal on import": "raise Refusal('no-4711', 'patient 4711')\n",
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


DIES = """
import os, time
print(file=open({tally!r}, "a", 1))
# As a worker of a pool, the child outlives its parent. It ends when the tally is removed.
if not os.fork():
    deadline = time.monotonic() + 120
    while os.path.exists({tally!r}) and time.monotonic() < deadline:
        time.sleep(0.1)
    print("gave up", file=open({tally!r}, "r+", 1))
os._exit(1)
"""


@pytest.mark.slow
def test_the_death_of_its_process_is_recorded_and_padded_and_it_is_not_run_again(
    parties, request, monkeypatch
):
    monkeypatch.setattr(clock, "time", time)
    app, tally = MarkingApp(parties.folder / "app"), parties.folder / "tally"
    request.addfinalizer(tally.unlink)
    app.client.write_text(DIES.format(tally=str(tally)))
    parties.approve(app.folder, "--epsilon", 1, at=["north"])
    policy, seconds = load_policy(parties.site("north").policy), 5
    policy.path.write_text(f"reply-seconds = {seconds}\n{policy.path.read_text()}")
    config = {"secure-policy": str(policy.path)}
    send_as(77, 1)
    task = task_of(Message(RecordDict(), 101, "train"), Bundle.build(app.folder).content)
    with closing(Node(policy, config, PASSPHRASE.encode())) as node:
        # Only the second is sure not to have waited for the warm process's imports.
        for _ in range(2):
            started = time.monotonic()
            assert reply_in(node.answer(task)).error.reason == "flower-secure: site-error"
        assert time.monotonic() - started >= seconds
    assert tally.read_text() == "\n\n"
    (recorded,) = parties.statement("north").exact
    assert (recorded.kind, recorded.names) == ("refusal", ("site-error",))
    assert parties.refusals("north") == ["site-error"] * 2


def test_a_failure_after_the_mods_own_wait_is_not_padded_again(parties, request, now):
    request.addfinalizer(lambda: sys.modules.pop("marking_client", None))
    app, site = MarkingApp(parties.folder / "app"), parties.site("north")
    fails_last = "@app.lifespan()\ndef read(context):\n    yield\n    float('late')\n"
    app.client.write_text(APP + fails_last + "@app.train()\ndef train(message, context): ...\n")
    parties.approve(app.folder, "--epsilon", 1, at=["north"])
    site.policy.write_text("reply-seconds = 10\n" + site.policy.read_text())
    grid = WorkerGrid([site.policy], Bundle.build(app.folder).content, 77)
    (reply,) = grid.send_and_receive([Message(RecordDict(), 101, "train")])
    assert reply.error.code == ErrorCode.CLIENT_APP_RAISED_EXCEPTION
    assert now.elapsed == pytest.approx(11, abs=0.1)

"""What a real site loads, in its node, its warm process and its workers."""

import re
import subprocess
import sys
from contextlib import closing

import pytest

from flower_secure.clients.node.supernode import Node
from flower_secure.consortium.running import read_job
from flower_secure.trust.policy import load_policy
from tests.consortium.parties import ODDS
from tests.consortium.test_approvals import Coordinator, grid_for
from tests.consortium.test_snapshots import TRAINING, approval_of, rewrite, train
from tests.consortium_files import PASSPHRASE

COMMANDS = """
import sys
import flower_secure.cli.main, flower_secure.clients.node.supernode
from flower_secure.consortium import approving, running, snapshots, status
from flower_secure.consortium.jobs import bundle, study, training
from flower_secure.training import coordinator, scoring
print([name for name in sys.modules if name.startswith(("torch", "flower_secure.simulations"))])
"""


def test_the_commands_of_a_site_and_a_consortium_load_neither_torch_nor_the_simulation():
    ended = subprocess.run([sys.executable, "-c", COMMANDS], capture_output=True, text=True)
    assert ended.stdout == "[]\n", ended.stderr


@pytest.mark.slow
def test_a_node_loads_torch_only_once_it_may_train_and_never_the_simulation(
    parties, monkeypatch, capfd
):
    def loaded():
        return set(re.findall(r"^import '([\w.]+)'", capfd.readouterr().err, re.MULTILINE))

    # The warm process and its workers then name each module that they load.
    monkeypatch.setenv("PYTHONVERBOSE", "1")
    path = parties.site("north").policy
    path.write_text(f"reply-seconds = 0\n{path.read_text()}")
    with closing(
        Node(load_policy(path), {"secure-policy": str(path)}, PASSPHRASE.encode())
    ) as node:
        parties.approve(plan := parties.plan(ODDS))
        coordinator = Coordinator(parties, plan)
        coordinator.grid.nodes[path] = node
        assert coordinator.add_up(coordinator.first_asks())
        for_study = loaded()
        assert "flower_secure.clients.node.study_app" in for_study
        assert "torch" not in for_study

        for name in ("north", "south", "west"):
            for file in parties.site(name).approvals.glob("*.json"):
                file.unlink()
        parties.approve(plan := parties.plan(training=TRAINING))
        released = {"app": "flower_secure.simulations.client_app:app"}
        rewrite(parties, terms=approval_of(parties).terms.model_copy(update=released))
        grid = grid_for(parties, read_job(plan, parties.hub.read_roster()))
        grid.nodes[path], spent = node, parties.statement("north").epsilon
        train(parties, plan, grid)
    assert parties.statement("north").epsilon > spent
    assert {"torch", "flower_secure.training.site_training"} <= (for_training := loaded())
    assert "flower_secure.simulations" not in for_study | for_training

"""`simulate` on a Ray cluster that it did not start: a head and a worker node on loopback."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress

import psutil
import pytest

from flower_secure.errors import SettingError
from flower_secure.privacy.ledger_statement import read_statements
from flower_secure.simulations.launch.offline import prepare_offline_home
from flower_secure.simulations.launch.simulate import run_simulation
from flower_secure.training.settings import Settings

LOOPBACK = "127.0.0.1"
# `ray start` joins no second node while Ray is kept on loopback. This class of Ray's does.
CLUSTER = """
import signal
from ray.cluster_utils import Cluster

cluster = Cluster()
nodes = [cluster.add_node(num_cpus=0, include_dashboard=False), cluster.add_node(num_cpus=1)]
raylets = [node.all_processes["raylet"][0].process.pid for node in nodes]
print("READY", cluster.address, *raylets, flush=True)
signal.pause()
"""


@pytest.fixture
def cluster():
    """The address, and the process ids of the head's raylet and the worker's.

    The guard ends all that the cluster started, by process id, when its input closes.
    """
    command = [sys.executable, "-P", "-m", "flower_secure.simulations.launch.process_guard"]
    # Ray's sockets need a short path. As on other machines, it is not the run's temporary folder.
    with (
        tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as folder,
        subprocess.Popen(
            [*command, sys.executable, "-c", CLUSTER],
            env=os.environ | {"TMPDIR": folder, "RAY_TMPDIR": folder},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as guard,
    ):
        address, *raylets = next(x for x in guard.stdout if x.startswith("READY")).split()[1:]
        assert address.startswith(LOOPBACK)
        yield address, *map(int, raylets)


def descendants(pid):
    """The command lines of all that a process has started."""
    found = []
    for child in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            found.append(" ".join(child.cmdline()))
    return "\n".join(found)


@pytest.mark.slow
def test_the_sites_run_on_the_worker_node_and_the_cluster_outlives_the_run(tmp_path, cluster):
    address, head, worker = cluster
    command = ["flower-secure", "simulate", "--ray-address", address, "--sites", "3"]
    command += ["--aggregation", "secret-share", "--rounds", "4"]
    for ledger in ([], ["--ledger", "shared"]):
        with subprocess.Popen(
            [*command, *ledger], cwd=tmp_path, stdout=subprocess.PIPE, text=True
        ) as run:
            in_training = [
                [descendants(pid) for pid in (worker, head, run.pid)]
                for line in run.stdout
                if line.startswith("Round 1/4: 3 of 3 sites")
            ]
        assert run.returncode == 0
        (seen,) = in_training
        assert ["ray::ClientAppActor" in each for each in seen] == [True, False, False]
        summary = json.loads((tmp_path / "out/summary.json").read_text())
        assert summary["rounds"] == 4
        assert 0.49 < summary["epsilon"] <= 0.5
    (kept,) = read_statements(tmp_path / "shared/site-2.sqlite")
    assert kept.epsilon == pytest.approx(summary["epsilon"])


def test_an_address_without_a_head_is_refused_before_anything_starts(tmp_path):
    with socket.socket() as closed:
        closed.bind((LOOPBACK, 0))
        address = f"{LOOPBACK}:{closed.getsockname()[1]}"
        with pytest.raises(SettingError, match=r"ray-address .* running head"):
            run_simulation(Settings(out=str(tmp_path / "out")), ray_address=address)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("address", "leaves"), [(None, "0"), ("127.0.0.1:6379", "0"), ("head.invalid:6379", "1")]
)
def test_ray_leaves_loopback_only_for_a_head_that_is_elsewhere(tmp_path, address, leaves):
    assert prepare_offline_home(tmp_path, address)["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == leaves

"""A real SuperLink and SuperNodes on loopback, set up by the commands of docs/how-to/deployment.md.

    with Federation(folder) as federation:
        sites = [federation.add_site(name, {"weight": 10}) for name in ("a", "b", "c")]
        federation.start(*sites)
        status, details = federation.run(app, {"rounds": 1}).finish()

Each party has a folder and a home of its own. Leaving the block ends every process.
"""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import tomli_w

from flower_secure.simulations.launch.offline import prepare_offline_home
from tests.deployment.manual import commands

LOOPBACK = "127.0.0.1"
# Only a guard against a hang.
PATIENCE_SECONDS = 900
_CONNECTED = "SuperNode ID"


class Process:
    """Commands running in the background, with their output in a file."""

    def __init__(self, script, log_path, environment):
        self._log_path = log_path
        guard = [sys.executable, "-P", "-m", "flower_secure.simulations.launch.process_guard"]
        with log_path.open("w") as log:
            self._guard = subprocess.Popen(
                [*guard, "bash", "-euc", script],
                cwd=log_path.parent,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def guard_id(self):
        return self._guard.pid

    @property
    def log(self):
        return self._log_path.read_text(encoding="utf-8", errors="replace")

    @property
    def ended(self):
        return self._guard.poll() is not None

    def wait_until(self, condition):
        """Wait for a condition. Fail with the log if the commands end first."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            hopeless = self.ended or time.monotonic() > deadline
            if condition():
                return
            if hopeless:
                raise AssertionError(f"waited in vain on {self._log_path}:\n{self.log}")
            time.sleep(0.2)

    def kill(self):
        """Send SIGKILL to the commands and to all that they started."""
        self._guard.stdin.close()
        self._guard.wait()


class Party:
    """One machine of the federation, which follows the manual in its own folder."""

    def __init__(self, folder, variables, cleanup):
        folder.mkdir(parents=True)
        self.folder = folder
        self.environment = os.environ | prepare_offline_home(folder) | variables
        self.environment |= {"PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1", "COLUMNS": "200"}
        self._cleanup = cleanup

    def follow(self, heading, flags=(), **variables):
        """Run a section's commands to their end, and return what they printed."""
        done = subprocess.run(
            ["bash", "-euc", _script(heading, flags)],
            cwd=self.folder,
            env=self.environment | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            timeout=PATIENCE_SECONDS,
        )
        assert done.returncode == 0, f"{heading}:\n{done.stdout}{done.stderr}"
        return done.stdout

    def launch(self, heading, flags=(), **variables):
        """Start a section's commands in the background."""
        number = len(list(self.folder.glob("*.log")))
        log_path = self.folder / f"{number}-{heading.split()[-1].lower()}.log"
        process = Process(_script(heading, flags), log_path, self.environment | variables)
        self._cleanup.callback(process.kill)
        return process


@dataclass
class Site:
    """A site with its key. Changes to `config`, `flags` and `heading` apply at its next start."""

    party: Party
    config: dict
    flags: tuple
    node_id: int | None = None
    process: Process | None = None
    heading: str = "Start the SuperNode"

    def launch(self):
        """Start the SuperNode, without waiting for it to connect."""
        config = " ".join(f"{key}={json.dumps(value)}" for key, value in self.config.items())
        self.process = self.party.launch(
            self.heading, self.flags, NODE_PORT=str(free_port()), NODE_CONFIG=config
        )

    def connects(self):
        """Wait until the SuperNode has connected or given up, and say which."""
        self.process.wait_until(lambda: self.process.ended or _CONNECTED in self.process.log)
        return _CONNECTED in self.process.log


@dataclass
class Run:
    """A `flwr run` in progress."""

    coordinator: Party
    process: Process

    @property
    def id(self):
        started = re.search(r"started run (\d+)", self.process.log)
        assert started, self.process.log
        return started[1]

    def finish(self):
        """Wait for the end, and return Flower's status of the run and its details."""
        self.process.wait_until(lambda: self.process.ended)
        runs = json.loads(self.coordinator.follow("See how it ended"))["runs"]
        (run,) = (run for run in runs if str(run["run-id"]) == self.id)
        return run["status"], run["status-details"]


class Federation:
    """A SuperLink with TLS and node authentication. `flags` go to `flower-superlink`."""

    def __init__(self, folder, flags=()):
        self._folder, self._flags, self._cleanup = Path(folder), flags, ExitStack()
        self._port = free_port()
        self._variables = {"ADDRESS": LOOPBACK, "PORT": str(self._port)}
        self.coordinator = Party(self._folder / "coordinator", self._variables, self._cleanup)

    def __enter__(self):
        self.coordinator.follow("Make the certificates")
        self.coordinator.follow("Name the connection")
        with ExitStack() as on_failure:
            on_failure.push(self)
            superlink = self.coordinator.launch("Start the SuperLink", self._flags)
            superlink.wait_until(lambda: _is_listening(self._port))
            on_failure.pop_all()
        return self

    def __exit__(self, *exception):
        self._cleanup.close()

    def add_party(self, name, **variables):
        """Make a further machine, with nothing on it."""
        return Party(self._folder / name, self._variables | variables, self._cleanup)

    def add_site(self, name, config=None, flags=(), register=True):
        """Make a site, not yet started. `flags` go to `flower-supernode`."""
        party = self.add_party(name, SITE=name)
        shutil.copy(self.coordinator.folder / "ca.crt", party.folder)
        party.follow("Make the site's key")
        site = Site(party, dict(config or {}), tuple(flags))
        if register:
            shutil.copy(party.folder / f"{name}.pub", self.coordinator.folder)
            printed = self.coordinator.follow("Register the site", ["--format", "json"], SITE=name)
            site.node_id = int(json.loads(printed)["node-id"])
        return site

    def start(self, *sites):
        """Start SuperNodes, and wait until all are connected."""
        for site in sites:
            site.launch()
        for site in sites:
            assert site.connects(), site.process.log

    def run(self, app, run_config=None):
        """Start the app in a folder, and return at once."""
        flags = []
        if run_config:
            overrides = self.coordinator.folder / "run-config.toml"
            overrides.write_text(tomli_w.dumps(run_config), encoding="utf-8")
            flags = ["--run-config", str(overrides)]
        return Run(self.coordinator, self.coordinator.launch("Run the app", flags, APP=str(app)))


def _script(heading, flags):
    return f"{commands(heading)} {shlex.join(flags)}".rstrip()


def free_port():
    with socket.create_server((LOOPBACK, 0)) as server:
        return server.getsockname()[1]


def _is_listening(port):
    with socket.socket() as client:
        return client.connect_ex((LOOPBACK, port)) == 0

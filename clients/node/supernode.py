"""A node that takes the place of Flower's SuperNode, and runs only what its site approves.

It carries messages and holds the node's key. Each task goes to a new process and a new folder.
"""

import logging
import os
import shutil
import tempfile
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from flower_secure.clients.clock import wait_until
from flower_secure.clients.node.warm import WarmProcess
from flower_secure.clients.node.worker import Order
from flower_secure.errors import FileError, LinkError, SettingError
from flower_secure.files import write_atomically
from flower_secure.flower import envelope
from flower_secure.flower.fab import parse_config
from flower_secure.flower.fleet import Fleet, connected
from flower_secure.flower.node_task import Answer, NodeTask
from flower_secure.flower.runtime import LONGEST_SECONDS, Backoff, ErrorCode
from flower_secure.flower.uplink import Uplink
from flower_secure.trust.approval import STUDY_APP, Config, all_approvals
from flower_secure.trust.documents import read_bytes
from flower_secure.trust.identity import PASSPHRASE_VARIABLE
from flower_secure.trust.policy import NODE_CONFIG_KEY, Policy, load_policy

_log = logging.getLogger("flwr.secure")

_NODE_ID_FILE = "node-id"
_KEPT_SERIES = 8
# Each poll costs the SuperLink about 15 ms.
_IDLE_SECONDS = 4.5


def run_supernode(address: str, authority: Path, key: Path, node_config: str) -> NoReturn:
    """Check what `flower-secure supernode` was given, and run until stopped."""
    config = parse_config("--node-config", node_config)
    if NODE_CONFIG_KEY not in config:
        allowed = f'one that names the site\'s policy, as in {NODE_CONFIG_KEY}="policy.toml"'
        raise SettingError("--node-config", node_config, allowed)
    policy = load_policy(str(config[NODE_CONFIG_KEY]))
    if not (policy.approved_bundles or policy.approvals):
        raise FileError(
            f"the policy {policy.path} has no approved-bundles: "
            "review the app, and list the hash that `flower-secure bundle` prints"
        )
    uplink = Uplink.of(address, read_bytes(authority).decode(errors="replace"), key, policy.proxy)
    Node(policy, config, os.environb.get(PASSPHRASE_VARIABLE.encode())).run(uplink)


class Node:
    """Answers a SuperLink's messages, one at a time."""

    def __init__(self, policy: Policy, node_config: Config, passphrase: bytes | None) -> None:
        self._policy, self._config, self._passphrase = policy.path, node_config, passphrase
        self._id_file = policy.keyring.folder / _NODE_ID_FILE
        self._states: dict[int, bytes] = {}
        self._approvals = policy.approvals
        self._warm = WarmProcess(self._may_train())
        self._stretched = policy.stretch(lambda: os.fsdecode(passphrase or b""))

    def run(self, uplink: Uplink) -> NoReturn:
        """Connect, and connect again whenever the SuperLink has lost the node."""
        said = ""
        with closing(self):
            while True:
                try:
                    with connected(uplink, self._earlier_id()) as fleet:
                        said = ""
                        self._serve(fleet)
                except LinkError as error:
                    if str(error) != said:
                        _log.warning("Trying again, since %s.", error)
                    time.sleep(LONGEST_SECONDS if said else 0.1)
                    said = str(error)

    def answer(self, task: NodeTask) -> Answer:
        """Have a new process answer a task, keep its state, and wait out its time."""
        task = replace(task, state=self._states.pop(task.series, b""))
        started = time.monotonic()
        if (answer := self._ask_worker(task)) is None:
            _log.error("A task's process ended with no answer, as it does if memory runs out.")
            # The rows may have caused that, and the node itself opens no ledger.
            answer = self._ask_worker(task, failed_start=started)
        if answer is None:
            _log.error("The refusal is in no ledger: the process that was to record it ended too.")
            answer = task.failure(ErrorCode.MOD_FAILED_PRECONDITION, f"{envelope.NAME}: site-error")
        self._states = _latest({**self._states, task.series: answer.state})
        wait_until(answer.leaves_at)
        return answer

    def close(self) -> None:
        """End the processes that it started."""
        self._warm.close()

    def _may_train(self) -> bool:
        """Whether anything but a study may run. No reply's time allows for loading torch."""
        if self._approvals is None:
            return True
        try:
            return any(each.terms.app != STUDY_APP for each in all_approvals(self._approvals))
        except FileError:  # The worker refuses a damaged approval's job.
            return True

    def _ask_worker(self, task: NodeTask, failed_start: float | None = None) -> Answer | None:
        folder = Path(tempfile.mkdtemp(prefix="flower-secure-"))
        order = Order(
            policy=self._policy,
            node_config=self._config,
            folder=folder,
            failed_start=failed_start,
            passphrase=self._passphrase,
            stretched=self._stretched,
        )
        try:
            with self._warm.worker(self._may_train()) as worker:
                worker.send_bytes(order.model_dump_json().encode())
                worker.send_bytes(task.to_bytes())
                return Answer.from_bytes(worker.recv_bytes())
        except (EOFError, OSError):
            return None
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _serve(self, fleet: Fleet) -> NoReturn:
        with suppress(FileError):  # It only spares a wait after a kill.
            write_atomically(self._id_file, fleet.node.to_bytes(8))
        _log.info("Connected. SuperNode ID: %d", fleet.node)
        backoff = Backoff(_IDLE_SECONDS)
        while True:
            if (task := fleet.receive()) is not None:
                fleet.send(self.answer(task))
                backoff.reset()
            backoff.pause(_IDLE_SECONDS)

    def _earlier_id(self) -> int | None:
        with suppress(OSError):
            return int.from_bytes(self._id_file.read_bytes()[:8])
        return None


def _latest(states: Mapping[int, bytes]) -> dict[int, bytes]:
    return dict(list(states.items())[-_KEPT_SERIES:])

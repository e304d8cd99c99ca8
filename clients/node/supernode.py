"""A SuperNode that runs approved bundles only.

With `--isolation process`, Flower's SuperNode carries messages and runs nothing. The workers that
are started here take its tasks, in place of `flower-superexec` and `flwr-clientapp`.
"""

import os
import secrets
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from flower_secure.errors import FileError, SettingError
from flower_secure.flower import supernode
from flower_secure.trust.policy import NODE_CONFIG_KEY, load_policy

_LOOPBACK = "127.0.0.1"
_PAUSE_AFTER_CRASH_SECONDS = 1


def run_supernode(connection: Mapping[str, object], port: int, node_config: str) -> None:
    """Run until stopped. `connection` holds the flags by which Flower reaches the SuperLink."""
    policy = _checked_policy(node_config)
    with tempfile.TemporaryDirectory(prefix="flower-secure-", ignore_cleanup_errors=True) as name:
        # Without the secret, a `flower-superexec` on this machine could take a task unchecked.
        secret = Path(name, "secret")
        secret.write_bytes(secrets.token_bytes(32))
        flags = {
            **connection,
            "node-config": node_config,
            "host": _LOOPBACK,
            "port": port,
            "isolation": "process",
            "superexec-auth-secret-file": secret,
        }
        arguments = [f"{_LOOPBACK}:{port}", str(secret), str(policy), str(os.getpid())]
        threading.Thread(target=_keep_a_worker, args=(arguments, name), daemon=True).start()
        supernode.serve(flags)


def _checked_policy(node_config: str) -> Path:
    config = supernode.parse_node_config(node_config)
    if NODE_CONFIG_KEY not in config:
        allowed = f'one that names the site\'s policy, as in {NODE_CONFIG_KEY}="policy.toml"'
        raise SettingError("--node-config", node_config, allowed)
    policy = load_policy(str(config[NODE_CONFIG_KEY]))
    if not policy.approved_bundles:
        raise FileError(
            f"the policy {policy.path} has no approved-bundles: "
            "review the app, and list the hash that `flower-secure bundle` prints"
        )
    return policy.path


def _keep_a_worker(arguments: list[str], private: str) -> None:
    """Give each task a process and a folder of its own, so that no bundle outlasts its task."""
    # -P keeps the working folder off the import path.
    command = [sys.executable, "-P", "-m", "flower_secure.clients.node.worker", *arguments]
    while os.path.isdir(private):
        with tempfile.TemporaryDirectory(dir=private, ignore_cleanup_errors=True) as folder:
            worker = subprocess.run([*command, folder], stdin=subprocess.DEVNULL, check=False)
        if worker.returncode:
            time.sleep(_PAUSE_AFTER_CRASH_SECONDS)

"""A SuperLink for one run, on a free loopback port, of which no process is left afterwards."""

import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import tomli_w

from flower_secure.errors import FlowerSecureError
from flower_secure.simulations.launch.following import last_line

LOOPBACK = "127.0.0.1"
STARTUP_SECONDS = 120


class RunError(FlowerSecureError):
    """A Flower run did not start, or did not complete."""


@contextmanager
def private_superlink(home: Path, environment: dict[str, str]) -> Iterator[None]:
    """Start one, and make it the default of the Flower home that `environment` names."""
    port = _free_port()
    connection = {"address": f"{LOOPBACK}:{port}", "insecure": True}
    Path(environment["FLWR_HOME"], "config.toml").write_text(
        tomli_w.dumps({"superlink": {"default": "private", "private": connection}})
    )
    command = [sys.executable, "-P", "-m", "flower_secure.simulations.launch.process_guard"]
    command += ["flower-superlink", "--insecure", "--simulation"]
    command += ["--host", LOOPBACK, "--port", str(port)]
    log_path = home / "superlink.log"
    with log_path.open("w") as log:
        guard = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,  # Ctrl-C must not end the guard before it has cleaned up.
        )
    try:
        deadline = time.monotonic() + STARTUP_SECONDS
        while not _is_listening(port):
            if guard.poll() is not None or time.monotonic() > deadline:
                reason = last_line(log_path.read_text(errors="replace"))
                raise RunError(f"Flower's SuperLink did not start: {reason}")
            time.sleep(0.05)
        yield
    finally:
        guard.communicate()  # Closes the guard's input, and waits until all is gone.


def _free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as server:
        return int(server.getsockname()[1])


def _is_listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex((LOOPBACK, port)) == 0

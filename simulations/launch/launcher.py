"""Run any Flower app folder with `flwr run` on Ray: offline, in private, leaving nothing behind."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from queue import Empty, SimpleQueue

import tomli_w
from typer import unstyle

from flower_secure.errors import FlowerSecureError, SettingError
from flower_secure.simulations.launch.offline import prepare_offline_home
from flower_secure.training.progress import EventFile, Failed, Finished, Progressed, Warned
from flower_secure.training.settings import RunConfig

CONNECT_SECONDS, LAST_LINES_SECONDS = 10, 1
# Ray's sockets lie about 85 characters below the temporary folder, and a path may have 103.
LONGEST_TEMPORARY_ROOT = 16
# Flower gives this as the status of a simulation whose engine failed. The cause is in its log.
_NO_CAUSE = "An error was encountered"
_CAUSE = re.compile(r"An exception occurr?ed ?!! (.+)")

LOOPBACK = "127.0.0.1"
STARTUP_SECONDS = 120

POLL_SECONDS = 0.1


def run_flower_app(
    app: Path,
    run_config: RunConfig,
    nodes: int | None = None,
    on_line: Callable[[str], object] = print,
    ray_address: str | None = None,
) -> None:
    """Run a Flower app to its end, on a SuperLink of its own.

    Parameters
    ----------
    app : Path
        The folder with the app's pyproject.toml.
    run_config : RunConfig
        Overrides of the app's run config.
    nodes : int, optional
        The number of virtual nodes, which take turns on the cores. Flower's default if None.
    on_line : callable
        Receives each line of the run's log as it arrives.
    ray_address : str, optional
        HOST:PORT of the head of a Ray cluster that this machine belongs to. The nodes then take
        turns on all of its cores. By default Ray is started here, and ended afterwards.

    Raises
    ------
    SettingError
        If nothing listens at `ray_address`.
    RunError
        With Flower's reason, if the run did not complete.
    """
    launch(app, run_config, nodes, on_line, lambda _event: None, ray_address)


def launch(
    app: Path,
    run_config: RunConfig,
    nodes: int | None,
    on_line: Callable[[str], object],
    on_event: Callable[[Progressed | Warned], object],
    ray_address: str | None,
) -> None:
    """`run_flower_app`, which also hands on the events that this package's app sends."""
    if ray_address is not None:
        require_ray_head(ray_address)
    root = tempfile.gettempdir()
    with tempfile.TemporaryDirectory(
        prefix="fs-", dir=root if len(root) <= LONGEST_TEMPORARY_ROOT else "/tmp"
    ) as folder:
        home = Path(folder)
        environment = os.environ | prepare_offline_home(home, ray_address)
        environment["PATH"] = os.pathsep.join([_write_engine(home), environment["PATH"]])
        # An interrupted app cannot remove its own temporary files.
        environment |= {"TMPDIR": folder, "RAY_TMPDIR": folder}
        environment |= {"PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"}
        environment["COLUMNS"] = "1000"  # Or Flower breaks a long path in its boxed errors.
        # A file carries any string. Flower's `key=value` syntax cannot hold both kinds of quote.
        overrides = home / "run-config.toml"
        overrides.write_text(tomli_w.dumps(run_config), encoding="utf-8")
        command = ["flwr", "run", str(app.resolve()), "--stream", "--run-config", str(overrides)]
        if nodes is not None:
            command += ["--federation-config", _federation_config(nodes, ray_address)]
        events = EventFile(home / "events.jsonl")
        environment |= events.environment
        failures: list[Failed] = []
        causes: list[str] = []
        ends: list[float] = []

        def take_events() -> bool:
            """Tell whether to stop waiting. Flower and Ray take seconds to wind themselves up."""
            for event in events.take():
                if isinstance(event, Failed):
                    failures.append(event)  # The rest of the log is still to come.
                elif isinstance(event, Finished):
                    ends.append(time.monotonic() + LAST_LINES_SECONDS)
                else:
                    on_event(event)
            return bool(ends) and ray_address is None and time.monotonic() > ends[0]

        def note(line: str) -> None:
            causes.extend(_CAUSE.findall(line))
            on_line(line)

        with private_superlink(home, environment):
            _stream(command, environment, note, take_events)
            if failures:
                raise RunError(f"the run failed: {failures[0].cause}")
            if not ends:
                _require_completed(environment, causes)


def require_ray_head(address: str) -> None:
    """Refuse an address at which nothing listens, which Ray would go on trying for minutes."""
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not (port.isdecimal() and int(port) < 2**16):
        raise SettingError("ray-address", address, "HOST:PORT, as `ray start --head` prints it")
    try:
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise SettingError("ray-address", address, f"that of a running head ({error})") from None


def _write_engine(home: Path) -> str:
    """Write our `flwr-simulation`, which the SuperLink starts by name, and return its folder."""
    script = home / "bin" / "flwr-simulation"
    script.parent.mkdir()
    # With -m, an app's own import would load the module again, and take our changes for Flower's.
    program = "from flower_secure.flower.simulation import main; main()"
    command = shlex.join([sys.executable, "-P", "-c", program])
    script.write_text(f'#!/bin/sh\nexec {command} "$@"\n', encoding="utf-8")
    script.chmod(0o700)
    return str(script.parent)


def _federation_config(nodes: int, ray_address: str | None) -> str:
    config = f"num-supernodes={nodes} client-resources-num-cpus=1"
    if ray_address is not None:
        return config  # Ray refuses a number of cores for a cluster that is running.
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    # Flower starts a worker for each core that Ray has, even where no node would use it.
    return f"{config} init-args-num-cpus={min(nodes, cores)}"


def _stream(
    command: list[str],
    environment: dict[str, str],
    on_line: Callable[[str], object],
    poll: Callable[[], object],
) -> None:
    tail: deque[str] = deque(maxlen=30)

    def take(line: str) -> None:
        tail.append(line)
        on_line(unstyle(line.rstrip("\n")))

    if follow(command, environment, take, poll) != 0:
        # Flower draws a box around its error.
        boxed = " ".join(word for line in tail if line[0] == "│" for word in line.split()[1:-1])
        raise RunError(f"flwr run failed: {boxed or _last_line(''.join(tail))}")


def _require_completed(environment: dict[str, str], causes: list[str]) -> None:
    """Ask for the run's status, because `flwr run` exits with 0 when the app fails."""
    listing = subprocess.run(
        ["flwr", "ls", "--format", "json"], env=environment, capture_output=True, encoding="utf-8"
    )
    try:
        (run,) = json.loads(listing.stdout)["runs"]
    except (ValueError, KeyError):
        raise RunError("Flower's SuperLink did not report how the run ended") from None
    if run["status"] != "finished:completed":
        reason = run["status-details"].removeprefix("Simulation failed with exception: ")
        if causes and _NO_CAUSE in reason:
            reason = causes[0]
        raise RunError(f"the run failed: {' '.join(reason.split()) or run['status']}")


class RunError(FlowerSecureError):
    """A Flower run did not start, or did not complete."""


@contextmanager
def private_superlink(home: Path, environment: dict[str, str]) -> Iterator[None]:
    """Run a SuperLink on a free loopback port, of which no process is left afterwards.

    It becomes the default of the Flower home that `environment` names.
    """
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
                reason = _last_line(log_path.read_text(errors="replace"))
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


def follow(
    command: list[str],
    environment: dict[str, str],
    on_line: Callable[[str], object],
    poll: Callable[[], object],
) -> int:
    """Run a command, and give its exit status. Both callbacks run in the caller's thread.

    `poll` is called between lines, during silence, and once more after the command has ended. If it
    returns True, the command is ended, and counts as a success.
    """
    lines: SimpleQueue[str | None] = SimpleQueue()
    process = subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )
    try:
        threading.Thread(target=_read, args=(process, lines), daemon=True).start()
        while True:
            if poll() is True:
                return 0
            try:
                line = lines.get(timeout=POLL_SECONDS)
            except Empty:
                continue
            if line is None:
                break
            on_line(line)
        process.wait()
    finally:
        process.kill()
        process.wait()
    poll()
    return process.returncode


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def _read(process: subprocess.Popen[str], lines: SimpleQueue[str | None]) -> None:
    assert process.stdout is not None
    try:
        with process.stdout:
            for line in process.stdout:
                lines.put(line)
    finally:
        lines.put(None)

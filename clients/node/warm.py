"""Gives each task a new process, forked from one that has imported the libraries and nothing else.

    python -m flower_secure.clients.node.warm SOCKET MODULE...

The warm process is started afresh, so it has none of the node's memory. It is only ever handed
sockets, and never reads what passes through them: no key, passphrase, bundle, message or row.
"""

import gc
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from typing import NoReturn

from pydantic import BaseModel

from flower_secure.protocol.wire import Message
from flower_secure.sums.rules import RuleKeys
from flower_secure.trust.documents import Fields
from flower_secure.trust.identity import PASSPHRASE_VARIABLE

_PRELOADED = (
    "flower_secure.clients.node.worker",
    "flower_secure.clients.node.study_app",
    "flower_secure.privacy.ledger",
    "dp_accounting",
)
_FOR_TRAINING = (
    "flower_secure.training.client_app",
    "flower_secure.training.site_training",
    # torch imports this when the first optimiser is made, and it takes longer than torch itself.
    "torch._dynamo",
)
_LOWEST_PRIORITY = 19


class WarmProcess:
    """The node's end. It loads torch only `for_training`, and is replaced if it has died."""

    def __init__(self, for_training: bool) -> None:
        self._start(for_training)

    def worker(self, for_training: bool) -> Connection:
        """Connect to a new process. Until it has answered, it ends when the connection does."""
        if for_training == self._for_training:
            with suppress(EOFError, OSError):
                return self._fork()
        self.close()
        self._start(for_training)
        return self._fork()

    def close(self) -> None:
        """End it."""
        self._socket.close()
        self._process.kill()
        self._process.wait()

    def _fork(self) -> Connection:
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                socket.send_fds(self._socket, [b"+"], [theirs.fileno()])
            # A killed process looks alive until its memory is freed, so only a greeting will do.
            if not ours.recv(1):
                raise EOFError
            return Connection(ours.detach())

    def _start(self, for_training: bool) -> None:
        self._for_training, modules = for_training, _PRELOADED + _FOR_TRAINING * for_training
        self._socket, theirs = socket.socketpair()
        environment = {
            name: value for name, value in os.environ.items() if name != PASSPHRASE_VARIABLE
        }
        with theirs:
            # -P keeps the working folder off the import path.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), *modules],
                stdin=subprocess.DEVNULL,
                env=environment,
                pass_fds=[theirs.fileno()],
            )


def _serve(node: socket.socket, modules: list[str]) -> None:
    # Ctrl-C is the node's to handle. It then closes the sockets, which ends the rest.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for name in modules:
        import_module(name)
    for kind in (*_subclasses(Message), *_subclasses(Fields), *_subclasses(RuleKeys)):
        kind.model_rebuild()  # Or each worker builds the validators again.
    gc.freeze()  # Or each worker's collector would copy all these pages.
    # No task waits for the last one's process, whose remaining work and end follow the rows.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while handed := socket.recv_fds(node, 1, 1)[1]:
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            node.close()
            _work(Connection(handed[0]))
        os.close(handed[0])


def _subclasses(kind: type[BaseModel]) -> Iterator[type[BaseModel]]:
    for each in kind.__subclasses__():
        yield each
        yield from _subclasses(each)


def _work(node: Connection) -> NoReturn:
    try:
        import numpy as np

        from flower_secure.clients.node.worker import answer

        os.set_inheritable(node.fileno(), False)
        # An app's child that kept the socket would hide this process's death from the node.
        os.register_at_fork(after_in_child=node.close)
        os.write(node.fileno(), b"+")
        # Python's own generator is seeded anew by the fork.
        np.random.seed()
        if torch := sys.modules.get("torch"):
            torch.seed()
        order, task = node.recv_bytes(), node.recv_bytes()
        answered = threading.Event()
        threading.Thread(target=_end_with, args=(node, answered), daemon=True).start()

        def send(reply: bytes) -> None:
            answered.set()
            node.send_bytes(reply)
            os.nice(_LOWEST_PRIORITY)

        answer(order, task, send)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        _exit()


def _end_with(node: Connection, answered: threading.Event) -> None:
    node.poll(None)
    if not answered.is_set():
        _exit()


def _exit() -> NoReturn:
    """Exit, even if an app has left threads running."""
    try:
        sys.stdout.flush()
    finally:
        os._exit(0)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2:])

"""`consortium serve`: the SuperLink, with a port for the sites and another on loopback."""

import asyncio
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import uvicorn
from starlette.types import ASGIApp

from flower_secure.consortium.folders import CoordinatorFolder, access_of, holding
from flower_secure.consortium.listeners import Listeners
from flower_secure.consortium.status import certificate_problems
from flower_secure.errors import FileError, LinkError, SettingError
from flower_secure.files import write_atomically
from flower_secure.flower.superlink import SuperLink
from flower_secure.trust.certificates import read_point
from flower_secure.trust.documents import read_bytes
from flower_secure.trust.roster import split_address

_LOOPBACK = "127.0.0.1"
_WATCH_SECONDS = 3
# Longer than a client keeps a connection, so that none is closed just as it is used again.
_KEEP_ALIVE_SECONDS = 75


def serve(folder: CoordinatorFolder, listen: str | None, show: Callable[[str], object]) -> NoReturn:
    """Run until stopped. A new roster or certificate starts the SuperLink anew.

    It keeps nothing on disk, so it knows just the roster's node keys, and a restart is harmless.
    """
    with holding(folder.service_lock, f"the SuperLink of {folder.folder} is running already"):
        while True:
            folder.control_address.unlink(missing_ok=True)
            _serve_until_changed(folder, listen, show)
            show("The roster or the certificate has changed.")


def _serve_until_changed(
    folder: CoordinatorFolder, listen: str | None, show: Callable[[str], object]
) -> None:
    def files() -> list[bytes]:
        return [read_bytes(folder.roster), read_bytes(folder.certificate)]

    folder.read_roster()
    loaded, roster = files(), folder.read_roster()
    access = access_of(roster, folder.roster)
    link = SuperLink({name: read_point(key) for name, key in access.node_keys.items()})
    listeners = Listeners(link, roster.fingerprint)
    for problem in certificate_problems(folder):
        show(problem)
    with (
        _bind(listen or access.address) as public,
        socket.create_server((_LOOPBACK, 0)) as private,
        _running(listeners.public, public, ssl_certfile=folder.certificate) as is_public_up,
        _running(listeners.private, private) as is_private_up,
    ):
        write_atomically(folder.control_address, f"{_LOOPBACK}:{private.getsockname()[1]}".encode())
        show(f"Serving {', '.join(access.node_keys)} at {access.address}.")
        connected: set[str] = set()
        while files() == loaded:
            if not (is_public_up() and is_private_up()):
                raise LinkError("the SuperLink has stopped by itself")
            for name in sorted(connected ^ (now := set(link.connected()))):
                show(f"{name} is {'connected' if name in now else 'gone'}.")
            connected = now
            time.sleep(_WATCH_SECONDS)


def _bind(address: str) -> socket.socket:
    host, port = split_address(address, "listen")
    try:
        family, *_, place = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(place, family=family)
    except OSError as error:
        allowed = (
            f"a free port of this machine ({error.strerror}). Behind a router or a load balancer, "
            f"give --listen 0.0.0.0:{port}"
        )
        raise SettingError("the address", address, allowed) from None


@contextmanager
def _running(app: ASGIApp, listener: socket.socket, **tls: Any) -> Iterator[Callable[[], bool]]:
    # Connections inherit this. Without it, each small reply waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=1,
        **tls,
    )
    try:
        config.load()
    except OSError:
        raise FileError("the SuperLink's certificate is damaged: run `consortium renew`") from None
    server = uvicorn.Server(config)
    thread = threading.Thread(target=asyncio.run, args=(server.serve([listener]),), daemon=True)
    thread.start()
    try:
        yield thread.is_alive
    finally:
        server.should_exit = True
        thread.join()

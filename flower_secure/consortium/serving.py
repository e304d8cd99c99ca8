"""`consortium serve`: the SuperLink, with a port for the sites and another on loopback."""

import asyncio
import errno
import logging
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NoReturn

import uvicorn
from pydantic import ValidationError
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from flower_secure import __version__
from flower_secure.consortium.folders import CoordinatorFolder, access_of, holding
from flower_secure.consortium.records import Heads
from flower_secure.consortium.status import About, Sighting, SiteNote, certificate_problems
from flower_secure.errors import FileError, LinkError, SettingError
from flower_secure.files import write_atomically
from flower_secure.flower.superlink import FLEET_PREFIX, SuperLink
from flower_secure.flower.uplink import ABOUT_PATH, NOTE_HEADER
from flower_secure.trust.certificates import read_point
from flower_secure.trust.documents import read_bytes
from flower_secure.trust.roster import split_address

_log = logging.getLogger("flwr.secure")

_LOOPBACK = "127.0.0.1"
# Debian and Ubuntu give a machine's own name this address, in place of those that others reach.
_THIS_MACHINE = "127.0.1.1"
_EVERYWHERE = {socket.AF_INET: "0.0.0.0", socket.AF_INET6: "::"}
_NOT_HERE = (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)
_WATCH_SECONDS = 3
# Longer than a client keeps a connection, so that none is closed just as it is used again.
_KEEP_ALIVE_SECONDS = 75

# All that a node calls. The Fleet API's two routes for registering are not among them.
_FOR_NODES = (
    "activate-node",
    "deactivate-node",
    "send-node-heartbeat",
    "pull-messages",
    "push-messages",
    "pull-object",
    "push-object",
    "confirm-message-received",
    "get-run",
    "get-fab",
)
_FRESH_SECONDS = 300
_NOT_PUBLIC = "This port serves the consortium's sites only."


def serve(folder: CoordinatorFolder, listen: str | None, show: Callable[[str], object]) -> NoReturn:
    """Run until stopped. A new roster or certificate starts the SuperLink anew.

    Flower's state is in memory, so it knows just the roster's node keys, and a restart is harmless.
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
    listeners = Listeners(link, roster.fingerprint, Heads(folder.heads))
    for problem in certificate_problems(folder):
        show(problem)
    with ExitStack() as stack:
        public = [stack.enter_context(each) for each in _bind(listen or access.address)]
        private = stack.enter_context(socket.create_server((_LOOPBACK, 0)))
        bound = " and ".join(_written(*each.getsockname()[:2]) for each in public)
        servers = [
            stack.enter_context(
                _running(listeners.public, *public, ssl_certfile=folder.certificate)
            ),
            stack.enter_context(_running(listeners.private, private)),
        ]
        write_atomically(folder.control_address, f"{_LOOPBACK}:{private.getsockname()[1]}".encode())
        where = access.address if bound == access.address else f"{access.address}, on {bound}"
        show(f"Serving {', '.join(access.node_keys)} at {where}.")
        connected: set[str] = set()
        while files() == loaded:
            if not all(is_up() for is_up in servers):
                raise LinkError("the SuperLink has stopped by itself")
            for name in sorted(connected ^ (now := set(link.connected()))):
                show(f"{name} is {'connected' if name in now else 'gone'}.")
            connected = now
            time.sleep(_WATCH_SECONDS)


def _bind(address: str) -> list[socket.socket]:
    """Listen at each address of a name that belongs to this machine."""
    host, port = split_address(address, "listen")
    sockets: list[socket.socket] = []
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        places: dict[Any, int] = {place: family for family, *_, place in found}
        if host != _THIS_MACHINE and (_THIS_MACHINE, port) in places:
            places = {(each, port): family for family, each in _EVERYWHERE.items()}
        for left, (place, family) in enumerate(places.items(), 1 - len(places)):
            try:
                sockets.append(socket.create_server(place, family=family))
            except OSError as error:
                if error.errno not in _NOT_HERE or not (left or sockets):
                    raise
    except OSError as error:
        for each in sockets:
            each.close()
        fix = (
            "A port under 1024 needs CAP_NET_BIND_SERVICE, which the unit of --systemd grants"
            if isinstance(error, PermissionError)
            else f"Behind a router or a load balancer, give --listen 0.0.0.0:{port}"
        )
        allowed = f"a free port of this machine ({error.strerror}). {fix}"
        raise SettingError("the address", address, allowed) from None
    return sockets


def _written(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@contextmanager
def _running(app: ASGIApp, *sockets: socket.socket, **tls: Any) -> Iterator[Callable[[], bool]]:
    for each in sockets:
        # Connections inherit this. Without it, each small reply waits 40 ms for an acknowledgement.
        each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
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
    thread = threading.Thread(target=asyncio.run, args=(server.serve([*sockets]),), daemon=True)
    thread.start()
    try:
        yield thread.is_alive
    finally:
        server.should_exit = True
        thread.join()


class Listeners:
    """Two of Starlette's routers before one SuperLink: `public` for sites, and `private`."""

    def __init__(self, link: SuperLink, roster: str, heads: Heads | None = None) -> None:
        self._link, self._roster, self._heads = link, roster, heads
        self._sightings: dict[str, Sighting] = {}
        fleet = [Route(f"{FLEET_PREFIX}/{name}", self, methods=["POST"]) for name in _FOR_NODES]
        self.public = Router([*fleet, Route(ABOUT_PATH, self._about)], False, _refuse)
        self.private = Router([Route(ABOUT_PATH, self._all_about)], False, link.app)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Hand a node's request to Flower, which authenticates it."""
        if scope["path"].endswith(("/activate-node", "/send-node-heartbeat", "/push-messages")):
            self._sight(Request(scope))
        await self._link.app(scope, receive, send)

    def _sight(self, request: Request) -> None:
        if (signer := self._link.signer(request.headers)) is None:
            return
        name, clock = signer
        note = SiteNote()
        with suppress(ValidationError):
            note = SiteNote.model_validate_json(request.headers.get(NOTE_HEADER, "{}"))
        if self._heads is not None:
            self._heads.keep(name, note.head)
        self._sightings[name] = Sighting(note=note, lead=clock - time.time())

    async def _about(self, request: Request) -> Response:
        signer = self._link.signer(request.headers)
        is_member = signer is not None and abs(signer[1] - time.time()) < _FRESH_SECONDS
        if NOTE_HEADER in request.headers:
            self._sight(request)
        head = self._heads.of(signer[0]) if signer and self._heads else ""
        return self._describe(self._link.connected() if is_member else None, {}, head)

    async def _all_about(self, _request: Request) -> Response:
        return self._describe(self._link.connected(), self._sightings)

    def _describe(
        self, connected: list[str] | None, sightings: dict[str, Sighting], head: str = ""
    ) -> Response:
        about = About(
            release=__version__,
            roster=self._roster,
            time=time.time(),
            connected=connected,
            sightings=sightings,
            head=head,
        )
        return JSONResponse(about.model_dump())


async def _refuse(scope: Scope, receive: Receive, send: Send) -> None:
    asked, sender = f"{scope.get('method')} {scope['path'][:100]}", (scope["client"] or "?")[0]
    _log.warning("Refused %a from %s, on the public port.", asked, sender)
    await JSONResponse({"detail": _NOT_PUBLIC}, status_code=403)(scope, receive, send)

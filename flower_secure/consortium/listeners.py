"""What answers on each of the SuperLink's two ports."""

import logging
import time
from contextlib import suppress

from pydantic import ValidationError
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from flower_secure import __version__
from flower_secure.consortium.notes import About, Sighting, SiteNote
from flower_secure.flower.superlink import FLEET_PREFIX, SuperLink
from flower_secure.flower.uplink import ABOUT_PATH, NOTE_HEADER

_log = logging.getLogger("flwr.secure")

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


class Listeners:
    """Two of Starlette's routers before one SuperLink: `public` for sites, and `private`."""

    def __init__(self, link: SuperLink, roster: str) -> None:
        self._link, self._roster = link, roster
        self._sightings: dict[str, Sighting] = {}
        fleet = [Route(f"{FLEET_PREFIX}/{name}", self, methods=["POST"]) for name in _FOR_NODES]
        self.public = Router([*fleet, Route(ABOUT_PATH, self._about)], False, _refuse)
        self.private = Router([Route(ABOUT_PATH, self._all_about)], False, link.app)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Hand a node's request to Flower, which authenticates it."""
        if scope["path"].endswith(("/activate-node", "/send-node-heartbeat")):
            self._sight(Request(scope))
        await self._link.app(scope, receive, send)

    def _sight(self, request: Request) -> None:
        if (signer := self._link.signer(request.headers)) is None:
            return
        name, clock = signer
        note = SiteNote()
        with suppress(ValidationError):
            note = SiteNote.model_validate_json(request.headers.get(NOTE_HEADER, "{}"))
        self._sightings[name] = Sighting(note=note, lead=clock - time.time())

    async def _about(self, request: Request) -> Response:
        signer = self._link.signer(request.headers)
        is_member = signer is not None and abs(signer[1] - time.time()) < _FRESH_SECONDS
        if NOTE_HEADER in request.headers:
            self._sight(request)
        return self._describe(self._link.connected() if is_member else None, {})

    async def _all_about(self, _request: Request) -> Response:
        return self._describe(self._link.connected(), self._sightings)

    def _describe(self, connected: list[str] | None, sightings: dict[str, Sighting]) -> Response:
        about = About(
            release=__version__,
            roster=self._roster,
            time=time.time(),
            connected=connected,
            sightings=sightings,
        )
        return JSONResponse(about.model_dump())


async def _refuse(scope: Scope, receive: Receive, send: Send) -> None:
    asked, sender = f"{scope.get('method')} {scope['path'][:100]}", (scope["client"] or "?")[0]
    _log.warning("Refused %a from %s, on the public port.", asked, sender)
    await JSONResponse({"detail": _NOT_PUBLIC}, status_code=403)(scope, receive, send)

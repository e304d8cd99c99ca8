"""A site's way to its SuperLink: TLS under one CA, with every request signed by the node's key."""

import ssl
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import httpx
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_ssh_private_key
from flwr.proto.fleet_pb2 import PullMessagesRequest
from flwr.supercore.interceptors import RuntimeVersionHttpInterceptor
from flwr.supercore.protobuf.client import ProtobufCall, ProtobufRequestContext
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from flower_secure.errors import FileError, LinkError
from flower_secure.trust.documents import read_bytes

NOTE_HEADER = "flower-secure-site"
ABOUT_PATH = "/v1/fleet/about"
# OpenSSL's codes for a certificate that is not valid yet, and for one that is no longer.
_TOO_EARLY, _EXPIRED = 9, 10
_ABOUT_SECONDS = 10


@dataclass(frozen=True)
class Uplink:
    """A site's connection to the coordinator. `note` gives a line to send with its requests."""

    address: str
    trust: ssl.SSLContext
    key: ec.EllipticCurvePrivateKey = field(repr=False)
    note: Callable[[], str] = str

    @classmethod
    def of(cls, address: str, authority: str, key_file: Path) -> Self:
        """Read the CA's certificate and the node's key, or raise FileError."""
        try:
            key = load_ssh_private_key(read_bytes(key_file), None)
        except (ValueError, TypeError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise FileError(f"{key_file} is no ECDSA key in OpenSSH's format, without a passphrase")
        trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            trust.load_verify_locations(cadata=authority)
        except (ssl.SSLError, ValueError, TypeError):
            raise FileError("the CA's certificate is not in PEM format") from None
        return cls(address, trust, key)

    def client(self) -> FleetHttpClient:
        """Return a client of the Fleet API, which tries nothing twice."""
        version = RuntimeVersionHttpInterceptor(component_name="SuperNode")
        return FleetHttpClient(
            f"https://{self.address}", interceptors=[version, self], verify=self.trust
        )

    def intercept(self, context: ProtobufRequestContext, call_next: ProtobufCall) -> httpx.Response:
        """Add the note and the signature to a request."""
        if note := self.note():
            context.request.headers[NOTE_HEADER] = note
        return NodeAuthHttpInterceptor(self.key, self.key.public_key()).intercept(
            context, call_next
        )

    def about(self) -> bytes:
        """Ask a consortium's SuperLink about itself, or raise LinkError."""
        with httpx.Client(verify=self.trust, timeout=_ABOUT_SECONDS) as client:
            request = client.build_request("GET", f"https://{self.address}{ABOUT_PATH}")
            context = ProtobufRequestContext("", PullMessagesRequest(), request)
            try:
                reply = self.intercept(context, lambda signed: client.send(signed.request))
                return reply.raise_for_status().content
            except httpx.HTTPError as error:
                raise LinkError(self.explain(error)) from None

    def explain(self, error: httpx.HTTPError) -> str:
        """Name the cause of a failed request, and its fix."""
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, ssl.SSLCertVerificationError):
            cause = cause.__cause__ or cause.__context__
        if cause is None and isinstance(error, httpx.HTTPStatusError):
            return f"{self.address} answers with HTTP status {error.response.status_code}"
        if cause is None:
            return (
                f"{self.address} cannot be reached ({error or 'no answer'}): the port is closed, "
                "or the SuperLink is not running. Ask the coordinator, and check both firewalls"
            )
        subject = f"the certificate of {self.address}"
        if cause.verify_code == _EXPIRED:
            return f"{subject} has expired: the coordinator must renew it, or this clock is wrong"
        if cause.verify_code == _TOO_EARLY:
            return f"{subject} is not valid yet: this machine's clock is behind, so set it"
        return f"{subject} is not the consortium's ({cause.verify_message}): ask the coordinator"

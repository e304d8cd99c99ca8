"""A site's way to its SuperLink: TLS under one CA, with every request signed by the node's key."""

import ssl
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, TypeVar

import httpx
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_ssh_private_key
from flwr.proto.fleet_pb2 import PullMessagesRequest
from flwr.supercore.interceptors import RuntimeVersionHttpInterceptor
from flwr.supercore.protobuf.client import (
    ProtobufCall,
    ProtobufClient,
    ProtobufClientInterceptor,
    ProtobufRequestContext,
)
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from flower_secure.errors import FileError, LinkError
from flower_secure.trust.documents import read_bytes

NOTE_HEADER = "flower-secure-site"
ABOUT_PATH = "/v1/fleet/about"
# OpenSSL's codes for a certificate that is not valid yet, and for one that is no longer.
_TOO_EARLY, _EXPIRED = 9, 10
NO_PROXY = "none"
# These carry no note, since writing one reads the site's files.
_MOST_FREQUENT = ("/pull-messages", "/pull-object", "/push-object")
# A connection that stays silent for this long is taken as cut. A slow line's buffers may hold an
# upload that has left the node, so each byte adds to the time.
_SILENT_SECONDS, _LEAST_BYTES_A_SECOND = 15, 20_000

Client = TypeVar("Client", bound=ProtobufClient)


@dataclass(frozen=True)
class Uplink:
    """A site's connection to the coordinator. `note` gives a line to send with its requests."""

    address: str
    trust: ssl.SSLContext
    key: ec.EllipticCurvePrivateKey = field(repr=False)
    note: Callable[[], str] = str
    proxy: httpx.Proxy | None = None

    @classmethod
    def of(cls, address: str, authority: str, key_file: Path, proxy: str | None = None) -> Self:
        """Read the CA's certificate and the node's key. The proxy defaults to the environment's."""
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
        return cls(address, trust, key, proxy=read_proxy(proxy or environments_proxy(address)))

    def client(self) -> FleetHttpClient:
        """Return a client of the Fleet API, which tries nothing twice."""
        version = RuntimeVersionHttpInterceptor(component_name="SuperNode")
        return client_over(self._http(), FleetHttpClient, f"https://{self.address}", version, self)

    def intercept(self, context: ProtobufRequestContext, call_next: ProtobufCall) -> httpx.Response:
        """Add the note, the signature and a time limit to a request."""
        seconds = _SILENT_SECONDS + len(context.request.content) / _LEAST_BYTES_A_SECOND
        context.request.extensions["timeout"] = httpx.Timeout(seconds).as_dict()
        if not context.request.url.path.endswith(_MOST_FREQUENT) and (note := self.note()):
            context.request.headers[NOTE_HEADER] = note
        return NodeAuthHttpInterceptor(self.key, self.key.public_key()).intercept(
            context, call_next
        )

    def about(self) -> bytes:
        """Ask a consortium's SuperLink about itself, or raise LinkError."""
        with self._http() as client:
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
        if cause is None and self.proxy is not None:
            return self._explain_proxy(self.proxy.url.netloc.decode(), error)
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
        return (
            f"{subject} is not the consortium's ({cause.verify_message}): a proxy or firewall "
            "that inspects TLS must exempt this address. If there is none, ask the coordinator"
        )

    def _explain_proxy(self, proxy: str, error: httpx.HTTPError) -> str:
        reason = str(error) or "no answer"
        if isinstance(error, httpx.ProxyError) and reason.startswith("4"):
            fix = (
                "give `site start` --proxy http://USER:PASSWORD@HOST:PORT"
                if reason.startswith("407")
                else "ask its administrator to allow that. Many proxies allow only port 443"
            )
            return f"the proxy {proxy} refuses to connect to {self.address} ({reason}): {fix}"
        return (
            f"{self.address} cannot be reached through the proxy {proxy} ({reason}): the proxy or "
            "the SuperLink is down, or a firewall is in the way"
        )

    def _http(self) -> httpx.Client:
        return httpx.Client(verify=self.trust, proxy=self.proxy, trust_env=False)


def environments_proxy(address: str) -> str:
    """Return the proxy that HTTPS_PROXY or ALL_PROXY names, unless NO_PROXY lists the address."""
    named = urllib.request.getproxies()
    host = address.rpartition(":")[0].strip("[]")
    if any(map(urllib.request.proxy_bypass, (address, host))):
        return NO_PROXY
    return named.get("https") or named.get("all") or NO_PROXY


def read_proxy(text: str) -> httpx.Proxy | None:
    """Read a proxy's URL, or raise LinkError. That does not show it, since it may hold a secret."""
    if text == NO_PROXY:
        return None
    with suppress(ValueError, httpx.InvalidURL):
        url = (proxy := httpx.Proxy(text if "://" in text else f"http://{text}")).url
        if url.scheme in ("http", "https") and url.host and (url.port or 0) < 2**16:
            return proxy
    raise LinkError(
        "the proxy, from the policy, --proxy, HTTPS_PROXY or ALL_PROXY, is not of the form "
        f"http://HOST:PORT, and SOCKS is not supported: give `site start` another --proxy, or "
        f"--proxy {NO_PROXY}"
    )


def client_over(
    http: httpx.Client, kind: type[Client], url: str, *interceptors: ProtobufClientInterceptor
) -> Client:
    """Make one of Flower's clients. Its own constructor takes proxies from the environment."""
    client = kind.__new__(kind)
    client._client, client._base_url = http, url
    client._interceptors, client._retry_invoker = interceptors, None
    return client

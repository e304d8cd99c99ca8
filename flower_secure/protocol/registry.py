"""The protocols, by the name that a strategy selects."""

from flower_secure.protocol.base import Protocol, SiteProtocol
from flower_secure.protocol.paillier.registration import PAILLIER
from flower_secure.protocol.secret_share.registration import SECRET_SHARE

PROTOCOLS: dict[str, Protocol] = {"paillier": PAILLIER, "secret-share": SECRET_SHARE}


def site_protocols() -> list[type[SiteProtocol]]:
    """List the site halves, of both levels of trust."""
    return [half for protocol in PROTOCOLS.values() for half in protocol.sites]

"""The protocols, by the name that a strategy selects."""

from flower_secure.errors import SettingError
from flower_secure.protocol.base import Protocol, SiteProtocol
from flower_secure.protocol.paillier import PaillierCoordinator, PaillierOpener, PaillierSite
from flower_secure.protocol.paillier_pinned import PinnedPaillierCoordinator, PinnedPaillierSite
from flower_secure.protocol.pinning import Consortium
from flower_secure.protocol.secret_share import SecretShareCoordinator, SecretShareSite
from flower_secure.protocol.secret_share_pinned import (
    PinnedSecretShareCoordinator,
    PinnedSecretShareSite,
)
from flower_secure.protocol.sizing import Risks


def _paillier(
    risks: Risks,
    consortium: Consortium | None,
    threshold: int | None = None,
    key_bits: int = 2048,
    scheme: str = "packed",
) -> PaillierOpener:
    if consortium is None:
        return PaillierCoordinator(threshold, key_bits, scheme, risks)
    pinned = PinnedPaillierCoordinator(consortium, scheme)
    if threshold not in (None, pinned.key.threshold):
        raise SettingError("threshold", threshold, f"the key's, {pinned.key.threshold}")
    if key_bits not in (2048, pinned.key_bits):
        raise SettingError("key_bits", key_bits, f"the key's, {pinned.key_bits}")
    return pinned


def _secret_share(risks: Risks, consortium: Consortium | None) -> SecretShareCoordinator:
    if consortium is None:
        return SecretShareCoordinator(risks)
    return PinnedSecretShareCoordinator(consortium)


PROTOCOLS = {
    "paillier": Protocol((PaillierSite, PinnedPaillierSite), _paillier),
    "secret-share": Protocol((SecretShareSite, PinnedSecretShareSite), _secret_share),
}


def site_protocols() -> list[type[SiteProtocol]]:
    """List the site halves, of both levels of trust."""
    return [half for protocol in PROTOCOLS.values() for half in protocol.sites]

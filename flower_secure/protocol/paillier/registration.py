"""Threshold Paillier at both levels of trust."""

from flower_secure.errors import SettingError
from flower_secure.protocol.base import Protocol
from flower_secure.protocol.paillier.coordinator import PaillierCoordinator, PaillierOpener
from flower_secure.protocol.paillier.pinned import PinnedPaillierCoordinator, PinnedPaillierSite
from flower_secure.protocol.paillier.site import PaillierSite
from flower_secure.protocol.pinning import Consortium
from flower_secure.protocol.sizing import Risks


def _coordinator(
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


PAILLIER = Protocol((PaillierSite, PinnedPaillierSite), _coordinator)

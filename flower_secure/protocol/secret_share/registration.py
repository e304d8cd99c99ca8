"""Secret sharing at both levels of trust."""

from flower_secure.protocol.base import Protocol
from flower_secure.protocol.pinning import Consortium
from flower_secure.protocol.secret_share.coordinator import SecretShareCoordinator
from flower_secure.protocol.secret_share.pinned import (
    PinnedSecretShareCoordinator,
    PinnedSecretShareSite,
)
from flower_secure.protocol.secret_share.site import SecretShareSite
from flower_secure.protocol.sizing import Risks


def _coordinator(risks: Risks, consortium: Consortium | None) -> SecretShareCoordinator:
    if consortium is None:
        return SecretShareCoordinator(risks)
    return PinnedSecretShareCoordinator(consortium)


SECRET_SHARE = Protocol((SecretShareSite, PinnedSecretShareSite), _coordinator)

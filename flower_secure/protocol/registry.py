"""The protocols that a site speaks."""

from flower_secure.protocol.base import SiteProtocol
from flower_secure.protocol.paillier.pinned import PinnedPaillierSite
from flower_secure.protocol.paillier.site import PaillierSite
from flower_secure.protocol.secret_share.pinned import PinnedSecretShareSite
from flower_secure.protocol.secret_share.site import SecretShareSite

SITE_PROTOCOLS: tuple[type[SiteProtocol], ...] = (
    PaillierSite,
    PinnedPaillierSite,
    SecretShareSite,
    PinnedSecretShareSite,
)

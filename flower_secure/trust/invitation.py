"""The files by which a consortium is formed. The coordinator invites, and each site answers."""

from typing import Annotated

from pydantic import Field

from flower_secure.trust.access import Address, Certificate, NodeKey
from flower_secure.trust.documents import Document, Hex32
from flower_secure.trust.passphrase import PassphraseLock
from flower_secure.trust.roster import Card
from flower_secure.trust.token import TokenLock


class Invitation(Document):
    """Where the SuperLink will be, its CA's certificate, and who signs the coordinator's log."""

    kind = "invitation"

    address: Address
    authority: Certificate
    coordinator: Card


class SiteCard(Document):
    """A site's public keys, and the fingerprint of the invitation that it answers."""

    kind = "site-card"

    card: Card
    node_key: NodeKey
    invitation: Hex32


class AuthorityKey(Document):
    """The CA's private key, locked as an identity is."""

    kind, mode = "authority-key", 0o600

    lock: Annotated[PassphraseLock | TokenLock, Field(discriminator="method")]

"""Who belongs to the consortium, how they reach its SuperLink, and its public Paillier key.

A consortium is formed by two more files: the coordinator invites, and each site answers.
"""

import ipaddress
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, StringConstraints, model_validator

from flower_secure.crypto.paillier import PublicKey
from flower_secure.crypto.proofs import Verifiers
from flower_secure.crypto.threshold import ThresholdKey
from flower_secure.errors import FileError, SettingError
from flower_secure.protocol.pinning import CeremonyKey, Consortium
from flower_secure.trust.documents import Document, Fields, Hex32, read

_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9][A-Za-z0-9.-]{0,252})):([0-9]{1,5})")

# Names become parts of file names.
_NAME = r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}"
Name = Annotated[str, StringConstraints(pattern=f"^{_NAME}$")]
Number = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{1,1024}$")]


def split_address(address: str, setting: str = "address") -> tuple[str, int]:
    """Read HOST:PORT. An IPv6 host stands in brackets."""
    found = _ADDRESS.fullmatch(address)
    if found is None or not 0 < int(found[3]) < 2**16:
        raise SettingError(setting, address, "HOST:PORT, such as studies.example.org:8443")
    return found[1] or found[2], int(found[3])


def require_reachable(address: str) -> str:
    """Refuse an address that stands for every interface, at which no site can connect."""
    host, _ = split_address(address)
    if host == "0.0.0.0" or (":" in host and not _is_specific(host)):
        raise SettingError("address", address, "the name or address that the hospitals connect to")
    return address


def _is_specific(host: str) -> bool:
    try:
        return not ipaddress.ip_address(host).is_unspecified
    except ValueError:
        return False


def _certificate(text: str) -> str:
    from flower_secure.trust.certificates import expiry

    expiry(text.encode())
    return text


def _node_key(text: str) -> str:
    from flower_secure.trust.certificates import read_point

    if not re.fullmatch(r"0[23][0-9a-f]{96}", text):  # One spelling, so that no key is in twice.
        raise ValueError("it is no compressed point")
    read_point(text)
    return text


Address = Annotated[str, AfterValidator(require_reachable)]
Certificate = Annotated[str, AfterValidator(_certificate)]
NodeKey = Annotated[str, AfterValidator(_node_key)]


class Access(Fields):
    """The SuperLink's address, the certificate of its CA, and each member's node key by name."""

    address: Address
    authority: Certificate
    node_keys: dict[str, NodeKey]


class Card(Document):
    """A party's name, with its Ed25519 and X25519 public keys."""

    kind = "card"

    name: Name
    signing_key: Hex32
    sealing_key: Hex32


class RosterEntry(Fields):
    """A site. A light one takes part through a relay, and holds no share."""

    card: Card
    light: bool


class Roster(Document):
    """The members, how many may side with the coordinator, and who signs the coordinator's log.

    One that `consortium admit` wrote also has `access`, so that its fingerprint covers that.
    """

    kind = "roster"

    colluders: Annotated[int, Field(ge=0)]
    members: tuple[RosterEntry, ...]
    coordinator: Card | None
    access: Access | None = None

    @classmethod
    def of(
        cls,
        full: Sequence[Card],
        colluders: int,
        light: Sequence[Card] = (),
        coordinator: Card | None = None,
        access: Access | None = None,
    ) -> Self:
        """Assemble a roster. The order of the cards does not change its fingerprint."""
        members = [RosterEntry(card=card, light=False) for card in full]
        members += [RosterEntry(card=card, light=True) for card in light]
        ordered = tuple(sorted(members, key=lambda member: member.card.name))
        # Checked first by itself, so that a mistake is not wrapped in pydantic's report.
        fields: dict[str, Any] = {"members": ordered, "coordinator": coordinator, "access": access}
        cls.model_construct(colluders=colluders, **fields)._check()
        return cls(colluders=colluders, **fields)

    def content(self) -> dict[str, Any]:
        """Leave `access` out where there is none: such a roster keeps its fingerprint."""
        return self.model_dump(exclude={"access"} if self.access is None else None)

    @model_validator(mode="after")
    def _validate(self) -> Self:
        self._check()
        return self

    def _check(self) -> None:
        seen: set[str] = set()
        for card in self.cards:
            marks = {f"name {card.name.lower()}", card.signing_key, card.sealing_key}
            if marks & seen:
                raise SettingError("card", card.name, "the only one with its name and its keys")
            seen |= marks
        if self.access is not None:
            keys = self.access.node_keys
            names = {member.card.name for member in self.members}
            if keys.keys() != names or len({*keys.values()}) < len(names):
                raise SettingError("node keys", sorted(keys), "one of its own for each member")
        if len(self.full) < 2:
            raise SettingError("full members", len(self.full), "2 or more")
        if not 0 <= self.colluders <= len(self.full) - 2:
            allowed = f"0 to {len(self.full) - 2}, so that two full members are honest"
            raise SettingError("colluders", self.colluders, allowed)

    @property
    def full(self) -> list[Card]:
        """The members that hold shares, in the order of those."""
        return [member.card for member in self.members if not member.light]

    @property
    def light(self) -> list[Card]:
        """The members that take part through a relay."""
        return [member.card for member in self.members if member.light]

    @property
    def cards(self) -> list[Card]:
        """Everyone, the coordinator included."""
        return [*self.full, *self.light, *([self.coordinator] if self.coordinator else [])]

    @property
    def least_threshold(self) -> int:
        """The least t with 2t > n + c: any two groups of t holders share an honest one."""
        return (len(self.full) + self.colluders) // 2 + 1

    def without(self, name: str) -> "Roster":
        """Return the roster that is left when a member goes."""
        names = [member.card.name for member in self.members]
        if name not in names:
            raise SettingError("name", name, f"a member: {', '.join(names)}")
        full = [card for card in self.full if card.name != name]
        light = [card for card in self.light if card.name != name]
        if (access := self.access) is not None:
            keys = {member: key for member, key in access.node_keys.items() if member != name}
            access = access.model_copy(update={"node_keys": keys})
        return Roster.of(full, self.colluders, light, self.coordinator, access)


class KeyFile(Document):
    """The public side of one epoch's key. It serves the one roster that it names."""

    kind = "key"

    roster: Hex32
    epoch: Annotated[int, Field(ge=1)]
    threshold: int
    holders: tuple[Name, ...]
    modulus: Number
    base: Number
    verifier_base: Number
    verifiers: tuple[Number, ...]

    @property
    def bits(self) -> int:
        """The size of the modulus."""
        return int(self.modulus, 16).bit_length()

    @property
    def pinned(self) -> CeremonyKey:
        """The key as the protocol uses it."""
        public = PublicKey(int(self.modulus, 16), int(self.base, 16))
        powers = tuple(int(power, 16) for power in self.verifiers)
        return CeremonyKey(
            self.epoch,
            ThresholdKey(public, len(self.holders), self.threshold),
            self.holders,
            Verifiers(int(self.verifier_base, 16), powers),
        )


def require_name(name: str) -> None:
    """Refuse what cannot be a party's name."""
    if not re.fullmatch(_NAME, name):
        allowed = "1 to 64 of A-Z, a-z, 0-9, '.', '_' and '-', starting with a letter or digit"
        raise SettingError("name", name, allowed)


def read_key(path: Path, roster: Roster) -> KeyFile:
    """Read a key that must have been dealt for this roster."""
    key = read(path, KeyFile)
    if key.roster != roster.fingerprint:
        raise FileError(
            f"the key {path} was dealt for the roster {key.roster[:16]}, "
            f"not for {roster.fingerprint[:16]}: a new roster needs a new key"
        )
    holders = tuple(card.name for card in roster.full)
    if key.holders != holders or len(key.verifiers) != len(holders):
        raise FileError(f"the holders of the key {path} are not the roster's full members")
    if not roster.least_threshold <= key.threshold <= len(holders):
        raise FileError(
            f"the key {path} has a threshold of {key.threshold}, "
            f"and the roster needs {roster.least_threshold} to {len(holders)}"
        )
    return key


def consortium_of(roster: Roster, key: KeyFile | None) -> Consortium:
    """Return a roster and its key as the protocols use them."""
    return Consortium(
        bytes.fromhex(roster.fingerprint),
        {member.card.name: bytes.fromhex(member.card.signing_key) for member in roster.members},
        roster.colluders,
        frozenset(card.name for card in roster.light),
        None if key is None else key.pinned,
    )


def load_consortium(roster: Path, key: Path | None = None) -> Consortium:
    """Read the consortium's public files."""
    parties = read(roster, Roster)
    return consortium_of(parties, None if key is None else read_key(key, parties))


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

"""The pinned level of trust: sites that know each other's signing keys beforehand.

`flower_secure.trust` reads these from the consortium's files.
"""

import hashlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from flower_secure.crypto import channel
from flower_secure.crypto.proofs import Verifiers
from flower_secure.crypto.threshold import KeyShare, ThresholdKey
from flower_secure.errors import Refusal, SettingError, WireError
from flower_secure.protocol.messages import Credentials, Identity, Plan, Share


@dataclass(frozen=True)
class CeremonyKey:
    """The public side of a Paillier key that was dealt offline."""

    epoch: int
    key: ThresholdKey
    holders: tuple[str, ...]
    """Names, in the order of their shares."""
    verifiers: Verifiers


@dataclass(frozen=True)
class Consortium:
    """What every party knows beforehand.

    Attributes
    ----------
    fingerprint
        The roster's hash, which every signature covers.
    members
        Each site's Ed25519 public key, by name.
    colluders
        How many members may side with the coordinator.
    light
        The members that take part through a relay only.
    key
        The Paillier key, if the consortium has one.
    """

    fingerprint: bytes
    members: Mapping[str, bytes]
    colluders: int = 0
    light: Collection[str] = ()
    key: CeremonyKey | None = None

    @property
    def least_sites(self) -> int:
        """A sum must hold two honest sites."""
        return self.colluders + 2

    @property
    def full(self) -> int:
        """How many members take part directly."""
        return len(self.members) - len(self.light)

    @property
    def quorum(self) -> int:
        """The number of full members for which any two such groups share an honest one."""
        return max(self.least_sites, (self.full + self.colluders) // 2 + 1)

    def among(self, names: Collection[str]) -> "Consortium":
        """Narrow it to a job's members, or with no names not at all. Raises SettingError.

        All the colluders may be among them. The Paillier key stays behind, since its threshold
        and its holders are the whole roster's.
        """
        full = [name for name in self.members if name not in self.light]
        if len({*names} & {*full}) < len(names):
            raise SettingError("members", list(names), f"of {', '.join(full)}, each once")
        if len(names) in (0, len(full)):
            return self
        if len(names) < self.least_sites:
            allowed = f"{self.least_sites} or more, so that two are beyond the colluders"
            raise SettingError("members", list(names), allowed)
        members = {name: self.members[name] for name in full if name in names}
        return replace(self, members=members, light=(), key=None)

    def statement(self, purpose: str, *parts: bytes) -> bytes:
        """Return the bytes that are signed."""
        return channel.label(f"signed/{purpose}", self.fingerprint, *parts)

    def verify(self, name: str, signature: bytes, purpose: str, *parts: bytes) -> None:
        """Raise WireError unless this member signed."""
        try:
            signer = Ed25519PublicKey.from_public_bytes(self.members[name])
            signer.verify(signature, self.statement(purpose, *parts))
        except (KeyError, InvalidSignature):
            raise WireError(f"a signed {purpose} is not from the member that it names") from None

    def credentials(self, identity: Identity, run: int) -> Credentials:
        """Return an identity's credentials, or raise WireError unless they hold for this run."""
        if (claimed := identity.credentials) is None:
            raise WireError("an identity is not signed")
        parts = _identity_parts(identity, run, claimed.view, claimed.relay, claimed.bundle)
        self.verify(claimed.name, claimed.signature, "identity", *parts)
        return claimed

    def check_cohort(self, plan: Plan) -> None:
        """Raise WireError unless the plan's sites are distinct full members."""
        if tuple(identity.site for identity in plan.identities) != plan.cohort:
            raise WireError("the plan does not have an identity for each site")
        signed = [self.credentials(identity, plan.sum_id.run) for identity in plan.identities]
        names = [credentials.name for credentials in signed]
        if len(set(names)) < len(names) or any(name in self.light for name in names):
            raise WireError("the cohort has a member twice, or one that may only use a relay")
        if len({credentials.view for credentials in signed}) > 1:
            raise WireError("the cohort's sites were given different run configs")
        require_one_bundle(plan)


@dataclass(frozen=True)
class Pin:
    """A site's place in a consortium, and its policy's demands on the protocol.

    Attributes
    ----------
    consortium
        With the policy's own number of colluders.
    name, sign
        The site's name in the roster, and its Ed25519 signing function.
    advance
        Durably records a position under a name, unless one as high is there. Tells whether it did.
    schemes
        Those allowed, of "secret-share", "packed" and "lattice".
    key_share
        Unlocks the site's share of the consortium's key, or gives None if it holds none.
    relay
        For a light member, the member that it trusts with its update.
    view
        A hash of the run config that this site was given.
    bundle
        The hash of the app bundle that this site runs, or empty if its node cannot tell.
    relays_for
        The light members whose updates this site takes into its own.
    """

    consortium: Consortium
    name: str
    sign: Callable[[bytes], bytes] = field(repr=False)
    advance: Callable[[str, int], bool] = field(repr=False)
    schemes: Collection[str]
    key_share: Callable[[], KeyShare | None] = field(repr=False)
    relay: str = ""
    view: bytes = b""
    relays_for: Collection[str] = ()
    bundle: bytes = b""

    def among(self, names: Collection[str]) -> "Pin":
        """Narrow it to a job's members. Part of a roster has secret sharing only."""
        if (consortium := self.consortium.among(names)) is self.consortium:
            return self
        return replace(self, consortium=consortium, schemes={"secret-share"} & {*self.schemes})

    def signature(self, purpose: str, *parts: bytes) -> bytes:
        """Sign for `Consortium.verify`."""
        return self.sign(self.consortium.statement(purpose, *parts))

    def vouch(self, identity: Identity, run: int) -> Identity:
        """Sign the site's key for this run."""
        signature = self.signature(
            "identity", *_identity_parts(identity, run, self.view, self.relay, self.bundle)
        )
        signed = Credentials(
            name=self.name,
            view=self.view,
            relay=self.relay,
            signature=signature,
            bundle=self.bundle,
        )
        return Identity(site=identity.site, key=identity.key, credentials=signed)

    def require_scheme(self, scheme: str) -> None:
        """Refuse a scheme that the policy does not list."""
        if scheme not in self.schemes:
            raise Refusal("scheme-not-allowed", f"the policy does not allow {scheme!r}")


def require_one_bundle(plan: Plan, *others: bytes) -> None:
    """Raise WireError if those who can tell, of the plan's sites and these, run different apps."""
    signed = (identity.credentials for identity in plan.identities)
    if len({*others, *(each.bundle for each in signed if each is not None)} - {b""}) > 1:
        raise WireError("the sum's sites run different app bundles")


def contribution_parts(plan: Plan, site: int, vector_digest: bytes, share: Share) -> list[bytes]:
    """Return what a site signs. The plan binds the run, round, cohort, settings and model."""
    return [plan.digest, site.to_bytes(8), vector_digest, hashlib.sha256(share.attachment).digest()]


def vector_digest(share: Share) -> bytes:
    """Hash the part of a share that key holders need not see."""
    return hashlib.sha256(share.vector).digest()


def _identity_parts(
    identity: Identity, run: int, view: bytes, relay: str, bundle: bytes
) -> list[bytes]:
    return [run.to_bytes(8), identity.site.to_bytes(8), identity.key, view, relay.encode(), bundle]

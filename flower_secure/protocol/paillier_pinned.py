"""Threshold Paillier against a coordinator that lies: holders verify and add for themselves.

Contributions are signed, so anyone can verify and add them with no secret. Key holders also agree
on who is in a sum before any of them decrypts, since parts for different lists would combine into a
weighted sum of the coordinator's choosing. A list that leaves out any full member needs the
signatures of a threshold of holders first.
"""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence

from gmpy2 import mpz

from flower_secure.crypto import channel, paillier, proofs, threshold
from flower_secure.crypto.paillier import PublicKey
from flower_secure.errors import Refusal, RoundError, SettingError, WireError
from flower_secure.protocol import wire
from flower_secure.protocol.base import Directory
from flower_secure.protocol.link import SLOW, Link, Steps
from flower_secure.protocol.messages import Bytes32, Name, Opening, Plan, Share, SiteId
from flower_secure.protocol.paillier import Key, PaillierOpener, PaillierSite, Terms
from flower_secure.protocol.paillier_schemes import Scheme, scheme_for
from flower_secure.protocol.pinning import (
    CeremonyKey,
    Consortium,
    Pin,
    contribution_parts,
    vector_digest,
)
from flower_secure.protocol.values import Values
from flower_secure.protocol.wire import Blob, Message

_log = logging.getLogger("flwr.secure")

_LIST_PURPOSE = "contributor list"

NAME = "pinned-paillier"
WRONG_SHARE = "wrong-share"


class Signed(Message):
    """A share without its open part."""

    site: SiteId
    vector_digest: Bytes32
    share: Share


class Transcript(Message):
    """All that it takes to check one packed sum."""

    plan: Plan
    contributions: tuple[Signed, ...]
    roots: Blob
    """The w of each summed ciphertext."""


def pinned_scheme(consortium: Consortium, plan: Plan) -> tuple[CeremonyKey, Scheme]:
    """Return the plan's key and scheme, or refuse unless the key is the consortium's."""
    terms, pinned = wire.decode(plan.terms, Terms, stored=True), consortium.key
    if pinned is None or terms.key.read() != pinned.key:
        raise Refusal("wrong-key", "the plan's key is not the consortium's current one")
    return pinned, scheme_for(terms.scheme, plan, pinned.key.public)


def proof_context(plan: Plan, site: int) -> bytes:
    """Bind a proof to its sender and its sum."""
    return channel.label("contribution", plan.digest, site.to_bytes(8))


def verified_ciphertexts(consortium: Consortium, plan: Plan, signed: Signed) -> list[mpz]:
    """Return a contribution's ciphertexts, or raise WireError if its signature or proof fails."""
    _, scheme = pinned_scheme(consortium, plan)
    parts = contribution_parts(plan, signed.site, signed.vector_digest, signed.share)
    consortium.verify(
        plan.names.get(signed.site, ""), signed.share.signature, "contribution", *parts
    )
    size, attachment = scheme.ciphertexts * 2 * scheme.key.size, signed.share.attachment
    ciphertexts = paillier.from_bytes(attachment[:size], 2 * scheme.key.size)
    proof = bytes(attachment[size:])
    proofs.check_plaintexts(scheme.key, ciphertexts, proof, proof_context(plan, signed.site))
    return ciphertexts


def verified_vectors(
    consortium: Consortium, plan: Plan, offered: Sequence[Signed]
) -> Iterable[list[mpz]]:
    """Return the ciphertexts of contributions that are sound, distinct and enough."""
    if len({signed.site for signed in offered}) < len(offered):
        raise WireError("a site's contribution is there twice")
    if len(offered) < plan.min_sites:
        detail = f"the sum has {len(offered)} contributions and needs {plan.min_sites}"
        raise Refusal("too-few-sites", detail)
    return (verified_ciphertexts(consortium, plan, signed) for signed in offered)


def replay(consortium: Consortium, transcript: Transcript) -> Values:
    """Return the sum that a transcript proves, with its check value."""
    plan = transcript.plan
    consortium.check_cohort(plan)
    pinned, scheme = pinned_scheme(consortium, plan)
    vectors = verified_vectors(consortium, plan, transcript.contributions)
    total = paillier.add_twice(scheme.key, list(vectors))
    roots = paillier.from_bytes(transcript.roots, scheme.key.size)
    plaintexts = threshold.decrypt(pinned.key, total, roots)
    return scheme.from_plaintexts(plaintexts, len(transcript.contributions))


class EndorseList(Opening):
    """Asks a holder to sign the list of contributors. It signs one for each round and purpose."""

    sites: tuple[SiteId, ...]

    @property
    def acts(self) -> tuple[str, ...]:
        """Signing opens nothing yet."""
        return ("endorse",)


class ListEndorsement(Message):
    """A holder's signature on a plan and its contributors."""

    holder: Name
    signature: bytes


def _endorse_list(pin: Pin, request: EndorseList) -> ListEndorsement:
    """Sign a list."""
    signature = pin.signature(_LIST_PURPOSE, *_story(request.plan, request.sites))
    return ListEndorsement(holder=pin.name, signature=signature)


def _require_agreement(
    consortium: Consortium,
    pinned: CeremonyKey,
    plan: Plan,
    sites: Collection[int],
    offered: Collection[ListEndorsement],
) -> None:
    """Refuse these distinct contributors unless they are everyone, or enough holders signed."""
    if not offered and len(sites) == consortium.full:
        return
    signed = {each.holder for each in offered if _is_sound(consortium, pinned, plan, sites, each)}
    if len(signed) < pinned.key.threshold:
        detail = f"{len(signed)} key holders signed the list, and {pinned.key.threshold} must"
        raise Refusal("no-agreement", detail)


def _gather_endorsements(
    link: Link,
    consortium: Consortium,
    pinned: CeremonyKey,
    plan: Plan,
    sites: Collection[int],
    holders: Collection[int],
) -> Steps[dict[int, ListEndorsement]]:
    """Return the holders' signatures by node. A sum of everyone needs none, and no exchange."""
    if len(sites) == consortium.full:
        return {}
    request = EndorseList(plan=plan, sites=tuple(sites))

    def enough(answers: Mapping[int, ListEndorsement]) -> bool:
        offered = answers.values()
        signers = {
            each.holder for each in offered if _is_sound(consortium, pinned, plan, sites, each)
        }
        return len(signers) >= pinned.key.threshold

    answers = yield from link.ask(dict.fromkeys(holders, request), ListEndorsement, enough=enough)
    sound = {
        node: answer
        for node, answer in answers.items()
        if _is_sound(consortium, pinned, plan, sites, answer)
    }
    if (signed := len({answer.holder for answer in sound.values()})) < pinned.key.threshold:
        raise RoundError(
            "too-few-holders",
            f"{signed} of {pinned.key.holders} key holders answered, and the threshold is "
            f"{pinned.key.threshold} ({link.explain(holders)})",
        )
    return sound


def _is_sound(
    consortium: Consortium,
    pinned: CeremonyKey,
    plan: Plan,
    sites: Iterable[int],
    endorsement: ListEndorsement,
) -> bool:
    try:
        consortium.verify(
            endorsement.holder, endorsement.signature, _LIST_PURPOSE, *_story(plan, sites)
        )
    except WireError:
        return False
    return endorsement.holder in pinned.holders


def _story(plan: Plan, sites: Iterable[int]) -> list[bytes]:
    return [plan.digest, b"".join(site.to_bytes(8) for site in sorted(set(sites)))]


class DecryptSigned(Opening):
    """Asks a holder for its part in opening the sum of these contributions."""

    contributions: tuple[Signed, ...]
    endorsements: tuple[ListEndorsement, ...] = ()

    @property
    def acts(self) -> tuple[str, ...]:
        """To answer for a list that nobody signed is to sign no other."""
        return ("open",) if self.endorsements else ("open", "endorse")


class ProvenPart(Message):
    """A holder's partial decryptions, and the proof that its own share made them."""

    values: Blob
    proof: Blob


class PinnedPaillierSite(PaillierSite):
    """Encrypts under the consortium's key only, and never deals one."""

    name, pinned = NAME, True
    requests = (EndorseList, DecryptSigned)

    def check(self, plan: Plan) -> None:
        """Insist on the pinned key, and on a threshold at which no two groups open two sums."""
        pin = self.state.pinned
        pin.require_scheme(wire.decode(plan.terms, Terms).scheme)
        key = pinned_scheme(pin.consortium, plan)[0].key
        if 2 * key.threshold <= key.holders + pin.consortium.colluders:
            raise Refusal("weak-threshold", "the key's threshold is too low for the colluders")

    def prove(
        self, plan: Plan, key: PublicKey, ciphertexts: Sequence[mpz], exponents: Sequence[int]
    ) -> bytes:
        """Show that the site knows what it encrypted, so it cannot be another's ciphertext."""
        context = proof_context(plan, self.state.site)
        return proofs.prove_plaintexts(key, ciphertexts, exponents, context)

    def answer(self, request: Message) -> Message:
        """Sign a list. Or verify the contributions, add them and decrypt that sum in part."""
        pin = self.state.pinned
        if isinstance(request, EndorseList):
            return _endorse_list(pin, request)
        assert isinstance(request, DecryptSigned)
        pinned, scheme = pinned_scheme(pin.consortium, request.plan)
        try:
            vectors = verified_vectors(pin.consortium, request.plan, request.contributions)
            total = paillier.add(scheme.key, vectors)
        except WireError as error:
            raise Refusal("forged-contribution", str(error)) from None
        sites = [each.site for each in request.contributions]
        _require_agreement(pin.consortium, pinned, request.plan, sites, request.endorsements)
        if (share := pin.key_share()) is None:
            raise Refusal("no-key-share", "this site holds no share of the consortium's key")
        residues = [value % scheme.key.modulus for value in total]
        part = threshold.decrypt_partly(pinned.key, share, residues)
        proof = proofs.prove_part(pinned.key, pinned.verifiers, share, residues, part)
        return ProvenPart(values=paillier.to_bytes(part, scheme.key.size), proof=proof)


class PinnedPaillierCoordinator(PaillierOpener):
    """Forwards the signed contributions, and names a holder whose part is wrong."""

    name = NAME
    consortium: Consortium

    def __init__(self, consortium: Consortium, scheme: str) -> None:
        if consortium.key is None:
            raise SettingError("key", None, "the consortium's key file, since there is a roster")
        self.consortium, self._pinned = consortium, consortium.key
        super().__init__(scheme, self._pinned.key.public.modulus.bit_length())
        self._holders: dict[int, int] = {}

    @property
    def key(self) -> Key:
        """The ceremony's key."""
        return Key.of(self._pinned.key)

    def least_sites(self, sites: int, sampled: int) -> int:
        """A sum must hold two honest sites."""
        return self.consortium.least_sites

    def prepare(
        self, link: Link, directory: Directory, cohort: Sequence[int], sampled: int
    ) -> Steps[None]:
        """Find the holders' nodes."""
        self._holders = {
            site: self._pinned.holders.index(identity.name)
            for site, identity in directory.items()
            if identity.name in self._pinned.holders and site in link.online
        }
        yield from ()

    def share_bytes(self, plan: Plan) -> tuple[int, int]:
        """The proof follows the ciphertexts."""
        open_part, ciphertexts = super().share_bytes(plan)
        return open_part, ciphertexts + proofs.plaintext_proof_bytes(self._pinned.key.public)

    def verify(self, plan: Plan, site: int, share: Share) -> None:
        """Check the proof too, since the holders would refuse the whole sum for one bad one."""
        verified_ciphertexts(self.consortium, plan, _forwarded(site, share))

    def roots(
        self, link: Link, plan: Plan, shares: Mapping[int, Share], residues: list[mpz]
    ) -> Steps[list[mpz]]:
        """Combine the parts whose proofs hold."""
        key, size = self._pinned.key, self._pinned.key.public.size
        contributions = tuple(_forwarded(site, share) for site, share in shares.items())
        agreed = yield from _gather_endorsements(
            link, self.consortium, self._pinned, plan, list(shares), self._holders
        )
        request = DecryptSigned(
            plan=plan, contributions=contributions, endorsements=tuple(agreed.values())
        )
        parts: dict[int, list[mpz]] = {}
        checked: set[int] = set()

        def enough(answers: Mapping[int, ProvenPart]) -> bool:
            for site in answers.keys() - checked:
                checked.add(site)
                if (part := self._proven(link, site, answers[site], residues)) is not None:
                    parts[self._holders[site]] = part
            return len(parts) >= key.threshold

        slow = [site for site in self._holders if link.failures.get(site) == SLOW]
        asked = [*agreed, *slow] if agreed else self._holders
        enough((yield from link.ask(dict.fromkeys(asked, request), ProvenPart, enough=enough)))
        roots = self.combine(link, parts, self._holders)
        if self.scheme_name == "packed":
            written = paillier.to_bytes(roots, size)
            link.evidence.append(Transcript(plan=plan, contributions=contributions, roots=written))
        return roots

    def _proven(
        self, link: Link, site: int, answer: ProvenPart, residues: list[mpz]
    ) -> list[mpz] | None:
        key, holder = self._pinned.key, self._holders[site]
        try:
            if len(answer.values) != key.public.size * len(residues):
                raise WireError("the part has the wrong length")
            part = paillier.from_bytes(answer.values, key.public.size)
            proof = bytes(answer.proof)
            proofs.check_part(key, self._pinned.verifiers, holder, residues, part, proof)
        except WireError as error:
            link.failures[site] = WRONG_SHARE
            _log.error("Key holder %r sent a wrong share: %s.", self._pinned.holders[holder], error)
            return None
        return part


def _forwarded(site: int, share: Share) -> Signed:
    bare = Share(vector=b"", attachment=share.attachment, signature=share.signature)
    return Signed(site=site, vector_digest=vector_digest(share), share=bare)

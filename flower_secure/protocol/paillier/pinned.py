"""Threshold Paillier against a coordinator that lies: holders verify and add for themselves."""

import logging
from collections.abc import Mapping, Sequence

from gmpy2 import mpz

from flower_secure.crypto import paillier, proofs, threshold
from flower_secure.crypto.paillier import PublicKey
from flower_secure.errors import Refusal, SettingError, WireError
from flower_secure.protocol import wire
from flower_secure.protocol.base import Directory
from flower_secure.protocol.link import SLOW, Link, Steps
from flower_secure.protocol.messages import Opening, Plan, Share
from flower_secure.protocol.paillier import agreement, signed
from flower_secure.protocol.paillier.agreement import EndorseList, ListEndorsement
from flower_secure.protocol.paillier.coordinator import PaillierOpener
from flower_secure.protocol.paillier.messages import Key, Terms
from flower_secure.protocol.paillier.signed import Signed, Transcript
from flower_secure.protocol.paillier.site import PaillierSite
from flower_secure.protocol.pinning import Consortium, vector_digest
from flower_secure.protocol.wire import Blob, Message

_log = logging.getLogger("flwr.secure")

NAME = "pinned-paillier"
WRONG_SHARE = "wrong-share"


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
        key = signed.pinned_scheme(pin.consortium, plan)[0].key
        if 2 * key.threshold <= key.holders + pin.consortium.colluders:
            raise Refusal("weak-threshold", "the key's threshold is too low for the colluders")

    def prove(
        self, plan: Plan, key: PublicKey, ciphertexts: Sequence[mpz], exponents: Sequence[int]
    ) -> bytes:
        """Show that the site knows what it encrypted, so it cannot be another's ciphertext."""
        context = signed.proof_context(plan, self.state.site)
        return proofs.prove_plaintexts(key, ciphertexts, exponents, context)

    def answer(self, request: Message) -> Message:
        """Sign a list. Or verify the contributions, add them and decrypt that sum in part."""
        pin = self.state.pinned
        if isinstance(request, EndorseList):
            return agreement.endorse(pin, request)
        assert isinstance(request, DecryptSigned)
        pinned, scheme = signed.pinned_scheme(pin.consortium, request.plan)
        try:
            total = signed.verified_sum(pin.consortium, request.plan, request.contributions)
        except WireError as error:
            raise Refusal("forged-contribution", str(error)) from None
        sites = [each.site for each in request.contributions]
        agreement.require(pin.consortium, pinned, request.plan, sites, request.endorsements)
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
        signed.verified_ciphertexts(self.consortium, plan, _forwarded(site, share))

    def roots(
        self, link: Link, plan: Plan, shares: Mapping[int, Share], residues: list[mpz]
    ) -> Steps[list[mpz]]:
        """Combine the parts whose proofs hold."""
        key, size = self._pinned.key, self._pinned.key.public.size
        contributions = tuple(_forwarded(site, share) for site, share in shares.items())
        agreed = yield from agreement.gather(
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

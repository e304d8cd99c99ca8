"""Signed Paillier contributions, which anyone can verify and add with no secret."""

from collections.abc import Sequence

from gmpy2 import mpz

from flower_secure.crypto import channel, paillier, proofs, threshold
from flower_secure.errors import Refusal, WireError
from flower_secure.protocol import wire
from flower_secure.protocol.messages import Bytes32, Plan, Share, SiteId
from flower_secure.protocol.paillier.messages import Terms
from flower_secure.protocol.paillier.schemes import Scheme, scheme_for
from flower_secure.protocol.pinning import CeremonyKey, Consortium, contribution_parts
from flower_secure.protocol.values import Values
from flower_secure.protocol.wire import Blob, Message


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
    terms, pinned = wire.decode(plan.terms, Terms), consortium.key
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


def verified_sum(consortium: Consortium, plan: Plan, offered: Sequence[Signed]) -> list[mpz]:
    """Add contributions that are sound, distinct and enough."""
    if len({signed.site for signed in offered}) < len(offered):
        raise WireError("a site's contribution is there twice")
    if len(offered) < plan.min_sites:
        detail = f"the sum has {len(offered)} contributions and needs {plan.min_sites}"
        raise Refusal("too-few-sites", detail)
    vectors = (verified_ciphertexts(consortium, plan, signed) for signed in offered)
    return paillier.add(pinned_scheme(consortium, plan)[1].key, vectors)


def replay(consortium: Consortium, transcript: Transcript) -> Values:
    """Return the sum that a transcript proves, with its check value."""
    plan = transcript.plan
    consortium.check_cohort(plan)
    pinned, scheme = pinned_scheme(consortium, plan)
    total = verified_sum(consortium, plan, transcript.contributions)
    roots = paillier.from_bytes(transcript.roots, scheme.key.size)
    plaintexts = threshold.decrypt(pinned.key, total, roots)
    return scheme.from_plaintexts(plaintexts, len(transcript.contributions))

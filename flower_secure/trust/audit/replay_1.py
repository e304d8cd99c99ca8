"""Replays a transcript of wire version 1 by the rules of that version. Never change those.

Of the live protocol it takes only the consortium's public keys.
"""

import hashlib

import numpy as np
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from gmpy2 import mpz

from flower_secure.crypto import channel, paillier, proofs, ring, threshold
from flower_secure.crypto.paillier import PublicKey
from flower_secure.crypto.threshold import ThresholdKey
from flower_secure.errors import WireError
from flower_secure.protocol.pinning import Consortium
from flower_secure.trust.audit import wire_1
from flower_secure.trust.audit.wire_1 import StoredContribution, StoredPlan, StoredTranscript

_CHECK_VALUE_BITS = 61
_LEAST_LIMIT = 127


def proven_digest(consortium: Consortium, transcript: StoredTranscript) -> bytes:
    """Return the hash of the sum that a transcript proves, as a log has it."""
    plan, offered = transcript.plan, transcript.contributions
    _check_cohort(consortium, plan)
    key = _pinned_key(consortium, plan)
    if len({each.site for each in offered}) < len(offered):
        raise WireError("a site's contribution is there twice")
    if len(offered) < plan.min_sites:
        raise WireError(f"the sum has {len(offered)} contributions and needs {plan.min_sites}")

    # Each site shifted its values up by the limit. The check value's limbs follow the values.
    limit = ((1 << (plan.bits - 1)) - 1) // len(plan.cohort)
    if limit < _LEAST_LIMIT:
        raise WireError("the plan's bits are too few for its cohort")
    width = plan.length + -(-_CHECK_VALUE_BITS // ((limit + 1).bit_length() - 1))
    slots = key.public.slots(plan.bits)
    count = -(-width // slots)

    vectors = (_verified(consortium, plan, key.public, count, each) for each in offered)
    roots = paillier.from_bytes(transcript.roots, key.public.size)
    plaintexts = threshold.decrypt(key, paillier.add(key.public, vectors), roots)
    shifted = np.array(paillier.unpack_slots(plaintexts, plan.bits, slots), np.int64)
    total = ring.zeros(width, plan.bits)
    total[:] = shifted[:width] - len(offered) * limit
    return hashlib.sha256(total.astype("<i8").tobytes()).digest()


def _check_cohort(consortium: Consortium, plan: StoredPlan) -> None:
    if tuple(identity.site for identity in plan.identities) != plan.cohort:
        raise WireError("the plan does not have an identity for each site")
    for identity in plan.identities:
        claimed = identity.credentials
        parts = [plan.sum_id.run.to_bytes(8), identity.site.to_bytes(8), identity.key]
        parts += [claimed.view, claimed.relay.encode()]
        _check_signature(consortium, claimed.name, claimed.signature, "identity", parts)
    names = set(plan.names.values())
    if len(names) < len(plan.cohort) or not names.isdisjoint(consortium.light):
        raise WireError("the cohort has a member twice, or one that may only use a relay")
    if len({identity.credentials.view for identity in plan.identities}) > 1:
        raise WireError("the cohort's sites were given different run configs")


def _pinned_key(consortium: Consortium, plan: StoredPlan) -> ThresholdKey:
    stated = wire_1.decode(plan.terms, wire_1.StoredTerms).key
    public = PublicKey(int.from_bytes(stated.modulus), int.from_bytes(stated.base))
    key = ThresholdKey(public, stated.holders, stated.threshold)
    if consortium.key is None or key != consortium.key.key:
        raise WireError("the plan's key is not the consortium's")
    return key


def _verified(
    consortium: Consortium, plan: StoredPlan, key: PublicKey, count: int, signed: StoredContribution
) -> list[mpz]:
    site, attachment = signed.site.to_bytes(8), signed.share.attachment
    parts = [plan.digest, site, signed.vector_digest, hashlib.sha256(attachment).digest()]
    name = plan.names.get(signed.site, "")
    _check_signature(consortium, name, signed.share.signature, "contribution", parts)
    size = count * 2 * key.size
    ciphertexts = paillier.from_bytes(attachment[:size], 2 * key.size)
    context = channel.label("contribution", plan.digest, site)
    proofs.check_plaintexts(key, ciphertexts, attachment[size:], context)
    return ciphertexts


def _check_signature(
    consortium: Consortium, name: str, signature: bytes, purpose: str, parts: list[bytes]
) -> None:
    statement = channel.label(f"signed/{purpose}", consortium.fingerprint, *parts)
    try:
        Ed25519PublicKey.from_public_bytes(consortium.members[name]).verify(signature, statement)
    except (KeyError, InvalidSignature):
        raise WireError(f"a signed {purpose} is not from the member that it names") from None

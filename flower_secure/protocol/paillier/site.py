"""A site's half of threshold Paillier: contributor, key holder and, once, dealer."""

from collections.abc import Sequence
from typing import ClassVar

from gmpy2 import mpz

from flower_secure.crypto import channel, paillier, threshold
from flower_secure.crypto.paillier import PublicKey
from flower_secure.crypto.threshold import KeyShare
from flower_secure.errors import Refusal, WireError
from flower_secure.protocol import wire
from flower_secure.protocol.base import SiteProtocol
from flower_secure.protocol.link import KEY_LOST
from flower_secure.protocol.messages import Plan, Share
from flower_secure.protocol.paillier.messages import NAME, Deal, Dealt, Decrypt, Key, Part, Terms
from flower_secure.protocol.paillier.schemes import scheme_for
from flower_secure.protocol.values import Values
from flower_secure.protocol.wire import Frame, Message


class PaillierSite(SiteProtocol):
    """Encrypts a vector, and helps decrypt the sum."""

    name = NAME
    requests: ClassVar[tuple[type[Message], ...]] = (Deal, Decrypt)

    def protect(self, plan: Plan, brief: Frame, values: Values) -> Share:
        """Encrypt under the plan's key."""
        terms = wire.decode(plan.terms, Terms)
        key = terms.key.read().public
        scheme = scheme_for(terms.scheme, plan, key)
        open_part, secret = scheme.split(values.words)
        plaintexts = scheme.to_plaintexts(Values(secret, values.wide))
        exponents = key.draw_exponents(len(plaintexts))
        ciphertexts = paillier.encrypt(key, plaintexts, exponents)
        proof = self.prove(plan, key, ciphertexts, exponents)
        return Share(
            vector=open_part, attachment=paillier.to_bytes(ciphertexts, 2 * key.size) + proof
        )

    def prove(
        self, plan: Plan, key: PublicKey, ciphertexts: Sequence[mpz], exponents: Sequence[int]
    ) -> bytes:
        """Return what follows the ciphertexts: nothing, where the coordinator is trusted to add."""
        return b""

    def answer(self, request: Message) -> Message:
        """Deal a key, or decrypt in part."""
        if isinstance(request, Deal):
            return _deal(request)
        assert isinstance(request, Decrypt)
        return self._decrypt(request)

    def _decrypt(self, request: Decrypt) -> Part:
        plan = request.plan
        if request.contributors < plan.min_sites:
            detail = f"the sum has {request.contributors} contributions and needs {plan.min_sites}"
            raise Refusal("too-few-sites", detail)
        terms = wire.decode(plan.terms, Terms)
        key = terms.key.read()
        size = key.public.size
        if len(request.residues) != size * scheme_for(terms.scheme, plan, key.public).ciphertexts:
            raise WireError("the number of ciphertexts is not the plan's")
        try:
            label = terms.key.share_label(request.holder)
            secret = self.state.key.unseal(bytes(request.sealed_share), label)
        except WireError as error:
            raise Refusal(KEY_LOST, str(error)) from None
        share = KeyShare(request.holder, int.from_bytes(secret))
        parts = threshold.decrypt_partly(key, share, paillier.from_bytes(request.residues, size))
        return Part(values=paillier.to_bytes(parts, size))


def _deal(request: Deal) -> Dealt:
    dealt, shares = threshold.deal(request.key_bits, len(request.holders), request.threshold)
    key = Key.of(dealt)
    sealed = tuple(
        channel.seal(
            share.value.to_bytes(dealt.public.size), holder.key, key.share_label(share.holder)
        )
        for share, holder in zip(shares, request.holders, strict=True)
    )
    return Dealt(key=key, sealed_shares=sealed)

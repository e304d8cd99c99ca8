"""Sums under a threshold Paillier key: the messages and both halves.

A site contributes, holds a share of the key and may, once, deal it. The coordinator never holds a
share.
"""

import logging
import os
import secrets
import time
from abc import abstractmethod
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar, Self

import gmpy2
from gmpy2 import mpz
from pydantic import AfterValidator, Field, model_validator

from flower_secure.crypto import channel, paillier, threshold
from flower_secure.crypto.paillier import PublicKey
from flower_secure.crypto.ring import Words
from flower_secure.crypto.threshold import KeyShare, ThresholdKey
from flower_secure.errors import Refusal, RoundError, SettingError, WireError
from flower_secure.protocol import wire
from flower_secure.protocol.base import CoordinatorProtocol, Directory, SiteProtocol
from flower_secure.protocol.link import DAMAGED, KEY_LOST, Link, Steps
from flower_secure.protocol.messages import Count, Identity, Opening, Plan, Share
from flower_secure.protocol.paillier_schemes import SCHEMES, Scheme, scheme_for
from flower_secure.protocol.sizing import Risks, committee_size
from flower_secure.protocol.values import Values
from flower_secure.protocol.wire import Blob, Frame, Message

_log = logging.getLogger("flwr.secure")

NAME = "paillier"
KEY_SIZES = (2048, 3072, 4096)
MAX_HOLDERS = 1024

Threshold = Annotated[int, Field(ge=2, le=MAX_HOLDERS)]

_DEALERS_TRIED = 3
_SLOW_ROUND_SECONDS = 60

# A ciphertext's cost in exponentiations modulo N: to encrypt it, and then, spread over the cores,
# for a holder's part and for the coordinator's.
_ENCRYPT, _OPEN = 0.15, 4.5


def _one_of(allowed: Container[object]) -> AfterValidator:
    def check(value: object) -> object:
        if value not in allowed:
            raise ValueError("not a known choice")
        return value

    return AfterValidator(check)


class Key(Message):
    """The public side of a threshold key."""

    modulus: Blob
    base: Blob
    holders: Threshold
    threshold: Threshold

    @model_validator(mode="after")
    def _is_strong(self) -> Self:
        public = self.read().public
        size = public.modulus.bit_length()
        if size not in KEY_SIZES or not public.modulus % 2 or self.threshold > self.holders:
            raise ValueError("the key's size or threshold is not allowed")
        if not 1 < public.base < public.modulus - 1:
            raise ValueError("the key's base would give no randomness")
        return self

    @classmethod
    def of(cls, key: ThresholdKey) -> Self:
        """Write a key."""
        public = key.public
        modulus, base = public.modulus.to_bytes(public.size), public.base.to_bytes(public.size)
        return cls(modulus=modulus, base=base, holders=key.holders, threshold=key.threshold)

    def read(self) -> ThresholdKey:
        """Return the key as numbers."""
        public = PublicKey(int.from_bytes(self.modulus), int.from_bytes(self.base))
        return ThresholdKey(public, self.holders, self.threshold)

    def share_label(self, holder: int) -> bytes:
        """Bind a sealed share to its key and its place."""
        numbers = (number.to_bytes(2) for number in (self.holders, self.threshold, holder))
        return channel.label("key-share", bytes(self.modulus), bytes(self.base), *numbers)


class Terms(Message):
    """The key, and how vectors are put under it."""

    key: Key
    scheme: Annotated[str, _one_of(SCHEMES)]


class Deal(Message):
    """Asks one site to make a key, seal a share to each holder and forget the rest."""

    key_bits: int
    threshold: Threshold
    holders: Annotated[tuple[Identity, ...], Field(max_length=MAX_HOLDERS)]

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        if self.key_bits not in KEY_SIZES:
            raise ValueError("the key's size is not allowed")
        if self.threshold > len(self.holders):
            raise ValueError("the threshold is above the number of holders")
        return self


class Dealt(Message):
    """A new key. The coordinator keeps the sealed shares, and cannot read them."""

    key: Key
    sealed_shares: tuple[Blob, ...]


class Decrypt(Opening):
    """Asks a holder for its part in opening the summed ciphertexts."""

    holder: Count
    sealed_share: Blob
    contributors: Count
    residues: Blob
    """The summed ciphertexts modulo N."""


class Part(Message):
    """A holder's partial decryptions."""

    values: Blob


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


@dataclass(frozen=True)
class _Total:
    open_sum: Words
    ciphertexts: list[mpz]


class PaillierOpener(CoordinatorProtocol[_Total]):
    """Multiplies ciphertexts and decrypts with the holders' parts, wherever the key came from."""

    def __init__(self, scheme: str, key_bits: int) -> None:
        if key_bits not in KEY_SIZES:
            raise SettingError("key_bits", key_bits, "2048, 3072 or 4096")
        if scheme not in SCHEMES:
            raise SettingError("scheme", scheme, " or ".join(map(repr, SCHEMES)))
        self.scheme_name, self.key_bits = scheme, key_bits
        self.tolerance = SCHEMES[scheme].tolerance

    @property
    @abstractmethod
    def key(self) -> Key:
        """The key in use."""

    @abstractmethod
    def roots(
        self, link: Link, plan: Plan, shares: Mapping[int, Share], residues: list[mpz]
    ) -> Steps[list[mpz]]:
        """Ask the holders, and `combine` their parts."""

    def review(self, sites: int, values: int) -> None:
        """Announce slow rounds."""
        seconds = packed_seconds(values, self.key_bits) if self.scheme_name == "packed" else 0
        if seconds > _SLOW_ROUND_SECONDS:
            _log.info(
                'With scheme="packed", %d values will take about %.1f minutes a round on machines '
                "like this one, and longer if the sites share it. For a few seconds, use "
                'scheme="lattice", which adds the Ring-LWE assumption, or SecretShareStrategy.',
                values,
                seconds / 60,
            )

    def bit_range(self, sites: int) -> tuple[int, int]:
        """Ask the scheme."""
        return SCHEMES[self.scheme_name].bit_range(sites)

    def terms(self, sites: int, sampled: int) -> Terms:
        """Name the key and the scheme."""
        return Terms(key=self.key, scheme=self.scheme_name)

    def share_bytes(self, plan: Plan) -> tuple[int, int]:
        """Return the sizes of the open part and of the ciphertexts."""
        scheme = self._scheme(plan)
        return scheme.sizes[0], scheme.ciphertexts * 2 * scheme.key.size

    def add(self, plan: Plan, shares: Mapping[int, Share]) -> _Total:
        """Add the open parts, and multiply the ciphertexts."""
        scheme = self._scheme(plan)
        size = 2 * scheme.key.size
        written = (share.attachment[: size * scheme.ciphertexts] for share in shares.values())
        product = paillier.add(scheme.key, (paillier.from_bytes(data, size) for data in written))
        return _Total(scheme.add(share.vector for share in shares.values()), product)

    def open(
        self, link: Link, plan: Plan, shares: Mapping[int, Share], total: _Total
    ) -> Steps[Values]:
        """Decrypt the sum."""
        scheme = self._scheme(plan)
        residues = [ciphertext % scheme.key.modulus for ciphertext in total.ciphertexts]
        roots = yield from self.roots(link, plan, shares, residues)
        plaintexts = threshold.decrypt(self.key.read(), total.ciphertexts, roots)
        secret_sum = scheme.from_plaintexts(plaintexts, len(shares))
        return Values(scheme.join(total.open_sum, secret_sum.words), secret_sum.wide)

    def combine(
        self, link: Link, parts: Mapping[int, Sequence[mpz]], asked: Iterable[int]
    ) -> list[mpz]:
        """Combine `threshold` parts, or say why there are fewer."""
        key = self.key.read()
        if len(parts) < key.threshold:
            raise RoundError(
                "too-few-holders",
                f"{len(parts)} of {key.holders} key holders answered, and the threshold is "
                f"{key.threshold} ({link.explain(asked)})",
            )
        return threshold.combine_parts(key, parts)

    def _scheme(self, plan: Plan) -> Scheme:
        return scheme_for(self.scheme_name, plan, self.key.read().public)


@dataclass(frozen=True)
class _Committee:
    key: Key
    holders: Sequence[Identity]
    sealed_shares: Sequence[bytes]


class PaillierCoordinator(PaillierOpener):
    """Has a site deal the key during the run."""

    name = NAME

    def __init__(self, threshold: int | None, key_bits: int, scheme: str, risks: Risks) -> None:
        if threshold is not None and not (type(threshold) is int and 2 <= threshold <= MAX_HOLDERS):
            raise SettingError("threshold", threshold, "a whole number from 2 to the sites' number")
        super().__init__(scheme, key_bits)
        self._threshold, self._risks = threshold, risks
        self._committee: _Committee | None = None

    @property
    def key(self) -> Key:
        """The key that was dealt last."""
        return self._current.key

    def review(self, sites: int, values: int) -> None:
        """Check the settings against the cohort, which must also be able to hold the key."""
        if self._committee is None and self._threshold is not None and self._threshold > sites:
            raise SettingError("threshold", self._threshold, f"from 2 to the {sites} sites")
        super().review(sites, values)

    def prepare(
        self, link: Link, directory: Directory, cohort: Sequence[int], sampled: int
    ) -> Steps[None]:
        """Have a site deal a key, if none is strong enough or a new one could lose more holders."""
        size, needed = committee_size(len(cohort), self._threshold, self._risks, sampled)
        spare = -1
        if self._committee is not None and self._committee.key.threshold >= needed:
            present = [
                holder
                for holder in self._committee.holders
                if holder.site in link.online and directory.get(holder.site) == holder
            ]
            spare = len(present) - self._committee.key.threshold
        if spare < 0 or spare <= (size - needed) // 2 < size - needed:
            yield from self._deal(link, [directory[site] for site in cohort], size, needed)

    def roots(
        self, link: Link, plan: Plan, shares: Mapping[int, Share], residues: list[mpz]
    ) -> Steps[list[mpz]]:
        """Send each holder its sealed share along with the sum."""
        committee, size = self._current, self.key.read().public.size
        written = paillier.to_bytes(residues, size)
        requests = {
            holder.site: Decrypt(
                plan=plan,
                holder=place,
                sealed_share=committee.sealed_shares[place],
                contributors=len(shares),
                residues=written,
            )
            for place, holder in enumerate(committee.holders)
            if holder.site in link.online
        }

        def enough(answers: Mapping[int, Part]) -> bool:
            whole = sum(len(answer.values) == len(written) for answer in answers.values())
            return whole >= self.key.threshold

        parts = {}
        for site, answer in (yield from link.ask(requests, Part, enough=enough)).items():
            if len(answer.values) == len(written):
                parts[requests[site].holder] = paillier.from_bytes(answer.values, size)
            else:
                link.failures[site] = DAMAGED
        return self.combine(link, parts, requests)

    def _deal(self, link: Link, cohort: list[Identity], size: int, needed: int) -> Steps[None]:
        if size < needed:
            detail = f"{size} sites are here to hold a key with a threshold of {needed}"
            raise RoundError("too-few-holders", detail)
        holders = tuple(secrets.SystemRandom().sample(cohort, size))
        request = Deal(key_bits=self.key_bits, threshold=needed, holders=holders)
        dealers = [holder.site for holder in holders[:_DEALERS_TRIED]]
        for dealer in dealers:
            dealt = (yield from link.ask({dealer: request}, Dealt)).get(dealer)
            if dealt is None:
                continue
            shape = (8 * len(dealt.key.modulus), dealt.key.threshold, dealt.key.holders)
            if shape == (self.key_bits, needed, size) and len(dealt.sealed_shares) == size:
                sealed = [bytes(share) for share in dealt.sealed_shares]
                self._committee = _Committee(dealt.key, holders, sealed)
                return
            link.failures[dealer] = DAMAGED
        raise RoundError("no-dealer", f"no site dealt a key ({link.explain(dealers)})")

    @property
    def _current(self) -> _Committee:
        assert self._committee is not None, "prepare comes first"
        return self._committee


def packed_seconds(values: int, key_bits: int) -> float:
    """Estimate a round in which each party has a machine of its own."""
    number = gmpy2.mpz(secrets.randbits(key_bits)).bit_set(0).bit_set(key_bits - 1)
    started = time.thread_time()
    gmpy2.powmod_sec(number - 2, number, number)
    each = (time.thread_time() - started) * (_ENCRYPT + _OPEN / (os.cpu_count() or 1))
    return each * values / ((key_bits - 1) // 32)

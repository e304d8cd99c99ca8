"""The coordinator's half of threshold Paillier. It never holds a key share."""

import logging
import secrets
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from gmpy2 import mpz

from flower_secure.crypto import paillier, threshold
from flower_secure.crypto.ring import Words
from flower_secure.errors import RoundError, SettingError
from flower_secure.protocol.base import CoordinatorProtocol, Directory
from flower_secure.protocol.link import DAMAGED, Link, Steps
from flower_secure.protocol.messages import Identity, Plan, Share
from flower_secure.protocol.paillier.cost import packed_seconds
from flower_secure.protocol.paillier.messages import (
    KEY_SIZES,
    MAX_HOLDERS,
    NAME,
    Deal,
    Dealt,
    Decrypt,
    Key,
    Part,
    Terms,
)
from flower_secure.protocol.paillier.schemes import SCHEMES, Scheme, scheme_for
from flower_secure.protocol.sizing import Risks, committee_size
from flower_secure.protocol.values import Values

_log = logging.getLogger("flwr.secure")

_DEALERS_TRIED = 3
_SLOW_ROUND_SECONDS = 60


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
        """Also check that the cohort can hold the key."""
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

"""The coordinator's half of threshold Paillier. It never holds a key share."""

import logging
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gmpy2 import mpz

from flower_secure.crypto import paillier, threshold
from flower_secure.crypto.ring import Integers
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
from flower_secure.protocol.paillier.schemes import SCHEMES, Scheme
from flower_secure.protocol.sizing import Risks, committee_size

_log = logging.getLogger("flwr.secure")

_DEALERS_TRIED = 3
_SLOW_ROUND_SECONDS = 60


@dataclass(frozen=True)
class _Committee:
    key: Key
    holders: Sequence[Identity]
    sealed_shares: Sequence[bytes]


class PaillierCoordinator(CoordinatorProtocol[list[mpz]]):
    """Multiplies ciphertexts, and combines the key holders' parts."""

    name = NAME

    def __init__(self, threshold: int | None, key_bits: int, scheme: str, risks: Risks) -> None:
        if threshold is not None and not (type(threshold) is int and 2 <= threshold <= MAX_HOLDERS):
            raise SettingError("threshold", threshold, "a whole number from 2 to the sites' number")
        if key_bits not in KEY_SIZES:
            raise SettingError("key_bits", key_bits, "2048, 3072 or 4096")
        if scheme not in SCHEMES:
            raise SettingError("scheme", scheme, " or ".join(map(repr, SCHEMES)))
        self._threshold, self._key_bits, self._risks = threshold, key_bits, risks
        self._scheme_name, self.tolerance = scheme, SCHEMES[scheme].tolerance
        self._committee: _Committee | None = None

    def review(self, sites: int, values: int) -> None:
        """Check that the cohort can hold the key, and warn of slow rounds."""
        if self._committee is None and self._threshold is not None and self._threshold > sites:
            raise SettingError("threshold", self._threshold, f"from 2 to the {sites} sites")
        seconds = packed_seconds(values, self._key_bits) if self._scheme_name == "packed" else 0
        if seconds > _SLOW_ROUND_SECONDS:
            _log.warning(
                'With scheme="packed", %d values will take about %.1f minutes a round on machines '
                "like this one, and longer if the sites share it. For a few seconds, use "
                'scheme="lattice", which adds the Ring-LWE assumption, or SecretShareStrategy.',
                values,
                seconds / 60,
            )

    def bit_range(self, sites: int) -> tuple[int, int]:
        """Ask the scheme."""
        return SCHEMES[self._scheme_name].bit_range(sites)

    def prepare(self, link: Link, directory: Directory, cohort: Sequence[int]) -> Steps[None]:
        """Have a site deal a key, if there is none or a new one could lose more holders."""
        size, needed = committee_size(len(cohort), self._threshold, self._risks)
        spare = -1
        if self._committee is not None:
            present = [
                holder
                for holder in self._committee.holders
                if holder.site in link.online and directory.get(holder.site) == holder
            ]
            spare = len(present) - self._committee.key.threshold
        if spare < 0 or spare <= (size - needed) // 2 < size - needed:
            yield from self._deal(link, [directory[site] for site in cohort], size, needed)

    def _deal(self, link: Link, cohort: list[Identity], size: int, needed: int) -> Steps[None]:
        if size < needed:
            detail = f"{size} sites are here to hold a key with a threshold of {needed}"
            raise RoundError("too-few-holders", detail)
        holders = tuple(secrets.SystemRandom().sample(cohort, size))
        request = Deal(key_bits=self._key_bits, threshold=needed, holders=holders)
        dealers = [holder.site for holder in holders[:_DEALERS_TRIED]]
        for dealer in dealers:
            dealt = (yield from link.ask({dealer: request}, Dealt)).get(dealer)
            if dealt is None:
                continue
            shape = (8 * len(dealt.key.modulus), dealt.key.threshold, dealt.key.holders)
            if shape == (self._key_bits, needed, size) and len(dealt.sealed_shares) == size:
                sealed = [bytes(share) for share in dealt.sealed_shares]
                self._committee = _Committee(dealt.key, holders, sealed)
                return
            link.failures[dealer] = DAMAGED
        raise RoundError("no-dealer", f"no site dealt a key ({link.explain(dealers)})")

    @property
    def _current(self) -> _Committee:
        assert self._committee is not None, "prepare comes first"
        return self._committee

    def _scheme(self, plan: Plan) -> Scheme:
        return SCHEMES[self._scheme_name](plan, self._current.key.read().public)

    def terms(self, sites: int) -> Terms:
        """Name the key and the scheme."""
        return Terms(key=self._current.key, scheme=self._scheme_name)

    def share_bytes(self, plan: Plan) -> tuple[int, int]:
        """Return the sizes of the open part and of the ciphertexts."""
        scheme = self._scheme(plan)
        return scheme.sizes[0], scheme.ciphertexts * 2 * scheme.key.size

    def add(self, plan: Plan, shares: Mapping[int, Share]) -> list[mpz]:
        """Multiply the ciphertexts."""
        key = self._current.key.read().public
        vectors = (paillier.from_bytes(share.attachment, 2 * key.size) for share in shares.values())
        return paillier.add(key, vectors)

    def open(
        self, link: Link, plan: Plan, shares: Mapping[int, Share], total: list[mpz]
    ) -> Steps[Integers]:
        """Ask every holder, and decrypt with the first `threshold` parts."""
        committee = self._current
        key = committee.key.read()
        size = key.public.size
        residues = paillier.to_bytes((value % key.public.modulus for value in total), size)
        requests = {
            holder.site: Decrypt(
                plan=plan,
                holder=place,
                sealed_share=committee.sealed_shares[place],
                contributors=len(shares),
                residues=residues,
            )
            for place, holder in enumerate(committee.holders)
            if holder.site in link.online
        }
        answers = yield from link.ask(requests, Part)
        parts = {}
        for site, answer in answers.items():
            if len(answer.values) == len(residues):
                parts[requests[site].holder] = paillier.from_bytes(answer.values, size)
            else:
                link.failures[site] = DAMAGED
        if len(parts) < key.threshold:
            raise RoundError(
                "too-few-holders",
                f"{len(parts)} of {key.holders} key holders answered, and the threshold is "
                f"{key.threshold} ({link.explain(requests)})",
            )
        plaintexts = threshold.decrypt(key, total, threshold.combine_parts(key, parts))
        scheme = self._scheme(plan)
        secret_sum = scheme.from_plaintexts(plaintexts, len(shares))
        return scheme.join((share.vector for share in shares.values()), secret_sum)

"""The messages that every protocol has in common."""

from functools import cached_property
from typing import Annotated, Self

from pydantic import AfterValidator, Field, PlainValidator, ValidationInfo, model_validator

from flower_secure.crypto.channel import RUN_KEY_BYTES
from flower_secure.protocol import wire
from flower_secure.protocol.wire import Blob, Message

MAX_SITES = 50_000
MAX_VALUES = 1 << 29
MAX_BITS = 60
MAX_ATTEMPTS = 2
# No setting gives a site fewer than 8 bits.
LEAST_LIMIT = 127
# By default a mean is off by under half of this, times max(1, the tensor's magnitude).
TOLERANCE = 1e-6

SiteId = Annotated[int, Field(ge=0, lt=1 << 64)]
Count = Annotated[int, Field(ge=0, le=MAX_SITES)]
Word = Annotated[str, Field(pattern=r"^[a-z0-9-]{1,40}$")]
Name = Annotated[str, Field(max_length=64)]
Bytes32 = Annotated[bytes, Field(min_length=32, max_length=32)]


def _in_range(ids: tuple[int, ...]) -> tuple[int, ...]:
    if ids and not 0 <= min(ids) <= max(ids) < 1 << 64:
        raise ValueError("a site's id is out of range")
    return ids


# Every site reads all the ids of a cohort. As a tuple of `SiteId` they take six times as long.
SiteIds = Annotated[tuple[int, ...], Field(max_length=MAX_SITES), AfterValidator(_in_range)]


class SumId(Message):
    """Names one sum. `series` tells apart two sequences of rounds within one Flower run."""

    run: SiteId
    series: Word
    round: Annotated[int, Field(ge=0, lt=1 << 32)]
    purpose: Word
    attempt: Annotated[int, Field(ge=0, lt=MAX_ATTEMPTS)] = 0

    @property
    def line(self) -> str:
        """What the sums of one purpose share, from round to round."""
        return f"{self.run}/{self.series}/{self.purpose}"


class EarlierSpend(Message):
    """The most that a site can have spent in a run so far: rounds, evaluations, and their ε."""

    rounds: Annotated[int, Field(ge=0, le=1_000_000)] = 0
    evaluations: Annotated[int, Field(ge=0, le=1_000_000)] = 0
    epsilon: Annotated[float, Field(ge=0, le=1e12)] = 0.0
    delta: Annotated[float, Field(ge=1e-12, lt=1)] = 1e-5

    def plus(self, rounds: int, evaluations: int) -> "EarlierSpend":
        """Return this with further work, whose ε is not known."""
        more = {"rounds": self.rounds + rounds, "evaluations": self.evaluations + evaluations}
        return self.model_copy(update=more)


class Hello(Message):
    """Asks a site for its key, and thereby whether it runs the mod."""

    roster: bytes = b""
    """The fingerprint of the coordinator's roster, at the pinned level."""
    earlier: EarlierSpend = EarlierSpend()
    """For a site that has no account of the run, as after a restart."""
    series: Name = ""
    """The sequence of rounds that `earlier` tells of."""


class Credentials(Message):
    """A member's signature on its key for a run."""

    name: Name
    view: bytes
    """A hash of the run config that the site was given."""
    relay: Name
    signature: bytes
    bundle: bytes = b""
    """The hash of the app bundle that the site runs, if its node can tell."""


def _run_key(value: object, frame: ValidationInfo) -> bytes:
    # A stored transcript of version 2 has keys of X25519 alone. No live message may.
    size = 32 if frame.context == 2 else RUN_KEY_BYTES
    if not isinstance(value, bytes | memoryview) or len(value) != size:
        raise ValueError("not a key for a run")
    return bytes(value)


class Identity(Message):
    """A site's key for this run."""

    site: SiteId
    key: Annotated[bytes, PlainValidator(_run_key)]
    credentials: Credentials | None = None

    @property
    def name(self) -> str:
        """The name that the credentials claim, if any."""
        return "" if self.credentials is None else self.credentials.name


class Plan(Message):
    """All that is public about one sum. Its digest enters every key derived for it."""

    sum_id: SumId
    cohort: SiteIds
    min_sites: Annotated[Count, Field(ge=2)]
    length: Annotated[int, Field(ge=0, le=MAX_VALUES)]
    bits: Annotated[int, Field(ge=2, le=MAX_BITS)]
    wide: Annotated[int, Field(ge=0, le=MAX_VALUES)] = 0
    """How many wide numbers, such as a weight, follow the `length` words of `bits` bits."""
    protocol: Word
    terms: Blob
    """The protocol's own settings."""
    layout: Blob
    """What the integers mean. Protocols do not read it."""
    identities: tuple[Identity, ...] = ()
    """The cohort's signed keys, at the pinned level."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if (
            not self.min_sites <= len(set(self.cohort)) == len(self.cohort)
            or self.limit < LEAST_LIMIT
        ):
            raise ValueError("the cohort repeats a site, or does not fit min_sites or the bits")
        return self

    @cached_property
    def frame(self) -> bytes:
        """The plan as bytes, in the version of its terms, so that a stored one keeps its digest."""
        return wire.encode(self, version=wire.version_of(self.terms))

    @property
    def digest(self) -> bytes:
        """A hash of the whole plan."""
        return wire.digest_of(self.frame)

    @property
    def names(self) -> dict[int, str]:
        """The names that the identities claim, by node."""
        return {identity.site: identity.name for identity in self.identities}

    @property
    def limit(self) -> int:
        """The largest magnitude that a site may add."""
        return site_limit(self.bits, len(self.cohort))

    @property
    def wide_with_check(self) -> int:
        """The wide numbers that a protocol sums. The last is the check value."""
        return self.wide + 1


def site_limit(bits: int, sites: int) -> int:
    """Return the largest magnitude that this many sites can each add without a wrap."""
    return ((1 << (bits - 1)) - 1) // sites


class Share(Message):
    """One site's protected vector."""

    vector: Blob
    attachment: Blob
    """Sealed seed shares and the masked wide numbers, or ciphertexts."""
    signature: bytes = b""


class Declined(Message):
    """A refusal. Only its code leaves the site."""

    code: Word


class Opening(Message):
    """Base of the requests to help open a sum. A site answers one for each round and purpose."""

    plan: Plan

    @property
    def acts(self) -> tuple[str, ...]:
        """What answering uses up, for the round and purpose."""
        return ("open",)

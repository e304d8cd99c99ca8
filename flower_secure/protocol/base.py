"""What a protocol provides, two state machines that sum integer vectors, and how a sum is opened.

The rules that all protocols share (ids, `min_sites`, the check value) are kept by `open_sum` at the
coordinator and by `member.py` at a site. A new protocol implements the two classes here and adds a
`Protocol` to `registry.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from flower_secure.crypto.channel import RunKey
from flower_secure.errors import RoundError, WireError
from flower_secure.protocol.link import DAMAGED, Link, Opened, Steps
from flower_secure.protocol.messages import MAX_BITS, TOLERANCE, Identity, Plan, Share
from flower_secure.protocol.pinning import Consortium, Pin, contribution_parts, vector_digest
from flower_secure.protocol.values import Values, checked
from flower_secure.protocol.wire import Frame, Message

Directory = Mapping[int, Identity]
Memory = MutableMapping[str, bytes]
Total = TypeVar("Total")


@dataclass(frozen=True)
class SiteState:
    """Who a site is in this run, and what it remembers between messages."""

    site: int
    key: RunKey
    memory: Memory
    pin: Pin | None = None

    @property
    def pinned(self) -> Pin:
        """The pin, for the protocols that only a site with one speaks."""
        assert self.pin is not None
        return self.pin


class SiteProtocol(ABC):
    """The site's half."""

    name: ClassVar[str]
    pinned: ClassVar[bool] = False
    """Whether it is for the pinned level of trust, or for the open one."""
    requests: ClassVar[tuple[type[Message], ...]]
    """The requests that `answer` takes."""

    def __init__(self, state: SiteState) -> None:
        self.state = state

    def check(self, plan: Plan) -> None:  # noqa: B027
        """Refuse a plan whose terms the site will neither contribute to nor help open."""

    @abstractmethod
    def protect(self, plan: Plan, brief: Frame, values: Values) -> Share:
        """Hide the values, which it may overwrite."""

    @abstractmethod
    def answer(self, request: Message) -> Message:
        """Take part in setting up, or in opening a sum."""


class CoordinatorProtocol(ABC, Generic[Total]):
    """The coordinator's half."""

    name: ClassVar[str]

    tolerance = TOLERANCE
    consortium: Consortium | None = None
    """Set by the protocols of the pinned level."""

    def review(self, sites: int, values: int) -> None:
        """Before the first round: raise SettingError if the settings do not suit it."""

    def bit_range(self, sites: int) -> tuple[int, int]:
        """Return the usual and the widest modulus for a model. A short sum may have MAX_BITS."""
        return 32, MAX_BITS

    def least_sites(self, sites: int, sampled: int) -> int:
        """Return the fewest contributions that the protocol itself may open."""
        return 2

    def prepare(
        self, link: Link, directory: Directory, cohort: Sequence[int], sampled: int
    ) -> Steps[None]:
        """Set up whatever keys the coming sums need and do not have."""
        yield from ()

    @abstractmethod
    def terms(self, sites: int, sampled: int) -> Message:
        """Return the protocol's settings for this many sites, left of those that were sampled.

        Colluders need not drop out, so whatever guards against them is sized from `sampled`.
        """

    def briefs(self, link: Link, plan: Plan, directory: Directory) -> Steps[Mapping[int, bytes]]:
        """Return what each site needs beyond the plan. A site that gets none has dropped out."""
        yield from ()
        return dict.fromkeys(plan.cohort, b"")

    @abstractmethod
    def share_bytes(self, plan: Plan) -> tuple[int, int]:
        """Return the sizes that a share's vector and attachment must have."""

    def verify(self, plan: Plan, site: int, share: Share) -> None:
        """Raise WireError for a share of the right size that must not be added."""
        if self.consortium is not None:
            parts = contribution_parts(plan, site, vector_digest(share), share)
            self.consortium.verify(plan.names[site], share.signature, "contribution", *parts)

    @abstractmethod
    def add(self, plan: Plan, shares: Mapping[int, Share]) -> Total:
        """Add the shares, still protected."""

    @abstractmethod
    def open(
        self, link: Link, plan: Plan, shares: Mapping[int, Share], total: Total
    ) -> Steps[Values]:
        """Open the total, in one exchange."""


@dataclass(frozen=True)
class Protocol:
    """What `registry.py` lists.

    `coordinator` takes the `Risks`, the `Consortium` or None, and the protocol's own options.
    """

    sites: tuple[type[SiteProtocol], ...]
    coordinator: Callable[..., CoordinatorProtocol[Any]]


def require_sites(link: Link, present: int, needed: int) -> None:
    """Give up on a round that too few sites are left in."""
    if present < needed:
        detail = (
            f"{present} sites took part and the sum needs {needed}, so nothing was opened "
            f"({link.explain(link.failures)})"
        )
        if (present, needed) == (2, 3):
            detail += ". Of the two that are left, each could have worked out the other's part"
        raise RoundError("too-few-sites", detail)


def open_sum(
    protocol: CoordinatorProtocol[Any], link: Link, plan: Plan, offered: Mapping[int, Share]
) -> Steps[tuple[Values, tuple[int, ...]]]:
    """Add and open the shares. Return the checked sum, and the sites that are in it."""
    sizes = protocol.share_bytes(plan)
    shares = {}
    for site, share in offered.items():
        try:
            if (len(share.vector), len(share.attachment)) != sizes:
                raise WireError("the share's size is not the plan's")
            protocol.verify(plan, site, share)
            shares[site] = share
        except WireError:
            link.failures[site] = DAMAGED
    require_sites(link, len(shares), plan.min_sites)
    with link.timing("sum"):
        total = protocol.add(plan, shares)
    with link.timing("open"):
        opened = yield from protocol.open(link, plan, shares, total)
        evidence = (link.evidence.pop(), opened.digest) if link.evidence else (None, b"")
        link.opened.append(Opened(plan, tuple(shares), *evidence))
        return checked(plan, opened), tuple(shares)

"""What a protocol provides: two state machines that sum integer vectors.

The rules that all protocols share (ids, `min_sites`, the check value) are kept by `summing.py`
at the coordinator and by `member.py` at a site. A new protocol implements the two classes here
and adds its site half to `registry.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from flower_secure.crypto.channel import ChannelKey
from flower_secure.crypto.ring import Integers
from flower_secure.protocol.link import Link, Steps
from flower_secure.protocol.messages import MAX_BITS, TOLERANCE, Identity, Plan, Share
from flower_secure.protocol.wire import Frame, Message

Directory = Mapping[int, Identity]
Memory = MutableMapping[str, bytes]
Total = TypeVar("Total")


@dataclass(frozen=True)
class Seat:
    """Who a site is in this run, and what it remembers between messages."""

    site: int
    key: ChannelKey
    memory: Memory


class SiteProtocol(ABC):
    """The site's half."""

    name: ClassVar[str]
    requests: ClassVar[tuple[type[Message], ...]]
    """The requests that `answer` takes."""

    def __init__(self, seat: Seat) -> None:
        self.seat = seat

    @abstractmethod
    def protect(self, plan: Plan, brief: Frame, values: Integers) -> Share:
        """Hide the values, which it may overwrite."""

    @abstractmethod
    def answer(self, request: Message) -> Message:
        """Take part in setting up, or in opening a sum."""


class CoordinatorProtocol(ABC, Generic[Total]):
    """The coordinator's half."""

    name: ClassVar[str]

    tolerance = TOLERANCE

    def review(self, sites: int, values: int) -> None:
        """Before the first round: raise SettingError, or warn, if the settings do not suit it."""

    def bit_range(self, sites: int) -> tuple[int, int]:
        """Return the usual and the widest modulus, in bits, for a cohort of this size."""
        return 32, MAX_BITS

    def least_sites(self, sites: int) -> int:
        """Return the fewest contributions that the protocol itself may open."""
        return 2

    def prepare(self, link: Link, directory: Directory, cohort: Sequence[int]) -> Steps[None]:
        """Set up whatever keys the coming sums need and do not have."""
        yield from ()

    @abstractmethod
    def terms(self, sites: int) -> Message:
        """Return the protocol's settings for a cohort of this size."""

    def briefs(self, plan: Plan, directory: Directory) -> Mapping[int, bytes]:
        """Return what each site needs beyond the plan."""
        return dict.fromkeys(plan.cohort, b"")

    @abstractmethod
    def share_bytes(self, plan: Plan) -> tuple[int, int]:
        """Return the sizes that a share's vector and attachment must have."""

    @abstractmethod
    def add(self, plan: Plan, shares: Mapping[int, Share]) -> Total:
        """Add the shares, still protected."""

    @abstractmethod
    def open(
        self, link: Link, plan: Plan, shares: Mapping[int, Share], total: Total
    ) -> Steps[Integers]:
        """Open the total, in one exchange."""

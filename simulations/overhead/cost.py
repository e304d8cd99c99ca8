"""A set-up, what its round costs, and how long that takes on a network."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from flower_secure.errors import SettingError
from flower_secure.protocol.sizing import Risks

SECRET_SHARE, PACKED, LATTICE = "secret-share", "packed", "lattice"
PLAIN, TEXTBOOK_PAILLIER, TEXTBOOK_SHARES = "plain", "textbook-paillier", "textbook-shares"
PROTOCOLS = (SECRET_SHARE, PACKED, LATTICE)
TITLES = {
    PLAIN: "Plain FedAvg",
    SECRET_SHARE: "Secret sharing",
    PACKED: "Paillier, packed",
    LATTICE: "Paillier, lattice",
    TEXTBOOK_PAILLIER: "Textbook Paillier",
    TEXTBOOK_SHARES: "Textbook shares",
}
FLOAT32_BYTES = 4

Outcome = TypeVar("Outcome")


@dataclass(frozen=True)
class Setup:
    """One round to measure or predict. `dropped` sites stay silent throughout it."""

    method: str
    sites: int
    values: int
    key_bits: int = 2048
    bits: int | None = None
    risks: Risks = Risks()  # noqa: RUF009 (it is frozen)
    dropped: int = 0

    @property
    def survivors(self) -> int:
        return self.sites - self.dropped

    @property
    def model_bytes(self) -> int:
        return FLOAT32_BYTES * self.values


@dataclass(frozen=True)
class Cost:
    """A round once keys and ranges are set up, without training. Seconds are CPU time.

    A site is one that takes part in every exchange, so under Paillier it holds a key share.
    """

    site_seconds: float
    coordinator_seconds: float
    bytes_up: float
    bytes_down: float
    """With the global model."""
    coordinator_bytes: float
    """To and from all sites."""
    exchanges: int

    @property
    def computing_seconds(self) -> float:
        """A round's time with a core for each party: the sites at once, then the coordinator."""
        return self.site_seconds + self.coordinator_seconds


@dataclass(frozen=True)
class Network:
    """Each site's link and the coordinator's in Mbit/s, and the seconds that an exchange waits."""

    bandwidth: float
    coordinator_bandwidth: float
    latency: float

    def __post_init__(self) -> None:
        for name in ("bandwidth", "coordinator_bandwidth"):
            if not 0 < getattr(self, name) < math.inf:
                raise SettingError(name, getattr(self, name), "a positive number of Mbit/s")
        if not 0 <= self.latency < math.inf:
            raise SettingError("latency", self.latency, "a number of seconds, 0 or more")

    def transfer_seconds(self, cost: Cost) -> float:
        """The slower of the two links sets the pace."""
        at_site = (cost.bytes_up + cost.bytes_down) / self.bandwidth
        at_coordinator = cost.coordinator_bytes / self.coordinator_bandwidth
        return 8e-6 * max(at_site, at_coordinator) + cost.exchanges * self.latency

    def round_seconds(self, cost: Cost) -> float:
        return cost.computing_seconds + self.transfer_seconds(cost)


def timed(work: Callable[[], Outcome], repeats: int = 1) -> tuple[Outcome, float]:
    """Return the outcome, and the least CPU time of the runs, with that of all threads."""
    least = math.inf
    for _ in range(repeats):
        started = time.process_time()
        outcome = work()
        least = min(least, time.process_time() - started)
    return outcome, least


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Align the first column to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
        for name, *cells in rows
    ]

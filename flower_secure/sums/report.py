"""What the coordinator knows about a round, besides its result."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from flower_secure.protocol.messages import EarlierSpend


@dataclass
class RoundReport:
    """Who took part in one round's training or evaluation, and what it cost.

    Attributes
    ----------
    round, purpose
        The round's number, and "train" or "evaluate".
    cohort, counted
        The node ids that were sampled, and those whose work is in the mean.
    left_out
        A code for each of the others.
    faults
        The latest code of every node that failed at some point, counted or not. A key holder
        whose part was wrong has "wrong-share".
    names
        At the pinned level, each node's name in the roster.
    relays
        For each light site whose work a relay took in, that relay's node id.
    error
        Why nothing was opened, or None.
    exchanges
        How many times the coordinator waited for sites.
    bytes_up, bytes_down
        By node id. Down includes the global model.
    model_bytes
        The model's size as float32.
    seconds
        By phase. "train" and "protect" are the slowest site's. "setup", "sum", "open" and
        "total" are measured at the coordinator.
    public
        Each site's DP settings, by node id.
    shared
        What each site chose to send in clear, by node id.
    traffic
        All sites' bytes "up" and "down", by phase. "train" has the exchanges that carry the model
        and the contributions, "setup" those before them, and "open" those after.
    most_spent
        The highest `epsilon`, with its `delta`, that any site has reported in the run.
    """

    round: int
    purpose: str
    cohort: tuple[int, ...]
    model_bytes: int = 0
    counted: tuple[int, ...] = ()
    left_out: Mapping[int, str] = field(default_factory=dict)
    faults: Mapping[int, str] = field(default_factory=dict)
    names: Mapping[int, str] = field(default_factory=dict)
    relays: dict[int, int] = field(default_factory=dict)
    error: str | None = None
    exchanges: int = 0
    bytes_up: Mapping[int, int] = field(default_factory=dict)
    bytes_down: Mapping[int, int] = field(default_factory=dict)
    seconds: Mapping[str, float] = field(default_factory=dict)
    public: dict[int, dict[str, float]] = field(default_factory=dict)
    shared: dict[int, Mapping[str, Any]] = field(default_factory=dict)
    traffic: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    most_spent: EarlierSpend = field(default_factory=EarlierSpend)

    def metrics(self) -> dict[str, float]:
        """Return the figures that a strategy adds to the round's metrics."""
        up = sum(self.bytes_up.values())
        figures: dict[str, float] = {
            "secure-sites": len(self.counted),
            "secure-exchanges": self.exchanges,
            "secure-bytes-up": up,
            "secure-bytes-down": sum(self.bytes_down.values()),
            **{f"secure-seconds-{phase}": seconds for phase, seconds in self.seconds.items()},
        }
        if self.purpose == "train" and self.model_bytes and self.counted:
            figures["secure-expansion"] = up / len(self.counted) / self.model_bytes
        # The site that has spent the most may have missed this round.
        most = self.most_spent
        earlier = {"dp-epsilon": most.epsilon, "dp-delta": most.delta if most.epsilon else 0.0}
        for name, least in earlier.items():
            if values := [site[name] for site in self.public.values() if name in site]:
                figures[name] = max(*values, least)
        return figures

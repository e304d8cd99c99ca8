"""What the coordinator knows of the sites' spending, for a site that loses its own account."""

from collections.abc import Collection, Mapping
from contextlib import suppress

from flower_secure.protocol.messages import EarlierSpend


class SpendHistory:
    """The most that each node can have spent in a run, and `worst`, the most of any.

    A restarted site may come back as another node, so one that appears late is given the worst.
    """

    def __init__(self, start: EarlierSpend | None = None) -> None:
        self.worst = start or EarlierSpend()
        self._nodes: dict[int, EarlierSpend] = {}

    def of(self, node: int) -> EarlierSpend:
        """Return what a node is told when it is greeted."""
        return self._nodes.get(node, self.worst)

    def meet(self, online: Collection[int]) -> None:
        """Take note of the nodes that are connected."""
        self._nodes = dict.fromkeys(online, self.worst) | self._nodes

    def add_work(self, node: int, trains: bool, public: Mapping[str, float]) -> None:
        """Count a round or an evaluation that a node was sent, and take in the ε it reported."""
        after = self.of(node).plus(int(trains), int(not trains))
        # A site without a ledger reports what its app likes, which must not break a greeting.
        with suppress(KeyError, ValueError):
            delta = public.get("dp-delta", after.delta)
            after = _larger(after, EarlierSpend(epsilon=public["dp-epsilon"], delta=delta))
        self._nodes[node], self.worst = after, _larger(self.worst, after)


def _larger(one: EarlierSpend, other: EarlierSpend) -> EarlierSpend:
    most = {
        "rounds": max(one.rounds, other.rounds),
        "evaluations": max(one.evaluations, other.evaluations),
    }
    return (other if other.epsilon > one.epsilon else one).model_copy(update=most)

"""What the coordinator knows of the sites' spending, for a site that loses its own account."""

from collections.abc import Collection, Mapping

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

    def add_round(
        self, trained: Collection[int], public: Mapping[int, Mapping[str, float]]
    ) -> None:
        """Count a round for the nodes that were asked to train, and take in the ε they reported."""
        for node in {*trained, *public}:
            before, reported = self.of(node), public.get(node, {})
            self._nodes[node] = after = _larger(
                before,
                before.rounds + (node in trained),
                reported.get("dp-epsilon", 0),
                reported.get("dp-delta", before.delta),
            )
            self.worst = _larger(self.worst, after.rounds, after.epsilon, after.delta)


def _larger(spend: EarlierSpend, rounds: int, epsilon: float, delta: float) -> EarlierSpend:
    """A site without a ledger reports what its app likes, which must not break a greeting."""
    try:
        reported = EarlierSpend(epsilon=epsilon, delta=delta)
    except ValueError:
        reported = spend
    larger = reported if reported.epsilon > spend.epsilon else spend
    return larger.model_copy(update={"rounds": max(rounds, spend.rounds)})

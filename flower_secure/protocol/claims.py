"""What a site has already done, so that it does nothing twice."""

from collections.abc import Callable

from flower_secure.errors import Refusal
from flower_secure.protocol.base import Memory
from flower_secure.protocol.messages import MAX_ATTEMPTS, SumId


class Claims:
    """Each kind of act moves forward only, so one number for each is all there is to keep."""

    def __init__(self, memory: Memory, journal: Callable[[str, int], bool] | None) -> None:
        self._memory, self._journal = memory, journal or self._remember

    def once_a_round(self, act: str, sum_id: SumId) -> None:
        """Claim an act for all attempts of this round and purpose, or refuse."""
        self._advance(act, sum_id, sum_id.round)

    def once_an_attempt(self, act: str, sum_id: SumId) -> None:
        """Claim an act for this very id, or refuse."""
        self._advance(act, sum_id, sum_id.round * MAX_ATTEMPTS + sum_id.attempt)

    def _advance(self, act: str, sum_id: SumId, position: int) -> None:
        if not self._journal(f"claim/{act}/{sum_id.line}", position):
            raise Refusal(
                "repeated",
                f"the site was asked to {act} again, for {sum_id.purpose} in round {sum_id.round}",
            )

    def _remember(self, name: str, position: int) -> bool:
        """Stand in for a journal at the open level, where a restart also loses every key."""
        if name in self._memory and int.from_bytes(self._memory[name]) >= position:
            return False
        self._memory[name] = position.to_bytes(8)
        return True

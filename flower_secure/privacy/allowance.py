"""What one approval lets the coordinator spend. The ledger keeps its account."""

from collections.abc import Sequence
from dataclasses import dataclass

from flower_secure.errors import Refusal
from flower_secure.privacy.account import Account, read_events, write_events
from flower_secure.privacy.accounting import GaussianEvent, spent_epsilon
from flower_secure.protocol.link import APPROVAL_USED, DATA_CHANGED


@dataclass(frozen=True)
class Allowance:
    """An approval's ε, which is 0 for an exact study. `data` is a hash of its rows."""

    name: str
    epsilon: float
    delta: float
    data: str

    def spend(
        self,
        account: Account,
        run: int,
        events: Sequence[GaussianEvent],
        later: Sequence[GaussianEvent],
    ) -> None:
        """Count a charge, unless it and those that must follow it pass the approved ε.

        A run keeps to the rows that it began on, also under a later approval.
        """
        if account.recall(key := f"run/{run}/data") not in (None, self.data.encode()):
            raise Refusal(DATA_CHANGED, "this run began on other data than the approval is for")
        spent = [*self._spent(account), *events]
        if not spent_epsilon([*spent, *later], self.delta) <= self.epsilon:
            detail = f"this would pass the ε of {self.epsilon:g} that was approved"
            raise Refusal(APPROVAL_USED, detail)
        account.keep(f"approval/{self.name}/spent", write_events(spent))
        account.keep(key, self.data.encode())

    def hold_to(self, account: Account, execution: int, *, begins: bool) -> None:
        """Refuse a second execution, or one that began on other rows. `begins` claims this one."""
        claims = {
            f"approval/{self.name}/execution": str(execution),
            f"execution/{execution}/data": self.data,
        }
        refusals = (
            Refusal(APPROVAL_USED, "the approval was for one execution, and another has had it"),
            Refusal(DATA_CHANGED, "this execution began on other data than the approval is for"),
        )
        for (key, value), refusal in zip(claims.items(), refusals, strict=True):
            if account.recall(key) not in (None, value.encode()):
                raise refusal
            if begins:
                account.keep(key, value.encode())

    def is_used(self, account: Account) -> bool:
        """Tell whether anything has been answered under it."""
        return bool(self._spent(account) or account.recall(f"approval/{self.name}/execution"))

    def _spent(self, account: Account) -> list[GaussianEvent]:
        return read_events(account.recall(f"approval/{self.name}/spent"))

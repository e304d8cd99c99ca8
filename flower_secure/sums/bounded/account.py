"""What one execution of an inquiry has answered, and how much of its budget that took."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass

from flower_secure.errors import Refusal
from flower_secure.privacy.account import Account, RunAccount
from flower_secure.privacy.accounting import GaussianEvent
from flower_secure.sums.bounded.inquiry import Ask, Inquiry, Shape
from flower_secure.sums.gate import Gate
from flower_secure.sums.release import Price

# The lowest lot, the highest lot and the share of each ask that was answered.
_Spends = list[tuple[float, float, float]]
_ROUNDING = 1e-9


@dataclass(frozen=True)
class ExecutionAccount:
    """Holds the asks of one sum to their execution's budget and to the site's approval."""

    gate: Gate
    inquiry: Inquiry
    execution: int
    asks: Sequence[Ask]
    shapes: Sequence[Shape]

    def __post_init__(self) -> None:
        if len(set(map(_step, self.asks))) < len(self.asks):
            raise Refusal("repeated", "one step is asked for twice in a sum")

    @property
    def name(self) -> str:
        """The key under which the account keeps it."""
        return f"inquiry/{self.inquiry.digest.hex()}/{self.execution}"

    def admit(self, account: Account) -> None:
        """Refuse a second execution of an approved inquiry."""
        ledger = self.gate.rules.ledger
        if ledger is not None and ledger.allowance is not None:
            ledger.allowance.hold_to(account, self.execution, begins=bool(self.asks))

    def price(self, run: RunAccount) -> Price:
        """Take the noised asks' shares of the budget, each once."""
        account, steps_key = run.account, f"{self.name}/steps"
        past: _Spends = json.loads(account.recall(self.name) or b"[]")
        spends = past + [(*shape.among, shape.share) for shape in self.shapes]
        if (after := _most_for_a_patient(spends)) > 1 + _ROUNDING:
            raise Refusal("budget-spent", "the asks would pass the ε that was planned for them all")
        answered: list[str] = json.loads(account.recall(steps_key) or b"[]")
        if {*answered} & {*map(_step, self.asks)}:
            raise Refusal("repeated", "this step was answered before, in another sum")
        account.keep(self.name, json.dumps(spends).encode())
        account.keep(steps_key, json.dumps([*answered, *map(_step, self.asks)]).encode())
        return Price(
            sums=[event for shape in self.shapes for event in self._events(shape.share, least=0)],
            cost=self._events(after - _most_for_a_patient(past)),
            reserve=self._events(1 - after),
        )

    def note_exact(self, setting: bytes) -> None:
        """Refuse to answer a step of an exact inquiry twice, unless it is the very same sum.

        `setting` names the sites and the grid. Each other grid would show more of their roundings.
        """
        with self.gate.account() as run:
            self.admit(run.account)
            answered = json.loads(run.account.recall(self.name) or b"{}")
            for ask in self.asks:
                asked = hashlib.sha256(setting + ask.parameters.tobytes()).hexdigest()
                if answered.setdefault(_step(ask), asked) != asked:
                    detail = "this step was answered before, with other parameters, sites or bits"
                    raise Refusal("not-approved", detail)
            run.account.keep(self.name, json.dumps(answered).encode())

    def _events(self, share: float, least: float = _ROUNDING**1.5) -> list[GaussianEvent]:
        multiplier = self.inquiry.protection.multiplier
        return [GaussianEvent(multiplier / share**0.5)] if share > least else []


def _step(ask: Ask) -> str:
    return repr((ask.analysis, ask.step, ask.part))


def _most_for_a_patient(spends: _Spends) -> float:
    lots = {low for low, _, _ in spends}
    shares = (sum(share for low, high, share in spends if low <= lot < high) for lot in lots)
    return max(shares, default=0.0)

"""What one execution of an inquiry has spent, and the noised vectors that it has sent."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from flower_secure.errors import Refusal
from flower_secure.protocol.base import Memory
from flower_secure.sums.bounded.inquiry import Ask, Respondent, Shape
from flower_secure.sums.gate import Gate, Noised

if TYPE_CHECKING:
    from flower_secure.privacy.accounting import GaussianEvent

# The lowest lot, the highest lot and the share of each ask that was answered.
_Spends = list[tuple[float, float, float]]
_Recall = Callable[[str], bytes | None]
_Keep = Callable[[str, bytes], None]
_ROUNDING = 1e-9


@dataclass(frozen=True)
class ExecutionAccount:
    """Holds an execution to its budget: in the ledger, or without one in the run's memory."""

    gate: Gate
    memory: Memory
    respondent: Respondent
    execution: int

    def pay(self, shapes: Sequence[Shape], noised: bytes, occasion: str | None) -> Noised[bytes]:
        """Charge for a noised vector, and return it, or the one that this occasion had before.

        A coordinator can fake a crash, so a repeat must get no fresh noise for free. `occasion`
        names the asks and the whole cohort, and is None for a sum that cannot be repeated.
        """
        name = self._name
        if (ledger := self.gate.rules.ledger) is None:
            self._spend(shapes, name, self.memory.get, self.memory.__setitem__)
            return Noised(noised, None)
        inquiry = self.respondent.inquiry
        with ledger.transaction() as account:
            if ledger.allowance is not None:
                ledger.allowance.hold_to(account, self.execution, begins=bool(shapes))
            if occasion is not None and (sent := account.recall(f"{name}/{occasion}")) is not None:
                return Noised(sent, account.receipt())
            before, after = self._spend(shapes, name, account.recall, account.keep)
            receipt = account.charge(
                self.gate.run,
                self._events(after - before),
                unit="patient",
                mode=inquiry.protection.noise,
                purpose=inquiry.name,
                colluders=inquiry.protection.colluders,
                has_ids=self.respondent.has_ids,
                # No budget goes to an inquiry that could not finish.
                reserve=self._events(1 - after),
            )
            if occasion is not None and shapes:
                account.keep(f"{name}/{occasion}", noised)
        return Noised(noised, receipt)

    def note_exact(self, asks: Sequence[Ask], setting: bytes) -> None:
        """Refuse to answer a step of an exact inquiry twice, unless it is the very same sum.

        `setting` names the sites and the grid. Each other grid would show more of their roundings.
        """
        if (ledger := self.gate.rules.ledger) is None:
            return self._note(asks, setting, self.memory.get, self.memory.__setitem__)
        with ledger.transaction() as account:
            if ledger.allowance is not None:
                ledger.allowance.hold_to(account, self.execution, begins=bool(asks))
            self._note(asks, setting, account.recall, account.keep)

    @property
    def _name(self) -> str:
        return f"inquiry/{self.respondent.inquiry.digest.hex()}/{self.execution}"

    def _note(self, asks: Sequence[Ask], setting: bytes, recall: _Recall, keep: _Keep) -> None:
        answered = json.loads(recall(self._name) or b"{}")
        for ask in asks:
            asked = hashlib.sha256(setting + ask.parameters.tobytes()).hexdigest()
            if answered.setdefault(repr((ask.analysis, ask.step, ask.part)), asked) != asked:
                detail = "this step was answered before, with other parameters, sites or bits"
                raise Refusal("not-approved", detail)
        keep(self._name, json.dumps(answered).encode())

    def _spend(
        self,
        shapes: Sequence[Shape],
        name: str,
        recall: _Recall,
        keep: _Keep,
    ) -> tuple[float, float]:
        """Return the share of the budget that is used before these asks, and after."""
        past: _Spends = json.loads(recall(name) or b"[]")
        spends = past + [(*shape.among, shape.share) for shape in shapes]
        if (after := _most_for_a_patient(spends)) > 1 + _ROUNDING:
            raise Refusal("budget-spent", "the asks would pass the ε that was planned for them all")
        keep(name, json.dumps(spends).encode())
        return _most_for_a_patient(past), after

    def _events(self, share: float) -> list["GaussianEvent"]:
        from flower_secure.privacy.accounting import GaussianEvent

        multiplier = self.respondent.inquiry.protection.multiplier
        return [GaussianEvent(multiplier / share**0.5)] if share > _ROUNDING**1.5 else []


def _most_for_a_patient(spends: _Spends) -> float:
    lots = {low for low, _, _ in spends}
    shares = (sum(share for low, high, share in spends if low <= lot < high) for lot in lots)
    return max(shares, default=0.0)

"""Holds a run to its plan, in `Context.state` and, where the site has one, in its ledger."""

import json
from dataclasses import asdict, replace
from typing import Any

from flwr.app import ConfigRecord, Context

from flower_secure.clients.dp.budget_settings import BudgetSettings, Spending
from flower_secure.clients.dp.pool import RoundLimit
from flower_secure.clients.dp.rows import Batch
from flower_secure.errors import Refusal
from flower_secure.privacy.accounting import GaussianEvent
from flower_secure.privacy.ledger import Ledger, Receipt
from flower_secure.privacy.ledger_file import damaged

# A run's records by name, "plan" and "spending". Empty before its first round.
_Progress = dict[str, dict[str, Any]]


class Budget:
    """One run's budget under local noise."""

    def __init__(
        self, plan: BudgetSettings, context: Context, ledger: Ledger | None, has_ids: bool
    ) -> None:
        self.receipt: Receipt | None = None
        """That of the latest round's charge."""
        self._has_ids = has_ids
        self._plan, self._ledger = plan, ledger
        self._state, self._run_id = context.state, context.run_id
        # Flower carries the state over to the next run of a series.
        self._keys = {
            name: f"flower-secure.dp.{context.run_id}.{name}" for name in ("plan", "spending")
        }
        self._settings = {
            name: value if isinstance(value, str) else float(value or 0)
            for name, value in asdict(plan).items()
        }

    def charge_round(self, table: Batch, limit: RoundLimit | None) -> tuple[Spending, Batch]:
        """Record one more round, before it is trained, or refuse it. Give the round's pool too."""
        remembered = self._recall()
        if self._ledger is None:
            spending = self._advance(remembered, len(table))
        else:
            spending, table = self._charge_ledger(self._ledger, remembered, table, limit)
        for name, record in self._progress(spending).items():
            self._state[self._keys[name]] = ConfigRecord(record)
        return spending, table

    def rounds_ahead(self) -> list[GaussianEvent]:
        """List what the run's training has yet to spend, as far as the state remembers."""
        if not (progress := self._recall()):
            return []
        spending = Spending(**progress["spending"])
        return self._plan.events(spending, spending.rounds, self._plan.rounds)

    def _charge_ledger(
        self, ledger: Ledger, remembered: _Progress, table: Batch, limit: RoundLimit | None
    ) -> tuple[Spending, Batch]:
        plan = self._plan
        with ledger.transaction(create=not remembered) as account:
            # The ledger decides, since a restart empties the state. The state is a witness.
            kept: _Progress = json.loads(account.progress(self._run_id) or "{}")
            if _rounds(kept) < _rounds(remembered):
                raise damaged(ledger.path, "it lacks rounds that this run has trained")
            pool = table if limit is None else limit.admit(account, table)
            spending = self._advance(kept, len(pool))
            self.receipt = account.charge(
                self._run_id,
                plan.events(spending, spending.rounds - 1, spending.rounds),
                unit="patient",
                mode="local",
                ahead=plan.events(spending, spending.rounds, plan.rounds),
                has_ids=self._has_ids,
            )
            account.keep_progress(self._run_id, json.dumps(self._progress(spending)))
        return spending, pool

    def _advance(self, progress: _Progress, units: int) -> Spending:
        plan = self._plan
        before = self._resume(progress) if progress else plan.begin(units)
        if before.rounds >= plan.rounds:
            raise Refusal(
                "budget-spent",
                f"all {plan.rounds} rounds that ε = {plan.epsilon} was planned for are used: "
                "give DPClient the number of rounds that the run will have",
            )
        return replace(before, rounds=before.rounds + 1)

    def _resume(self, progress: _Progress) -> Spending:
        first = progress["plan"]
        if changed := [name for name, value in self._settings.items() if first.get(name) != value]:
            raise Refusal(
                "budget-changed",
                f"{', '.join(changed)} changed during the run: keep the first round's settings",
            )
        return Spending(**progress["spending"])

    def _progress(self, spending: Spending) -> _Progress:
        return {"plan": self._settings, "spending": asdict(spending)}

    def _recall(self) -> _Progress:
        records = self._state.config_records
        found = {name: dict(records[key]) for name, key in self._keys.items() if key in records}
        if 0 < len(found) < len(self._keys):
            raise Refusal(
                "budget-damaged", "the app removed a 'flower-secure.dp' record from context.state"
            )
        return found


def _rounds(progress: _Progress) -> int:
    return int(progress["spending"]["rounds"]) if progress else 0

"""Holds a run to its plan, in `Context.state` and, where the site has one, in its ledger."""

import json
from dataclasses import asdict, replace
from typing import Any

from flwr.app import ConfigRecord, Context

from flower_secure.clients.dp.budget_settings import BudgetSettings, Spending
from flower_secure.clients.dp.pool import RoundLimit
from flower_secure.clients.dp.rows import Rows
from flower_secure.errors import Refusal
from flower_secure.privacy.accounting import GaussianEvent, spent_epsilon
from flower_secure.privacy.ledger import Ledger, Receipt
from flower_secure.privacy.ledger_file import damaged
from flower_secure.privacy.resumption import Resumption
from flower_secure.sums.messages import TRAIN

# A run's records by name, "plan" and "spending". Empty before its first round. In the ledger,
# "part" names the Flower run that charged last.
_Progress = dict[str, dict[str, Any]]


class Budget:
    """One run's budget under local noise."""

    def __init__(
        self, plan: BudgetSettings, context: Context, ledger: Ledger | None, has_ids: bool
    ) -> None:
        self.receipt: Receipt | None = None
        """That of the latest round's charge."""
        self.cost: list[GaussianEvent] = []
        """The events of all parts of the run, up to that round."""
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

    def charge_round(
        self, table: Rows, limit: RoundLimit | None, resumes: Resumption | None = None
    ) -> tuple[Spending, Rows]:
        """Record one more round, before it is trained, or refuse it. Give the round's pool too."""
        remembered = self._recall()
        if self._ledger is None:
            spending = self._advance(remembered, len(table), resumes)
            self.cost = self._plan.events(spending, 0, spending.rounds)
            self.cost += self._at_worst(resumes, spending)
        else:
            spending, table = self._charge_ledger(self._ledger, remembered, table, limit, resumes)
        for name, record in self._progress(spending).items():
            self._state[self._keys[name]] = ConfigRecord(record)
        return spending, table

    def public_metrics(self, spending: Spending) -> dict[str, float | int]:
        """Describe what the model has cost up to the round just charged, in all parts of a run."""
        epsilon = spent_epsilon(self.cost, self._plan.delta)
        return self._plan.public_metrics(spending) | {"dp-epsilon": epsilon}

    def rounds_ahead(self) -> list[GaussianEvent]:
        """List what the run's training has yet to spend, as far as the state remembers."""
        if not (progress := self._recall()):
            return []
        spending = Spending(**progress["spending"])
        return self._plan.events(spending, spending.rounds, self._plan.rounds)

    def _charge_ledger(
        self,
        ledger: Ledger,
        remembered: _Progress,
        table: Rows,
        limit: RoundLimit | None,
        resumes: Resumption | None,
    ) -> tuple[Spending, Rows]:
        plan, part = self._plan, {"run": self._run_id}
        run = self._run_id if resumes is None else resumes.first_run
        with ledger.transaction(create=not remembered) as account:
            # The ledger decides, since a restart empties the state. The state is a witness.
            kept: _Progress = json.loads(account.progress(run, _as_one) or "{}")
            if _rounds(kept) < _rounds(remembered):
                raise damaged(ledger.path, "it lacks rounds that this run has trained")
            is_new_part = resumes is not None and kept.get("part") != part
            if is_new_part and kept.get("plan") != self._settings:
                kept = {}
            unseen = resumes and resumes.unseen(account)
            pool = table if limit is None else limit.admit(account, table)
            spending = self._advance(kept, len(pool), unseen)
            self.receipt = account.charge(
                run,
                plan.events(spending, spending.rounds - 1, spending.rounds),
                unit="patient",
                mode="local",
                has_ids=self._has_ids,
                # No budget goes to a plan that could not finish.
                reserve=[] if kept else plan.events(spending, 1, self._still_due(unseen)),
            )
            account.keep_progress(run, json.dumps({**self._progress(spending), "part": part}))
            self.cost = account.events(run, TRAIN) + self._at_worst(unseen, spending)
        return spending, pool

    def _still_due(self, unseen: Resumption | None) -> int:
        """Count the plan's rounds that lie after a part which this site has no record of."""
        rounds = int(self._plan.rounds)
        return rounds if unseen is None else rounds - unseen.rounds % rounds

    def _begin(self, units: int, unseen: Resumption | None) -> Spending:
        """Take up the schedule where the earlier part left it. Its start moves to the end."""
        spending, due = self._plan.begin(units), self._still_due(unseen)
        noise = spending.noise_multipliers
        return replace(spending, noise_multipliers=noise[-due:] + noise[:-due])

    def _at_worst(self, unseen: Resumption | None, spending: Spending) -> list[GaussianEvent]:
        """List what that part cost if it had these settings, and the site was in all of it."""
        if unseen is None:
            return []
        rounds, due = int(self._plan.rounds), self._still_due(unseen)
        count = self._plan.events(spending, 0, 0)
        training = self._plan.events(spending, 0, rounds)[len(count) :]
        earlier = unseen.at_worst(lambda done: training[(due + done) % rounds], rounds)
        return count * unseen.runs + earlier

    def _advance(self, progress: _Progress, units: int, unseen: Resumption | None) -> Spending:
        plan = self._plan
        before = self._resume(progress) if progress else self._begin(units, unseen)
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


def _as_one(stored: list[str]) -> str:
    """Add up the rounds of a run that went on under another spelling of the data set's name."""
    parts: list[_Progress] = [json.loads(progress) for progress in stored]
    parts[0]["spending"]["rounds"] = sum(map(_rounds, parts))
    return json.dumps(parts[0])

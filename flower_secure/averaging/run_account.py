"""What a run has spent on noise that the mod adds, in the site's memory and in its ledger."""

import json
from dataclasses import astuple
from typing import TYPE_CHECKING

from flower_secure.errors import Refusal
from flower_secure.privacy.resumption import Resumption
from flower_secure.privacy.terms import NoiseTerms
from flower_secure.protocol.base import Memory
from flower_secure.protocol.messages import SumId
from flower_secure.sums.messages import DP_SETTINGS, TRAIN, Metrics

if TYPE_CHECKING:
    from flower_secure.privacy.accounting import GaussianEvent
    from flower_secure.privacy.ledger import Account, Ledger, Receipt

_EVENTS, _PLANNED = "noise-events", "noise-planned"


class RunAccount:
    """One round's charge. Afterwards `settings` has the DP settings, which are public."""

    def __init__(
        self,
        terms: NoiseTerms,
        sum_id: SumId,
        ledger: "Ledger | None",
        memory: Memory,
        resumes: Resumption | None = None,
    ) -> None:
        self._resumes = resumes
        self.terms, self._sum_id, self._ledger, self._memory = terms, sum_id, ledger, memory
        self.settings: Metrics = {}
        self.receipt: Receipt | None = None

    def charge(self, has_ids: bool | None) -> None:
        """Add this round to the run's account and to the ledger, unless that is done."""
        # The accountant loads SciPy, which a run without noise does not need.
        from flower_secure.privacy.accounting import spent_epsilon

        if self.settings:
            return
        terms, unseen = self.terms, self._resumes
        if self._ledger is None:
            events = self._with_this_round(_recall(self._memory, _EVENTS))
        else:
            with self._ledger.transaction() as account:
                unseen = unseen and unseen.unseen(account)
                events, receipt = self._charge(account, has_ids)
            self.receipt = receipt
        _remember(self._memory, _EVENTS, events)
        if unseen is not None:
            plan = self._plan()
            events += unseen.at_worst(lambda done: plan[min(done, len(plan) - 1)], len(plan))
        epsilon, steps = spent_epsilon(events, terms.delta), sum(each.steps for each in events)
        settings = (epsilon, terms.delta, terms.noise_multiplier, terms.sample_rate, steps)
        self.settings = dict(zip(DP_SETTINGS, settings, strict=True))

    def _charge(
        self, account: "Account", has_ids: bool | None
    ) -> tuple[list["GaussianEvent"], "Receipt"]:
        terms = self.terms
        run = self._sum_id.run if self._resumes is None else self._resumes.first_run
        # The ledger, unlike the memory, outlasts a restart.
        events = self._with_this_round(account.events(run, TRAIN))
        return events, account.charge(
            run,
            events[-1:],
            unit=terms.unit,
            mode=terms.mode,
            ahead=self._plan()[self._sum_id.round :],
            colluders=terms.colluders,
            has_ids=has_ids,
        )

    def _with_this_round(self, past: list["GaussianEvent"]) -> list["GaussianEvent"]:
        from flower_secure.privacy.accounting import GaussianEvent, spent_epsilon

        terms = self.terms
        events = [*past, GaussianEvent(terms.noise_multiplier, terms.sample_rate)]
        if spent_epsilon(events, terms.delta) > terms.epsilon:
            detail = f"another round would pass the run's ε of {terms.epsilon}"
            raise Refusal("budget-spent", detail)
        return events

    def _plan(self) -> list["GaussianEvent"]:
        from flower_secure.privacy.accounting import GaussianEvent
        from flower_secure.privacy.schedule import noise_schedule

        if _PLANNED not in self._memory:
            terms, rate = self.terms, self.terms.sample_rate
            plan = noise_schedule(terms.epsilon, terms.delta, rate, terms.rounds, 1, terms.schedule)
            _remember(self._memory, _PLANNED, [GaussianEvent(each, rate) for each in plan])
        return _recall(self._memory, _PLANNED)


def rounds_ahead(memory: Memory, done: int) -> list["GaussianEvent"]:
    """List what the run's training is planned to spend after this round."""
    return _recall(memory, _PLANNED)[done:]


def _recall(memory: Memory, name: str) -> list["GaussianEvent"]:
    from flower_secure.privacy.accounting import GaussianEvent

    return [GaussianEvent(*event) for event in json.loads(memory.get(name, b"[]"))]


def _remember(memory: Memory, name: str, events: list["GaussianEvent"]) -> None:
    memory[name] = json.dumps([astuple(event) for event in events]).encode()

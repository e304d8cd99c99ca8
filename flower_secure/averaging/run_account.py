"""What a run has spent on noise that the mod adds, in the site's memory and in its ledger."""

import json
from dataclasses import astuple
from typing import TYPE_CHECKING

from flower_secure.errors import Refusal
from flower_secure.privacy.terms import NoiseTerms
from flower_secure.protocol.base import Memory
from flower_secure.protocol.messages import SumId
from flower_secure.sums.messages import DP_SETTINGS, TRAIN, Metrics

if TYPE_CHECKING:
    from flower_secure.privacy.accounting import GaussianEvent
    from flower_secure.privacy.ledger import Ledger, Receipt

_EVENTS, _PLANNED = "noise-events", "noise-planned"


class RunAccount:
    """One round's charge. Afterwards `settings` has the DP settings, which are public."""

    def __init__(
        self, terms: NoiseTerms, sum_id: SumId, ledger: "Ledger | None", memory: Memory
    ) -> None:
        self.terms, self._sum_id, self._ledger, self._memory = terms, sum_id, ledger, memory
        self.settings: Metrics = {}
        self.receipt: Receipt | None = None

    def charge(self, has_ids: bool | None) -> None:
        """Add this round to the run's account and to the ledger, unless that is done."""
        # The accountant loads SciPy, which a run without noise does not need.
        from flower_secure.privacy.accounting import GaussianEvent, spent_epsilon
        from flower_secure.privacy.schedule import noise_schedule

        if self.settings:
            return
        terms, ledger, run = self.terms, self._ledger, self._sum_id.run
        event = GaussianEvent(terms.noise_multiplier, terms.sample_rate)
        # The ledger, unlike the memory, outlasts a restart.
        past = _recall(self._memory, _EVENTS) if ledger is None else ledger.events(run, TRAIN)
        events = [*past, event]
        if (epsilon := spent_epsilon(events, terms.delta)) > terms.epsilon:
            detail = f"another round would pass the run's ε of {terms.epsilon}"
            raise Refusal("budget-spent", detail)
        if ledger is not None:
            if _PLANNED not in self._memory:
                rate = terms.sample_rate
                plan = noise_schedule(
                    terms.epsilon, terms.delta, rate, terms.rounds, 1, terms.schedule
                )
                _remember(self._memory, _PLANNED, [GaussianEvent(each, rate) for each in plan])
            self.receipt = ledger.charge(
                run,
                [event],
                unit=terms.unit,
                mode=terms.mode,
                ahead=rounds_ahead(self._memory, self._sum_id.round),
                colluders=terms.colluders,
                has_ids=has_ids,
            )
        _remember(self._memory, _EVENTS, events)
        steps = sum(each.steps for each in events)
        settings = (epsilon, terms.delta, terms.noise_multiplier, terms.sample_rate, steps)
        self.settings = dict(zip(DP_SETTINGS, settings, strict=True))


def rounds_ahead(memory: Memory, done: int) -> list["GaussianEvent"]:
    """List what the run's training is planned to spend after this round."""
    return _recall(memory, _PLANNED)[done:]


def _recall(memory: Memory, name: str) -> list["GaussianEvent"]:
    from flower_secure.privacy.accounting import GaussianEvent

    return [GaussianEvent(*event) for event in json.loads(memory.get(name, b"[]"))]


def _remember(memory: Memory, name: str, events: list["GaussianEvent"]) -> None:
    memory[name] = json.dumps([astuple(event) for event in events]).encode()

"""The privacy that was spent on a personal head, which every later update steered by it reveals."""

import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from pydantic import TypeAdapter

from flower_secure.clients.head import PersonalHead
from flower_secure.encoding.model import Model
from flower_secure.errors import FileError
from flower_secure.privacy.accounting import GaussianEvent, spent_epsilon

_log = logging.getLogger("flwr.secure")

UNKNOWN_EPSILON = 1e9
"""Stands for no guarantee, since a metric must be finite."""

_Steps = Counter[tuple[float, float]]


@dataclass(frozen=True)
class _Spend:
    """All rounds that were charged while a head was kept, and the unit that they protect."""

    unit: Literal["row", "patient"]
    events: tuple[GaussianEvent, ...] = ()


_JSON = TypeAdapter(_Spend)


class HeadAccount:
    """Keeps the record that is stored with a head, through one round."""

    def __init__(self, head: PersonalHead, by_patient: bool) -> None:
        self._head = head
        fresh = _Spend("patient" if by_patient else "row")
        self._spend: _Spend | None = None
        if (text := head.spend()) is not None:
            try:
                kept = _JSON.validate_json(text) if text else fresh
            except ValueError:
                raise FileError("the personal head's record of its spend is damaged") from None
            # An ε for one unit says nothing about the other.
            self._spend = kept if kept.unit == fresh.unit else None

    def add_round(self, latest: Iterable[GaussianEvent], run: Iterable[GaussianEvent]) -> None:
        """Add a round's events. A head that was begun in mid-run owes all of the run so far."""
        if self._spend is not None:
            steps = _steps([*self._spend.events, *latest]) | _steps(run)
            events = tuple(GaussianEvent(*kind, count) for kind, count in steps.items())
            self._spend = _Spend(self._spend.unit, events)

    def store(self, state: Model) -> None:
        """Store the personal layers together with the record."""
        spend = self._spend
        self._head.store(state, None if spend is None else _JSON.dump_json(spend).decode())

    def epsilon(self, delta: float, planned: float) -> float:
        """Give the ε of all rounds behind the head, and warn if it is above the run's own."""
        spend = self._spend
        epsilon = UNKNOWN_EPSILON if spend is None else spent_epsilon(spend.events, delta)
        if epsilon > planned:
            _log.warning(
                "The kept personal head brings %s from earlier runs, so dp-epsilon is %.3g, not "
                "the run's own %.3g. A new head starts from nothing.",
                "an unknown spend" if spend is None else "a spend",
                epsilon,
                planned,
            )
        return epsilon


def _steps(events: Iterable[GaussianEvent]) -> _Steps:
    steps: _Steps = Counter()
    for event in events:
        steps[float(event.noise_multiplier), float(event.sample_rate)] += event.steps
    return steps

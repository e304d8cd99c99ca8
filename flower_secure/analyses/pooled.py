"""A study on tables at hand, with the engine's clipping and noise and no protocol.

It is for forecasts and tests. Nothing that comes from here is covered by ε.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from flower_secure.sums.bounded.inquiry import Ask, Inquiry, Respondent, Sum
from flower_secure.tables.table import Table


class Runnable(Inquiry, Protocol):
    """What this needs of a `Study`."""

    def respondent(self, table: Table) -> Respondent: ...
    def run(self, add_up: Callable[[Sequence[Ask]], Sequence[Sum]]) -> dict[str, Any]: ...


def run_pooled(
    study: Runnable, sites: Sequence[Table], generator: np.random.Generator | None = None
) -> dict[str, Any]:
    """Return each analysis's result. Under DP, `generator` draws the noise."""
    respondents = [study.respondent(table) for table in sites]
    draw = (generator or np.random.default_rng()).normal

    def add_up(ask: Ask) -> Sum:
        shape = study.shape(ask)
        deviation = study.protection.site_deviation(shape, len(sites)) * len(sites) ** 0.5
        total = sum(
            each.total(replace(ask, place=(at, len(sites))), shape)
            for at, each in enumerate(respondents)
        )
        return Sum(total + draw(0, deviation, shape.length), deviation, len(sites))

    return study.run(lambda asks: [add_up(ask) for ask in asks])

"""A programme on tables at hand, with the engine's clipping and noise and no protocol.

It is for forecasts and tests. Nothing that comes from here is covered by ε.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from flower_secure.analyses.programme import Programme
from flower_secure.sums.bounded.inquiry import Ask, Sum
from flower_secure.tables.table import Table


def run_pooled(
    programme: Programme, sites: Sequence[Table], generator: np.random.Generator | None = None
) -> dict[str, Any]:
    """Return each analysis's result. Under DP, `generator` draws the noise."""
    respondents = [programme.respondent(table) for table in sites]
    draw = (generator or np.random.default_rng()).normal

    def add_up(ask: Ask) -> Sum:
        shape = programme.shape(ask)
        deviation = programme.protection.site_deviation(shape, len(sites)) * len(sites) ** 0.5
        total = sum(respondent.total(ask, shape) for respondent in respondents)
        return Sum(total + draw(0, deviation, shape.length), deviation, len(sites))

    return programme.run(lambda asks: [add_up(ask) for ask in asks])

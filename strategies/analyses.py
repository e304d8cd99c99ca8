"""The coordinator's side of joint statistics, over Flower."""

import json
import secrets
from dataclasses import asdict
from functools import partial
from typing import Any

from flwr.app import ConfigRecord
from flwr.serverapp import Grid

from flower_secure.analyses.statistics import STATISTICS, Figure, Question, figures_of, of_question
from flower_secure.errors import Refusal, RoundError
from flower_secure.flower.envelope import QUESTION, SCHEMA
from flower_secure.strategies.message import SecretShareStrategy
from flower_secure.sums.bounded.inquiry import Execution
from flower_secure.tables.schema import Schema


def joint_statistics(
    grid: Grid, schema: Schema, question: Question, **options: Any
) -> list[Figure]:
    """Ask every connected site. `options` are those of `SecretShareStrategy`, such as `roster`."""
    study, strategy = of_question(question, schema), SecretShareStrategy(**options)
    # It needs no approval, so the question goes along with each request.
    asked = json.dumps(asdict(question), default=lambda number: number.item())
    config = ConfigRecord({QUESTION: asked, SCHEMA: schema.digest})
    execution = Execution(number=secrets.randbits(63))
    try:
        results = study.run(partial(strategy.add_up, grid, config, study, execution))
    except RoundError:
        if "not-allowed" in strategy.reports[-1].faults.values():
            detail = f"each site's policy must list the metric {STATISTICS!r}"
            raise Refusal("not-allowed", detail) from None
        raise
    return figures_of(study, results)

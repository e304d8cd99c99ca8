"""The coordinator's side of an analysis, over Flower."""

import secrets
from typing import Any

from flwr.app import ConfigRecord
from flwr.serverapp import Grid

from flower_secure.analyses.figures import Figure
from flower_secure.analyses.programme import Programme, of_question
from flower_secure.analyses.statistics import STATISTICS, Question
from flower_secure.errors import Refusal, RoundError
from flower_secure.flower.envelope import AGENDA, SCHEMA
from flower_secure.strategies.message import SecretShareStrategy, SecureStrategy
from flower_secure.sums.bounded.inquiry import Execution
from flower_secure.tables.schema import Schema


def joint_statistics(
    grid: Grid, schema: Schema, question: Question, **options: Any
) -> list[Figure]:
    """Ask every connected site. `options` are those of `SecretShareStrategy`, such as `roster`."""
    programme, strategy = of_question(question, schema), SecretShareStrategy(**options)
    try:
        figures: list[Figure] = ask_agenda(strategy, grid, programme)[STATISTICS]
    except RoundError:
        if "not-allowed" in strategy.reports[-1].faults.values():
            detail = f"each site's policy must list the metric {STATISTICS!r}"
            raise Refusal("not-allowed", detail) from None
        raise
    return figures


def ask_agenda(strategy: SecureStrategy, grid: Grid, programme: Programme) -> dict[str, Any]:
    """Run analyses that need no approval: their agenda goes along with each request."""
    agenda, execution = programme.agenda.model_dump_json(), Execution(number=secrets.randbits(63))
    config = ConfigRecord({AGENDA: agenda, SCHEMA: programme.schema.digest})
    return programme.run(lambda asks: strategy.add_up(grid, config, programme, execution, asks))

"""Joint statistics in a deployment: one function for the ServerApp, one for the ClientApp."""

import json
from dataclasses import asdict
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid

from flower_secure.errors import Refusal
from flower_secure.flower.envelope import Keys, config_digest
from flower_secure.privacy.ledger import Ledger
from flower_secure.simulations.statistics.answering import site_answer
from flower_secure.simulations.statistics.figures import Figure, read_figures
from flower_secure.simulations.statistics.question import METRIC, Question, Tally
from flower_secure.strategies import SecretShareStrategy
from flower_secure.tables.schema import Schema
from flower_secure.tables.table import Table


def joint_statistics(
    grid: Grid, schema: Schema, question: Question, **options: Any
) -> list[Figure]:
    """Ask every connected site. `options` are those of `SecretShareStrategy`, such as `roster`."""
    tally = Tally(question, schema)
    config = ConfigRecord({"question": json.dumps(asdict(question)), "schema": _digest(schema)})
    strategy = SecretShareStrategy(total_metrics=[METRIC], **options)
    everyone = question.epsilon is None or options.get("min_sites") is None
    metrics = strategy.query(grid, config, everyone)
    if METRIC not in metrics:
        raise Refusal("not-allowed", f"each site's policy must list the metric {METRIC!r}")
    return read_figures(tally, np.array(metrics[METRIC]))


def answer_statistics(message: Message, context: Context, table: Table) -> Message:
    """Answer `joint_statistics`, from an `@app.query()` function behind `secure_mod`."""
    config = message.content.config_records[Keys.config]
    if config["schema"] != _digest(table.schema):
        raise Refusal("wrong-schema", "the coordinator's schema is not this site's")
    fields = json.loads(str(config["question"]))
    question = Question(**{**fields, "columns": tuple(fields["columns"])})
    answer = site_answer(
        question, table, Ledger.from_node_config(context.node_config), context.run_id
    )
    metrics = MetricRecord({**answer, Keys.weight: 1})
    return Message(RecordDict({Keys.metrics: metrics}), reply_to=message)


def _digest(schema: Schema) -> bytes:
    return config_digest(schema.model_dump(mode="json"))

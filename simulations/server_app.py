"""The coordinator's half of the Flower app."""

import logging
import time
from dataclasses import replace
from typing import cast

from flwr.app import Array, ArrayRecord, ConfigRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp

from flower_secure.errors import FlowerSecureError, SettingError
from flower_secure.simulations import narration
from flower_secure.simulations.aggregation import build_strategy
from flower_secure.simulations.data_files import FINGERPRINT_KEY, fingerprint
from flower_secure.simulations.dataset import pool
from flower_secure.simulations.ledgers import virtual_ledgers
from flower_secure.simulations.output import prepare_folder, write_results
from flower_secure.simulations.participation import DroppingGrid
from flower_secure.simulations.progress import announce
from flower_secure.simulations.scenarios.loading import load_task
from flower_secure.simulations.scoring import Score, score
from flower_secure.simulations.settings import Settings
from flower_secure.simulations.summary import summarise
from flower_secure.simulations.task import Task, Weights

# Nodes register while this app starts. They are taken to be all there after this much quiet.
QUIET_SECONDS = 0.5
# How long to wait for the next node while fewer than expected are there.
PATIENCE_SECONDS = 10.0

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    try:
        settings = Settings.from_run_config(context.run_config)
        coordinate(grid, replace(settings, sites=_count_sites(grid, settings.sites)))
    except FlowerSecureError as error:
        logging.getLogger("flwr").error("%s", error)
        raise  # Only an exception makes Flower mark the run as failed.


def coordinate(grid: Grid, settings: Settings) -> None:
    """Train across the sites, score each round's model, and write the results."""
    task = load_task(settings)
    strategy = build_strategy(settings, task.recipe)
    folder = prepare_folder(settings.out)
    scores: list[Score] = []

    def evaluate(server_round: int, arrays: ArrayRecord) -> MetricRecord | None:
        if server_round == 0:
            return None
        scores.append(_score(task, _weights(arrays)))
        announce(narration.describe_round(settings, strategy.reports, scores[-1]))
        return MetricRecord({"auc": scores[-1].auc, "accuracy": scores[-1].accuracy})

    if settings.dropout:
        grid = cast(Grid, DroppingGrid(grid, settings.dropout, strategy.reports))
    config = ConfigRecord({FINGERPRINT_KEY: fingerprint(settings.files)} if settings.files else {})
    initial = task.model.initial_weights(settings.seed)
    with virtual_ledgers(settings, task.recipe, grid.run.run_id, settings.num_sites):
        announce(*narration.describe_run(settings, task))
        result = strategy.start(
            grid,
            ArrayRecord({name: Array(values) for name, values in initial.items()}),
            num_rounds=settings.num_rounds,
            train_config=config,
            evaluate_fn=evaluate,
        )
    pooled = _score(task, task.model.pooled_weights(pool(task.sites), settings.seed))
    summary = summarise(settings, task, strategy.reports, scores, pooled)
    write_results(folder, _weights(result.arrays), task.metadata, summary)
    announce(*narration.describe_result(task, scores[-1], pooled))
    announce(f"The model and its summary are in {folder}")


def _count_sites(grid: Grid, expected: int | None) -> int:
    count, last_arrival = 0, time.monotonic()
    while True:
        if (present := len(list(grid.get_node_ids()))) != count:
            count, last_arrival = present, time.monotonic()
        wait = QUIET_SECONDS if count >= (expected or 2) else PATIENCE_SECONDS
        if time.monotonic() - last_arrival >= wait:
            break
        time.sleep(0.05)
    if expected not in (None, count):
        raise SettingError(
            "sites", expected, f'"auto" or the federation\'s num-supernodes, {count}'
        )
    return count


def _score(task: Task, weights: Weights) -> Score:
    return score(task.model.logits(weights, task.test.features), task.test.labels)


def _weights(arrays: ArrayRecord) -> Weights:
    return {name: array.numpy() for name, array in arrays.items()}

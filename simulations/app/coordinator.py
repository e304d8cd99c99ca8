"""The coordinator's half of the Flower app."""

import time
from dataclasses import replace
from pathlib import Path
from typing import cast

from flwr.app import Array, ArrayRecord, ConfigRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import Result

from flower_secure.errors import FileError, SettingError
from flower_secure.simulations.app import narration
from flower_secure.simulations.app.aggregation import build_strategy
from flower_secure.simulations.app.events import Finished, send
from flower_secure.simulations.app.ledgers import virtual_ledgers
from flower_secure.simulations.app.output import (
    AUDIT_FILE,
    keep_site_logs,
    prepare_results,
    set_apart_model,
    write_model,
    write_schema,
    write_summary,
)
from flower_secure.simulations.app.participation import DroppingGrid
from flower_secure.simulations.app.progress import announce, telling_failure, telling_warnings
from flower_secure.simulations.app.settings import SITES_KEY, TABLES, Settings, names_study
from flower_secure.simulations.app.summary import summarise
from flower_secure.simulations.models.problem import (
    ENCODING_KEY,
    SCHEMA_KEY,
    WITHHELD_KEY,
    WITHHELD_NOTE_KEY,
    Problem,
    Weights,
)
from flower_secure.simulations.models.scoring import Score, score
from flower_secure.simulations.models.table_recipe import withheld_risks
from flower_secure.simulations.report.page import write_report
from flower_secure.simulations.scenarios.data_files import FINGERPRINT_KEY, fingerprint
from flower_secure.simulations.scenarios.loading import load_problem
from flower_secure.tables.patients import count_classes, pool

# Nodes register while this app starts. They are taken to be all there after this much quiet.
QUIET_SECONDS = 0.5
# How long to wait for the next node while fewer than expected are there.
PATIENCE_SECONDS = 10.0

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    with telling_failure():
        if names_study(context.run_config):
            from flower_secure.simulations.app.study import StudyRun, coordinate_study

            run = StudyRun.from_run_config(context.run_config)
            return coordinate_study(grid, run, _count_sites(grid, None, len(run.load()[1])))
        settings = Settings.from_run_config(context.run_config)
        coordinate(grid, replace(settings, sites=_count_sites(grid, settings.sites)))
    send(Finished())


def coordinate(grid: Grid, settings: Settings) -> None:
    """Train across the sites, score each round's model, and write the results."""
    problem = load_problem(settings)
    folder = prepare_results(settings.out, settings.shared_files)
    try:
        _train(grid, settings, problem, folder)
    finally:
        if not settings.is_deployment:
            keep_site_logs(folder, grid.run.run_id)


def _train(grid: Grid, settings: Settings, problem: Problem, folder: Path) -> None:
    strategy = build_strategy(settings, problem.recipe, folder / AUDIT_FILE)
    if settings.scenario == TABLES and settings.schema is None:
        write_schema(folder, problem.metadata[SCHEMA_KEY], settings.shared_files)
    scores: list[Score | None] = []

    def evaluate(server_round: int, arrays: ArrayRecord) -> MetricRecord | None:
        if not strategy.reports:  # The model that the run starts or resumes from.
            return None
        scores.append(last := _score(problem, _weights(arrays)) if problem.sites else None)
        announce(narration.describe_round(settings, problem, strategy.reports, last))
        return None if last is None else MetricRecord({"auc": last.auc, "accuracy": last.accuracy})

    if settings.dropout:
        grid = cast(Grid, DroppingGrid(grid, settings.dropout, strategy.reports))
    initial = problem.model.initial_weights(settings.seed)
    ledgers = virtual_ledgers(settings, problem.recipe, grid.run.run_id, settings.num_sites)
    # Earlier warnings are Flower's notes on its own defaults, which a user cannot act on.
    with ledgers, telling_warnings():
        announce(*narration.describe_run(settings, problem))
        result = strategy.start(
            grid,
            ArrayRecord({name: Array(values) for name, values in initial.items()}),
            num_rounds=settings.num_rounds,
            timeout=settings.timeout,
            train_config=_train_config(settings, problem),
            evaluate_fn=evaluate,
        )
    if not scores:
        raise FileError(f"{settings.checkpoint} holds the model of the last round: none is left")
    problem = _withhold_risks(settings, problem, result)
    if WITHHELD_KEY in problem.metadata:
        scores[-1] = scores[-1] and replace(scores[-1], mean_risk=None)
    # It is paid for, so it must outlast a failure of the baseline.
    write_model(folder, _weights(result.arrays), problem.metadata)
    pooled = None
    if problem.sites:
        pooled = _score(problem, problem.model.pooled_weights(pool(problem.sites), settings.seed))
    summary = summarise(settings, problem, strategy.reports, scores, pooled, grid.run.run_id)
    write_summary(folder, summary)
    write_report(folder, summary)  # `simulate` then adds what takes the rows.
    announce(*narration.describe_result(problem, scores[-1], pooled))
    announce(f"The model and its summary are in {folder}")
    if settings.files:
        announce(set_apart_model(folder, problem.is_covered and settings.noise != "off"))


def _withhold_risks(settings: Settings, problem: Problem, result: Result) -> Problem:
    """Say in the notes and in the model's metadata which risks may be wrong, if any."""
    metrics = result.train_metrics_clientapp[max(result.train_metrics_clientapp)]
    classes = len(problem.classes) or count_classes([problem.test])
    withheld, why = withheld_risks(settings, problem.recipe, metrics, classes)
    if not withheld:
        return problem
    which = "risks"
    if len(withheld) < classes:
        which = f"chances of {', '.join(repr(problem.classes[place]) for place in withheld)}"
    announce(note := f"The {which} are withheld: {why}. The model still ranks.")
    marks = {WITHHELD_KEY: ",".join(map(str, withheld)), WITHHELD_NOTE_KEY: note}
    return replace(problem, notes=[note, *problem.notes], metadata={**problem.metadata, **marks})


def _train_config(settings: Settings, problem: Problem) -> ConfigRecord:
    """Give the sites what they need to check that they mean the same data or schema."""
    if settings.is_deployment:
        encoding = problem.metadata[ENCODING_KEY]
        return ConfigRecord({ENCODING_KEY: encoding, SITES_KEY: settings.num_sites})
    files = settings.shared_files
    return ConfigRecord({FINGERPRINT_KEY: fingerprint(files)} if files else {})


def _count_sites(grid: Grid, expected: int | None, awaited: int = 2) -> int:
    count, last_arrival = 0, time.monotonic()
    while True:
        if (present := len(list(grid.get_node_ids()))) != count:
            count, last_arrival = present, time.monotonic()
        wait = QUIET_SECONDS if count >= (expected or awaited) else PATIENCE_SECONDS
        if time.monotonic() - last_arrival >= wait:
            break
        time.sleep(0.05)
    if expected not in (None, count):
        raise SettingError(
            "sites", expected, f'"auto" or the federation\'s num-supernodes, {count}'
        )
    return count


def _score(problem: Problem, weights: Weights) -> Score:
    return score(problem.model.logits(weights, problem.test.features), problem.test.labels)


def _weights(arrays: ArrayRecord) -> Weights:
    return {name: array.numpy() for name, array in arrays.items()}

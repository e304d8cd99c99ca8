"""The coordinator's half of the Flower app."""

import logging
import time
from collections.abc import Sequence
from dataclasses import asdict, replace

from flwr.app import Array, ArrayRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp

from flower_secure.errors import FlowerSecureError, SettingError
from flower_secure.rounds.report import RoundReport
from flower_secure.simulations import logistic
from flower_secure.simulations.aggregation import build_strategy
from flower_secure.simulations.dataset import hold_out
from flower_secure.simulations.ledgers import virtual_ledgers
from flower_secure.simulations.nhanes import RECIPE, SCALES, load_nhanes
from flower_secure.simulations.output import prepare_folder, write_results
from flower_secure.simulations.progress import announce
from flower_secure.simulations.settings import Settings
from flower_secure.simulations.summary import PRIVACY_UNIT, epsilon_spent, summarise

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
    strategy = build_strategy(settings, RECIPE)
    folder = prepare_folder(settings.out)
    training, test = hold_out(load_nhanes(), settings.seed)
    scores: list[logistic.Score] = []

    def evaluate(server_round: int, arrays: ArrayRecord) -> MetricRecord:
        score = logistic.score(_weights(arrays), test)
        if server_round > 0:
            scores.append(score)
            announce(_describe_round(settings, strategy.reports, score))
        return MetricRecord(asdict(score))

    initial = logistic.initial_weights(len(SCALES), settings.seed)
    with virtual_ledgers(settings, RECIPE, grid.run.run_id, len(list(grid.get_node_ids()))):
        announce(_describe_run(settings))
        result = strategy.start(
            grid,
            ArrayRecord({name: Array(values) for name, values in initial.items()}),
            num_rounds=settings.num_rounds,
            evaluate_fn=evaluate,
        )
    pooled = logistic.score(logistic.pooled_weights(training), test)
    prevalence = float(test.labels.mean())
    summary = summarise(settings, strategy.reports, scores, pooled, prevalence)
    write_results(folder, _weights(result.arrays), SCALES, summary)
    announce(f"Test AUC {scores[-1].auc:.3f} (pooled data with no privacy: {pooled.auc:.3f})")
    announce(f"Mean predicted risk {scores[-1].mean_risk:.1%} (prevalence: {prevalence:.1%})")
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


def _weights(arrays: ArrayRecord) -> logistic.Weights:
    return {name: array.numpy() for name, array in arrays.items()}


def _describe_run(settings: Settings) -> str:
    aggregation = f"{settings.aggregation} aggregation"
    if settings.aggregation == "plain":
        aggregation += " (a BASELINE: the coordinator sees every update)"
    budget = f"ε = {settings.epsilon:g}, δ = {settings.delta:g} per {PRIVACY_UNIT}"
    noise = f"{settings.noise} noise for {budget}"
    if settings.noise == "distributed":
        noise += f" (against those who see only the sum; colluding sites: {settings.colluders})"
    if settings.noise == "central":
        noise += " (the coordinator is trusted: it sees sums without noise)"
    if settings.noise == "off":
        noise = "no noise (a BASELINE: the model may reveal patients)"
    return f"Diabetes in NHANES 2017–2018 at {settings.sites} sites, {aggregation}, {noise}"


def _describe_round(
    settings: Settings, reports: Sequence[RoundReport], score: logistic.Score
) -> str:
    report = reports[-1]
    title = f"Round {report.round}/{settings.num_rounds}"
    if report.error is not None:
        return f"{title} failed, and the model is unchanged: {report.error}"
    line = f"{title}: {len(report.counted)} of {len(report.cohort)} sites, AUC {score.auc:.3f}"
    if (epsilon := epsilon_spent(reports)) is not None:
        line += f", ε = {epsilon:.3f} (δ = {settings.delta:g}, per {PRIVACY_UNIT})"
    return line

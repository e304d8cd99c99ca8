"""The coordinator's half of a training, and the lines that tell a user how it is going."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol, cast

from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result

from flower_secure.errors import FileError
from flower_secure.sums.round import RoundReport
from flower_secure.tables.patients import count_classes, pool
from flower_secure.tables.schema import require_reviewed
from flower_secure.training.choices import SITES_KEY, split_values
from flower_secure.training.head import head_problem, open_backbone
from flower_secure.training.output import (
    AUDIT_FILE,
    prepare_results,
    set_apart_model,
    write_model,
    write_summary,
)
from flower_secure.training.problem import (
    ENCODING_KEY,
    WITHHELD_KEY,
    WITHHELD_NOTE_KEY,
    Problem,
    Score,
    Weights,
    score,
)
from flower_secure.training.progress import announce, telling_warnings
from flower_secure.training.report import write_report
from flower_secure.training.settings import Settings
from flower_secure.training.strategy import DroppingGrid, build_strategy
from flower_secure.training.summary import epsilon_spent, summarise, unit_name
from flower_secure.training.table_recipe import withheld_risks
from flower_secure.training.tables import run_schema, table_problem

_NEAR_CHANCE = 0.55


class ReportingStrategy(Protocol):
    """A strategy that keeps a report of each round."""

    @property
    def reports(self) -> Sequence[RoundReport]: ...

    @property
    def start(self) -> Callable[..., Result]: ...


def coordinate_deployment(grid: Grid, settings: Settings) -> None:
    """Train across sites that have their own data, and write the results."""
    if settings.has_backbone:
        backbone = open_backbone(settings)
        problem = head_problem(settings, backbone, split_values(settings.classes), backbone.width)
    else:
        require_reviewed(schema := run_schema(settings), settings.schema_file)
        problem = table_problem(settings, schema)
    folder = prepare_results(settings.out, settings.shared_files)
    strategy = build_strategy(settings, problem.recipe, folder / AUDIT_FILE)
    # With the digest, each site checks that it means the same schema or backbone.
    config = ConfigRecord(
        {ENCODING_KEY: problem.metadata[ENCODING_KEY], SITES_KEY: settings.num_sites}
    )
    train(grid, settings, problem, strategy, config, folder)


def train(
    grid: Grid,
    settings: Settings,
    problem: Problem,
    strategy: ReportingStrategy,
    config: ConfigRecord,
    folder: Path,
) -> None:
    """Run the rounds, score each one's model on any test rows, and write the results."""
    scores: list[Score | None] = []

    def evaluate(server_round: int, arrays: ArrayRecord) -> MetricRecord | None:
        if not strategy.reports:  # The model that the run starts or resumes from.
            return None
        scores.append(last := _score(problem, _weights(arrays)) if problem.sites else None)
        announce(_describe_round(settings, problem, strategy.reports, last))
        return None if last is None else MetricRecord({"auc": last.auc, "accuracy": last.accuracy})

    if settings.dropout:
        grid = cast(Grid, DroppingGrid(grid, settings.dropout, strategy.reports))
    initial = problem.model.initial_weights(settings.seed)
    # Earlier warnings are Flower's notes on its own defaults, which a user cannot act on.
    with telling_warnings():
        announce(*_describe_run(settings, problem))
        result = strategy.start(
            grid,
            ArrayRecord({name: Array(values) for name, values in initial.items()}),
            num_rounds=settings.num_rounds,
            timeout=settings.timeout,
            train_config=config,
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
    announce(*_describe_result(problem, scores[-1], pooled))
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


def _score(problem: Problem, weights: Weights) -> Score:
    return score(problem.model.logits(weights, problem.test.features), problem.test.labels)


def _weights(arrays: ArrayRecord) -> Weights:
    return {name: array.numpy() for name, array in arrays.items()}


def _describe_run(settings: Settings, problem: Problem) -> Iterator[str]:
    aggregation = f"{settings.aggregation} aggregation"
    if settings.aggregation == "plain":
        aggregation += " (a BASELINE: the coordinator sees every update)"
    if settings.scheme == "lattice":
        aggregation += " (the lattice scheme, which also assumes Ring-LWE)"
    noise = _describe_noise(settings, unit_name(settings, problem))
    yield f"{problem.title} at {settings.num_sites} sites, {aggregation}, {noise}"
    if settings.aggregation != "plain" and settings.num_sites == 2:
        yield "With only two sites, each can work out the other's update from their sum"
    if problem.generated:
        yield "The data are GENERATED: the costs are real, and the scores say nothing of real data"
    yield from problem.notes


def _describe_round(
    settings: Settings, problem: Problem, reports: Sequence[RoundReport], score: Score | None
) -> str:
    report = reports[-1]
    title = f"Round {report.round}/{settings.num_rounds}"
    if report.error is not None:
        return f"{title} failed, and the model is unchanged: {report.error}"
    line = f"{title}: {len(report.counted)} of {len(report.cohort)} sites"
    if score is not None:
        line += f", AUC {score.auc:.3f}"
    if (epsilon := epsilon_spent(reports)) is not None:
        line += f", ε = {epsilon:.3f} (δ = {settings.delta:g}, per {unit_name(settings, problem)})"
    return line


def _describe_result(problem: Problem, last: Score | None, pooled: Score | None) -> Iterator[str]:
    if last is None or pooled is None:
        yield "The coordinator has no rows to test on: a site can use `flower-secure score`"
        return
    rows = " on generated data" if problem.generated else ""
    yield f"Test AUC {last.auc:.3f}{rows} (pooled data with no privacy: {pooled.auc:.3f})"
    if last.auc < _NEAR_CHANCE:
        yield "That is little or no better than chance, which is 0.5"
    if last.mean_risk is None:
        yield f"Accuracy {last.accuracy:.1%} (pooled data with no privacy: {pooled.accuracy:.1%})"
    else:
        yield f"Mean predicted risk {last.mean_risk:.1%} (prevalence: {last.prevalence:.1%})"


def _describe_noise(settings: Settings, unit: str) -> str:
    if settings.noise == "off":
        return "no noise (a BASELINE: the model may reveal patients)"
    budget = f"ε = {settings.epsilon:g}, δ = {settings.delta:g} per {unit}"
    noise = f"{settings.noise} noise for {budget}"
    if settings.noise == "distributed":
        noise += f" (against those who see only the sum; colluding sites: {settings.colluders})"
    if settings.noise == "central":
        noise += " (the coordinator is trusted: it sees sums without noise)"
    return noise

"""The lines that tell a user how a run is going."""

from collections.abc import Iterator, Sequence

from flower_secure.simulations.app.settings import Settings
from flower_secure.simulations.app.summary import epsilon_spent, unit_name
from flower_secure.simulations.models.problem import Problem
from flower_secure.simulations.models.scoring import Score
from flower_secure.sums.round import RoundReport

_NEAR_CHANCE = 0.55


def describe_run(settings: Settings, problem: Problem) -> Iterator[str]:
    aggregation = f"{settings.aggregation} aggregation"
    if settings.aggregation == "plain":
        aggregation += " (a BASELINE: the coordinator sees every update)"
    if settings.scheme == "lattice":
        aggregation += " (the lattice scheme, which also assumes Ring-LWE)"
    noise = _describe_noise(settings, unit_name(settings, problem))
    yield f"{problem.title} at {settings.num_sites} sites, {aggregation}, {noise}"
    if problem.generated:
        yield "The data are GENERATED: the costs are real, and the scores say nothing of real data"
    yield from problem.notes


def describe_round(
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


def describe_result(problem: Problem, last: Score | None, pooled: Score | None) -> Iterator[str]:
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

"""The figures of a run, in the form of summary.json."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from flower_secure.clients.dp.budget import BudgetSettings
from flower_secure.privacy.accounting import (
    GaussianEvent,
    epsilon_at_two_sites,
    noise_schedule,
    spent_epsilon,
)
from flower_secure.sums.round import RoundReport
from flower_secure.training.output import SUMMARY_FORMAT
from flower_secure.training.problem import Problem, Recipe, Score
from flower_secure.training.settings import Settings

LOCAL_PATHS = (
    "out",
    "ledger",
    "data",
    "schema",
    "backbone",
    "features",
    "roster",
    "key",
    "identity",
    "passphrase-file",
    "checkpoint",
)
PHASES = ("setup", "train", "protect", "sum", "open", "total")
SITE_PHASES = ("train", "protect")
TRAFFIC_PHASES = ("setup", "train", "open")
SITE_PRIVACY_KEYS = {
    "epsilon": "dp-epsilon",
    "noise_multiplier": "dp-noise-multiplier",
    "sample_rate": "dp-sample-rate",
    "steps": "dp-steps",
}


def epsilon_spent(reports: Sequence[RoundReport]) -> float | None:
    """Return the largest ε that any site has reported, or None without DP."""
    published = (public for report in reports for public in report.public.values())
    return max((p["dp-epsilon"] for p in published if "dp-epsilon" in p), default=None)


def unit_name(settings: Settings, problem: Problem) -> str:
    """Say what ε protects."""
    return problem.unit_name or settings.preset.unit_name


def summarise(
    settings: Settings,
    problem: Problem,
    reports: Sequence[RoundReport],
    scores: Sequence[Score | None],
    pooled: Score | None,
    run: int,
) -> dict[str, Any]:
    """Give the content of summary.json.

    `scores` has the test score after each of `reports`, or None without test rows.
    """
    epsilon, last = epsilon_spent(reports), scores[-1]
    run_config = replace(settings, rounds=settings.num_rounds).to_run_config()
    nodes = sorted({node for report in reports for node in report.cohort})
    is_for_sites = settings.preset.unit == "site"
    sites_timed = any(report.seconds.get(phase) for report in reports for phase in SITE_PHASES)
    return {
        "format": SUMMARY_FORMAT,
        "run": str(run),
        "date": datetime.now().astimezone().date().isoformat(),
        "trust_level": "pinned" if any(report.names for report in reports) else "open",
        "settings": {key: value for key, value in run_config.items() if key not in LOCAL_PATHS},
        "task": problem.title,
        "generated_data": problem.generated,
        "notes": list(problem.notes),
        "columns_used": list(problem.columns_used),
        "columns_left_out": list(problem.columns_left_out),
        "drafted_schema": problem.drafted_schema,
        "public_size": settings.num_sites if is_for_sites else _rough_size(settings, problem),
        "model_bytes": min(report.model_bytes for report in reports),
        "rounds": sum(report.error is None for report in reports),
        "auc": last and last.auc,
        "pooled_auc": pooled and pooled.auc,
        "accuracy": last and last.accuracy,
        "pooled_accuracy": pooled and pooled.accuracy,
        "mean_risk": last and last.mean_risk,
        "prevalence": last and last.prevalence,
        "epsilon": epsilon,
        "epsilon_any_update": _against_any_update(settings) if epsilon and is_for_sites else None,
        "epsilon_at_two_sites": (
            epsilon_at_two_sites(
                planned_events(settings, problem.recipe), settings.delta, settings.noise
            )
            if epsilon and not is_for_sites
            else None
        ),
        "delta": None if epsilon is None else settings.delta,
        "privacy_unit": None if epsilon is None else unit_name(settings, problem),
        "sites": [_site(node, reports) for node in nodes],
        "training_timed_by": "sites" if sites_timed else "coordinator",
        "history": [
            {
                "round": report.round,
                "sites_sampled": len(report.cohort),
                "sites_counted": len(report.counted),
                "error": report.error,
                "auc": score and score.auc,
                "accuracy": score and score.accuracy,
                "epsilon": epsilon_spent(reports[:done]),
                **_costs(report),
                "seconds": _seconds(report, sites_timed),
            }
            for done, (report, score) in enumerate(zip(reports, scores, strict=True), start=1)
        ],
    }


def _rough_size(settings: Settings, problem: Problem) -> int | None:
    """Give the size that the report holds δ against. The model does not depend on it."""
    patients = sum(site.count_patients() for site in problem.sites)
    return settings.public_size or int(float(f"{patients:.0e}")) or None


def _against_any_update(settings: Settings) -> float:
    """Two updates can lie twice as far apart as one lies from zero."""
    budget = settings.epsilon, settings.delta
    multipliers = noise_schedule(*budget, 1.0, settings.turns, schedule=settings.schedule)
    return spent_epsilon([GaussianEvent(each / 2) for each in multipliers], settings.delta)


def _costs(report: RoundReport) -> dict[str, Any]:
    return {
        "bytes_up": sum(report.bytes_up.values()),
        "bytes_down": sum(report.bytes_down.values()),
        "traffic": {
            phase: {"up": 0, "down": 0, **report.traffic.get(phase, {})} for phase in TRAFFIC_PHASES
        },
        "expansion": report.metrics().get("secure-expansion"),
        "exchanges": report.exchanges,
    }


def _seconds(report: RoundReport, sites_timed: bool) -> dict[str, float]:
    """A site with a ledger sends no timing. The coordinator's wait then stands for its phases."""
    seconds = {phase: report.seconds.get(phase, 0.0) for phase in PHASES}
    if not sites_timed:
        measured = seconds["setup"] + seconds["sum"] + seconds["open"]
        seconds["train"] = max(0.0, seconds["total"] - measured)
    return seconds


def _site(node: int, reports: Sequence[RoundReport]) -> dict[str, Any]:
    latest: dict[str, Any] = {}
    for report in reports:
        latest.update(report.public.get(node, {}))
    return {
        "node_id": str(node),  # 64 bits are too many for most readers of JSON numbers.
        **{name: latest.get(key) for name, key in SITE_PRIVACY_KEYS.items()},
        "bytes_up": sum(report.bytes_up.get(node, 0) for report in reports),
        "bytes_down": sum(report.bytes_down.get(node, 0) for report in reports),
    }


def planned_events(settings: Settings, recipe: Recipe) -> list[GaussianEvent]:
    """List what a site spends if it takes all its turns."""
    epsilon, delta, rounds = settings.epsilon, settings.delta, settings.turns
    rate, schedule = recipe.sample_rate, settings.schedule
    if settings.preset.unit == "site":
        rate = 1.0
    elif settings.noise == "local":
        steps, size = recipe.steps_per_round, recipe.site_size
        plan = BudgetSettings(epsilon, delta, rounds, steps, rate, size, schedule)
        return [*plan.count(), *plan.events(plan.calibrate(1))]
    multipliers = noise_schedule(epsilon, delta, rate, rounds, schedule=schedule)
    return [GaussianEvent(multiplier, rate) for multiplier in multipliers]

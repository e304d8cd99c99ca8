"""The figures of a run, in the form of summary.json."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from flower_secure.rounds.report import RoundReport
from flower_secure.simulations.scoring import Score
from flower_secure.simulations.settings import Settings
from flower_secure.simulations.task import Task

FORMAT = 1
LOCAL_PATHS = ("out", "ledger", "data")
PHASES = ("setup", "train", "protect", "sum", "open", "total")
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


def summarise(
    settings: Settings,
    task: Task,
    reports: Sequence[RoundReport],
    scores: Sequence[Score],
    pooled: Score,
) -> dict[str, Any]:
    """`scores` has the test score after each of `reports`."""
    epsilon = epsilon_spent(reports)
    run_config = replace(settings, rounds=settings.num_rounds).to_run_config()
    nodes = sorted({node for report in reports for node in report.cohort})
    return {
        "format": FORMAT,
        "settings": {key: value for key, value in run_config.items() if key not in LOCAL_PATHS},
        "task": task.title,
        "generated_data": task.generated,
        "notes": list(task.notes),
        "model_bytes": reports[-1].model_bytes,
        "rounds": sum(report.error is None for report in reports),
        "auc": scores[-1].auc,
        "pooled_auc": pooled.auc,
        "accuracy": scores[-1].accuracy,
        "pooled_accuracy": pooled.accuracy,
        "mean_risk": scores[-1].mean_risk,
        "prevalence": scores[-1].prevalence,
        "epsilon": epsilon,
        "delta": None if epsilon is None else settings.delta,
        "privacy_unit": None if epsilon is None else settings.preset.unit_name,
        "sites": [_site(node, reports) for node in nodes],
        "history": [
            {
                "round": report.round,
                "sites_sampled": len(report.cohort),
                "sites_counted": len(report.counted),
                "error": report.error,
                "auc": score.auc,
                "accuracy": score.accuracy,
                "epsilon": epsilon_spent(reports[:done]),
                **_costs(report),
            }
            for done, (report, score) in enumerate(zip(reports, scores, strict=True), start=1)
        ],
    }


def _costs(report: RoundReport) -> dict[str, Any]:
    return {
        "bytes_up": sum(report.bytes_up.values()),
        "bytes_down": sum(report.bytes_down.values()),
        "expansion": report.metrics().get("secure-expansion"),
        "exchanges": report.exchanges,
        "seconds": {phase: report.seconds.get(phase, 0.0) for phase in PHASES},
    }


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

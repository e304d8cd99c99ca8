"""The figures of a run, in the form of summary.json."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from flower_secure.rounds.report import RoundReport
from flower_secure.simulations.logistic import Score
from flower_secure.simulations.settings import Settings

FORMAT = 1
PRIVACY_UNIT = "patient at one site"
LOCAL_PATHS = ("out", "ledger")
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
    reports: Sequence[RoundReport],
    scores: Sequence[Score],
    pooled: Score,
    prevalence: float,
) -> dict[str, Any]:
    """`scores` has the test score after each of `reports`."""
    epsilon = epsilon_spent(reports)
    run_config = replace(settings, rounds=settings.num_rounds).to_run_config()
    nodes = sorted({node for report in reports for node in report.cohort})
    return {
        "format": FORMAT,
        "settings": {key: value for key, value in run_config.items() if key not in LOCAL_PATHS},
        "rounds": sum(report.error is None for report in reports),
        "auc": scores[-1].auc,
        "pooled_auc": pooled.auc,
        "mean_risk": scores[-1].mean_risk,
        "prevalence": prevalence,
        "epsilon": epsilon,
        "delta": None if epsilon is None else settings.delta,
        "privacy_unit": None if epsilon is None else PRIVACY_UNIT,
        "sites": [_site(node, reports) for node in nodes],
        "history": [
            {
                "round": report.round,
                "sites_counted": len(report.counted),
                "error": report.error,
                "auc": score.auc,
                "epsilon": epsilon_spent(reports[:done]),
            }
            for done, (report, score) in enumerate(zip(reports, scores, strict=True), start=1)
        ],
    }


def _site(node: int, reports: Sequence[RoundReport]) -> dict[str, Any]:
    latest: dict[str, Any] = {}
    for report in reports:
        latest.update(report.public.get(node, {}))
    return {
        "node_id": str(node),  # 64 bits are too many for most readers of JSON numbers.
        **{name: latest.get(key) for name, key in SITE_PRIVACY_KEYS.items()},
        "bytes_up": sum(report.bytes_up.get(node, 0) for report in reports),
    }

"""Fill the template. It escapes every value, since names and notes may be a user's texts."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flower_secure.files import write_output
from flower_secure.report.findings import Columns, Curves, Line
from flower_secure.report.page import REPORT_FILE, render
from flower_secure.simulations.report.findings import caveats, findings
from flower_secure.simulations.report.guarantee import holds_against
from flower_secure.simulations.report.trust import parties
from flower_secure.simulations.report.verdict import Summary

if TYPE_CHECKING:
    from flower_secure.simulations.report.comparison import Rival
    from flower_secure.simulations.report.evidence import Evidence


def write_report(folder: Path, summary: Summary, evidence: "Evidence | None" = None) -> Path:
    """Without evidence, the report has what a coordinator knows, and says what it lacks."""
    rounds = [str(each["round"]) for each in summary["history"]]
    spent = [each["epsilon"] or 0 for each in summary["history"]]
    page = render(
        "training.html" if evidence is None else "simulation.html",
        spending=Columns("ε after each round", "ε after round", rounds, spent),
        summary=summary,
        evidence=evidence,
        verdicts=findings(summary, evidence),
        caveats=list(caveats(summary)),
        parties=parties(summary),
        holds_against=holds_against(summary),
        **({} if evidence is None else _measured(evidence)),
    )
    write_output(folder / REPORT_FILE, page)
    return folder / REPORT_FILE


def _measured(evidence: "Evidence") -> dict[str, Any]:
    from flower_secure.simulations.report.leakage.membership import FALSE_ALARM_RATES
    from flower_secure.simulations.report.quality import FALSE_POSITIVE_RATES

    comparison = evidence.comparison
    at_sites = [site.overall for site in comparison.sites]
    rivals = [each for each in (comparison.pooled, comparison.fedavg, *at_sites) if each]
    aucs = [comparison.auc, *(rival.auc for rival in rivals)]
    at_home = [site.at_home for site in comparison.sites if site.at_home]
    private = [site.private for site in comparison.sites if site.private]
    qualities = evidence.qualities.items()
    rocs = [Line(n, [0, *FALSE_POSITIVE_RATES], [0, *q.true_positive_rates]) for n, q in qualities]
    bins = [Line(name, [*each.predicted], [*each.observed]) for name, each in qualities]
    curves = partial(Curves, diagonal=True, percent=True, dashed=True)
    return {
        "roc": curves("ROC", "False positives", "True positives", rocs),
        "calibration": curves("Calibration", "Predicted", "Observed", bins, dots=True),
        "auc_scale": (min(a.low for a in aucs) - 0.005, max(a.high for a in aucs) + 0.005),
        "gain_scales": [*map(_around_zero, (at_sites, at_home, private))],
        "false_alarm_rates": FALSE_ALARM_RATES,
    }


def _around_zero(rivals: list["Rival"]) -> tuple[float, float]:
    ends = [0.0, *(end for each in rivals for end in (each.gain.low, each.gain.high))]
    return min(ends) - 0.002, max(ends) + 0.002

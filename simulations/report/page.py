"""Fill the template. It escapes every value, since names and notes may be a user's texts."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from flower_secure import __version__
from flower_secure.files import write_output
from flower_secure.simulations.app.output import REPORT_FILE
from flower_secure.simulations.overhead.units import duration, size
from flower_secure.simulations.report.findings import caveats, findings
from flower_secure.simulations.report.guarantee import holds_against
from flower_secure.simulations.report.trust import parties
from flower_secure.simulations.report.verdict import Summary

if TYPE_CHECKING:
    from flower_secure.simulations.report.comparison import Rival
    from flower_secure.simulations.report.evidence import Evidence


def write_report(folder: Path, summary: Summary, evidence: "Evidence | None" = None) -> Path:
    """Without evidence, the report has what a coordinator knows, and says what it lacks."""
    templates = Environment(
        loader=PackageLoader("flower_secure.simulations.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(duration=duration, size=size)
    page = templates.get_template("report.html").render(
        summary=summary,
        evidence=evidence,
        findings=findings(summary, evidence),
        caveats=list(caveats(summary)),
        parties=parties(summary),
        holds_against=holds_against(summary),
        version=__version__,
        **({} if evidence is None else _measured(evidence)),
    )
    write_output(folder / REPORT_FILE, page.encode(errors="replace"))
    return folder / REPORT_FILE


def _measured(evidence: "Evidence") -> dict[str, Any]:
    # A coordinator with no rows to plot need not load matplotlib.
    from flower_secure.simulations.report.charts import calibration_chart, roc_chart
    from flower_secure.simulations.report.leakage.membership import FALSE_ALARM_RATES

    comparison = evidence.comparison
    at_sites = [site.overall for site in comparison.sites]
    rivals = [each for each in (comparison.pooled, comparison.fedavg, *at_sites) if each]
    aucs = [comparison.auc, *(rival.auc for rival in rivals)]
    at_home = [site.at_home for site in comparison.sites if site.at_home]
    private = [site.private for site in comparison.sites if site.private]
    return {
        "roc": roc_chart(evidence.qualities),
        "calibration": calibration_chart(evidence.qualities),
        "auc_scale": (min(a.low for a in aucs) - 0.005, max(a.high for a in aucs) + 0.005),
        "gain_scales": [*map(_around_zero, (at_sites, at_home, private))],
        "false_alarm_rates": FALSE_ALARM_RATES,
    }


def _around_zero(rivals: list["Rival"]) -> tuple[float, float]:
    ends = [0.0, *(end for each in rivals for end in (each.gain.low, each.gain.high))]
    return min(ends) - 0.002, max(ends) + 0.002

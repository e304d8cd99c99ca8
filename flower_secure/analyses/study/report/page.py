"""Fill the templates. They escape every value, since any name may be a user's text."""

import json
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from flower_secure import __version__
from flower_secure.analyses.findings import Forest
from flower_secure.analyses.registry import COHORT
from flower_secure.analyses.study import wording
from flower_secure.analyses.study.report import plots

if TYPE_CHECKING:
    from flower_secure.analyses.study.results import StudyResult


def report_page(result: "StudyResult") -> str:
    """Write the page that may be shared."""
    study = result.study
    return _render(
        "report.html",
        result,
        guarantee=wording.guarantee(study),
        cautions=wording.cautions(study, has_declarations=result.outside is None),
        methods=wording.methods(study, result.sites, result.sums),
        cohort=result.findings.get(COHORT),
        analyses={name: found for name, found in result.findings.items() if name != COHORT},
    )


def outside_page(result: "StudyResult") -> str:
    """Write the page of what only a rehearsal knows."""
    return _render("outside.html", result, outside=result.outside, cohort_name=COHORT)


def _render(template: str, result: "StudyResult", **parts: Any) -> str:
    templates = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(forest=plots.forest, curves=plots.curves, brief=_brief)
    templates.tests["forest"] = lambda chart: isinstance(chart, Forest)
    page = templates.get_template(template)
    return page.render(result=result, study=result.study, version=__version__, **parts)


def _brief(value: object) -> str:
    return f"{value:.3f}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False)

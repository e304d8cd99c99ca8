"""What ε will do to a study, worked out from the rows at hand before anything is spent."""

from collections.abc import Sequence

import numpy as np

from flower_secure.analyses.pooled import run_pooled
from flower_secure.analyses.study.study import Study, as_findings
from flower_secure.report.findings import Findings
from flower_secure.sums.bounded.inquiry import Protection
from flower_secure.tables.table import Table

# The noise matters least where a trial costs most.
_MOST_TRIALS, _ROWS_IN_ALL_TRIALS, _SITES_IN_ALL_TRIALS = 10, 50_000, 200


def forecast(study: Study, sites: Sequence[Table]) -> tuple[list[str], dict[str, Findings]]:
    """Return a line for each thing to know, and each analysis's exact result on the pooled rows."""
    exact = as_findings(run_pooled(Study(study.plan, study.given_schema, Protection()), sites))
    rows = max(1, sum(map(len, sites)))
    count = min(_MOST_TRIALS, _ROWS_IN_ALL_TRIALS // rows, _SITES_IN_ALL_TRIALS // len(sites))
    generator = np.random.default_rng()
    trials = [as_findings(run_pooled(study, sites, generator)) for _ in range(max(1, count))]
    lines, included = [], [study.included(site) for site in sites]
    for name, analysis in study.analyses.items():
        errors = [error for trial in trials if (error := trial[name].error)]
        noised = [trial[name] for trial in trials if not trial[name].error]
        if exact[name].error:
            lines.append(f"{name}: even without noise there is no result: {exact[name].error}")
        elif noised:
            best, *judged = (analysis.judge(found, included) for found in (exact[name], *noised))
            lines += [f"{name}: {line}" for line in analysis.forecast(best, judged)]
        else:
            lines.append(f"{name}: warning: expect no result, or one no better than chance.")
        if errors:
            lines.append(f"{name}: {len(errors)} of {len(trials)} trials failed: {errors[0]}")
    return lines, exact

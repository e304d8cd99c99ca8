"""Plans and tables for the tests of studies. All rows are generated."""

import numpy as np
import tomli_w

from flower_secure.analyses import rehearse_study
from flower_secure.analyses.pooled import run_pooled
from flower_secure.analyses.study.rehearsal import load_rehearsal
from flower_secure.analyses.study.study import as_findings
from flower_secure.sums.bounded.inquiry import Sum


def write_study(folder, frame, *analyses, epsilon="exact", hospitals=3, **keys):
    """Write a plan, and the rows as one file a hospital, unless the plan divides them itself."""
    folder.mkdir(parents=True, exist_ok=True)
    named = [{"name": f"a{number}", **each} for number, each in enumerate(analyses)]
    keys = {key.replace("_", "-"): value for key, value in keys.items()}
    plan = folder / "plan.toml"
    plan.write_text(tomli_w.dumps({"format": 1, "epsilon": epsilon, **keys, "analysis": named}))
    count = 1 if {"sites", "site-column"} & keys.keys() else hospitals
    owners = frame.groupby(keys.get("patient-column", frame.index)).ngroup()
    files = [folder / f"hospital-{number}.csv" for number in range(count)]
    for number, file in enumerate(files):
        frame[owners % count == number].to_csv(file, index=False)
    return plan, files


def rehearse(folder, frame, *analyses, **keys):
    """Run the real protocol. The analyses are named a0, a1 and so on."""
    return rehearse_study(*write_study(folder, frame, *analyses, **keys))


def load(folder, frame, *analyses, **keys):
    """Return the study and its sites' tables."""
    return load_rehearsal(*write_study(folder, frame, *analyses, **keys))


def pooled(study, sites, seed=0):
    """Run with the engine's clipping and seeded noise, but no protocol."""
    return as_findings(run_pooled(study, sites, np.random.default_rng(seed)))


def asks_of(study, sites):
    """List what the coordinator asks. Under DP it is told of noise that is not there."""
    respondents, asked = [study.respondent(site) for site in sites], []
    deviation = float(study.protection.epsilon is not None)

    def add_up(asks):
        asked.extend(asks)
        totals = (sum(each.total(ask, study.shape(ask)) for each in respondents) for ask in asks)
        return [Sum(total, deviation, len(sites)) for total in totals]

    study.run(add_up)
    return asked

"""Plans and tables for the tests of studies. All rows are generated."""

from pathlib import Path

import numpy as np
import pandas as pd
import tomli_w

from flower_secure.analyses import rehearse_study
from flower_secure.analyses.pooled import run_pooled
from flower_secure.analyses.prediction.model import RiskModel
from flower_secure.analyses.study.rehearsal import load_rehearsal
from flower_secure.analyses.study.study import as_findings
from flower_secure.sums.bounded.inquiry import Sum
from flower_secure.tables.schema import Column, parse_schema

SCORE = Path(__file__).parent / "formats" / "3" / "derived.safetensors"
"""What examples/papers/rotterdam.toml made of `tumours`."""


def tumours(size, seed):
    """Give rows with the columns of gbsg."""
    rng = np.random.default_rng(seed)
    nodes, pgr = rng.geometric(0.25, size), rng.lognormal(3, 1.5, size).round()
    ends = rng.exponential(1500 * (1 + pgr) ** 0.3 / nodes**0.7), rng.uniform(0, 4000, size)
    columns = {"age": rng.integers(30, 80, size), "size": rng.integers(5, 80, size)}
    columns |= {"grade": rng.integers(1, 4, size), "hormon": rng.integers(2, size=size)}
    columns |= {"nodes": nodes, "pgr": pgr, "rfstime": np.ceil(np.minimum(*ends))}
    return pd.DataFrame(columns | {"status": np.less(*ends).astype(int)})


def write_model(path, schema, covariates=("age",), weights=(0, 1)):
    """Save a risk model over some columns of a schema's text."""
    schema, label = parse_schema(schema), Column(name="(label)", type="unused")
    schema = schema.model_copy(update={"columns": (*schema.columns, label)})
    columns = list(map(schema.column, covariates))
    model = RiskModel.of(schema, label, columns, False, np.array(weights, float))
    path.write_bytes(model.to_bytes())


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

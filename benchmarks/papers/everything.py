"""An exact plan with every feature, on 100,000 generated rows, beside the pooled fits."""

import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
import tomli_w
from lifelines import CoxPHFitter
from scipy.special import expit
from statsmodels.duration.survfunc import CumIncidenceRight
from statsmodels.imputation import mice
from statsmodels.miscmodels.ordinal_model import OrderedModel

from benchmarks.figures import Sheet
from flower_secure.analyses import rehearse_study

ROWS, SITES = 100_000, 10
PLAIN = ["arm", "sex", "age"]
CURVED = ["arm", "sex", {"product": ["arm", "sex"]}, {"spline": "age", "knots": [40, 55, 70, 85]}]
ODDS = {"kind": "regression", "outcome": "died", "covariates": PLAIN}
TIMES = {"kind": "survival", "time": "days", "event": "ended", "horizon": 900, "by": "arm"}
TIMES |= {"positive": ["relapse"], "competing": ["death"], "covariates": PLAIN, "at": [365]}
WEIGHTS = {"treatment": "arm", "covariates": ["sex", "age"]}
ANALYSES = {
    "curved": ODDS | {"covariates": CURVED, "include": {"age": ">=30"}},
    "subgroups": ODDS | {"subgroups": {"of": "arm", "by": ["sex", "band"]}},
    "weighted": ODDS | {"covariates": ["arm"], "weights": WEIGHTS},
    "ordinal": ODDS | {"family": "ordinal", "outcome": "grade"},
    "counts": ODDS | {"family": "negative-binomial", "outcome": "visits"},
    "clustered": ODDS | {"cluster": "site"},
    "random": ODDS | {"covariates": [*PLAIN, "crp"], "site-effects": "random", "missing": "impute"},
    "times": TIMES | {"strata": ["band"]},
}


def cohort() -> pd.DataFrame:
    rng = np.random.default_rng(0)
    site, age = rng.integers(0, SITES, ROWS), rng.normal(62, 12, ROWS).round()
    sex, crp = rng.integers(0, 2, ROWS), rng.normal(size=ROWS).round(2)
    arm = 1 * (rng.random(ROWS) < expit(0.03 * (age - 62)))
    risk = 0.03 * (age - 62) + 0.3 * sex - 0.4 * arm + 0.2 * crp + rng.normal(0, 0.3, SITES)[site]
    ends = rng.exponential(900, (3, ROWS)) / [np.exp(risk), np.ones(ROWS), np.ones(ROWS)]
    return pd.DataFrame(
        {"site": site, "age": age, "sex": sex, "arm": arm, "days": np.ceil(ends.min(axis=0))}
        | {"crp": np.where(rng.random(ROWS) < 0.1, np.nan, crp)}
        | {"ended": np.array(["relapse", "death", "censored"])[ends.argmin(axis=0)]}
        | {"died": 1 * (rng.logistic(size=ROWS) < risk - 1)}
        | {"grade": np.digitize(risk + rng.logistic(size=ROWS), [-1, 0, 1])}
        | {"visits": rng.poisson(rng.gamma(2, np.exp(risk)))}
    )


def pooled_fits(path: Path) -> None:
    """Fit the same, but with no crude estimates, and with a plain model for the random one."""
    frame = pd.read_csv(path).assign(band=lambda rows: np.digitize(rows.age, [50, 65]))
    formula = "died ~ arm + sex + age"
    smf.logit("died ~ arm * sex + cr(age, df=3, constraints='center')", frame).fit(disp=0)
    for product in ("", " + arm:sex", " + arm * C(band)"):
        smf.logit(formula + product, frame).fit(disp=0)
    chances = smf.logit("arm ~ sex + age", frame).fit(disp=0).predict()
    weights = 1 / np.where(frame.arm, chances, 1 - chances)
    smf.glm("died ~ arm", frame, family=sm.families.Binomial(), var_weights=weights).fit()
    OrderedModel(frame.grade, frame[PLAIN], distr="logit").fit(method="bfgs", disp=0)
    smf.negativebinomial("visits ~ arm + sex + age", frame).fit(disp=0)
    smf.logit(formula, frame).fit(disp=0, cov_type="cluster", cov_kwds={"groups": frame.site})
    gaps = mice.MICEData(frame[[*PLAIN, "crp", "died"]])
    mice.MICE(f"{formula} + crp", sm.Logit, gaps, 0, fit_kwds={"disp": 0}).fit(5, 20)
    causes = frame.ended.map({"censored": 0, "relapse": 1, "death": 2}) * (frame.days <= 900)
    for arm in (0, 1):
        CumIncidenceRight(frame.days[frame.arm == arm], causes[frame.arm == arm])
    rows = frame[[*PLAIN, "band", "days"]].assign(relapsed=causes == 1)
    CoxPHFitter(strata="band").fit(rows, "days", "relapsed")


def compare(sheet: Sheet) -> None:
    plan = {"format": 1, "epsilon": "exact", "site-column": "site"}
    plan |= {"derive": {"band": {"cut": "age", "at": [50, 65]}}}
    plan |= {"analysis": [{"name": name, **keys} for name, keys in ANALYSES.items()]}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        cohort().to_csv(data := Path(folder, "rows.csv"), index=False)
        (path := Path(folder, "plan.toml")).write_text(tomli_w.dumps(plan))
        times = [time.process_time()]
        result = rehearse_study(path, [data])
        times.append(time.process_time())
        pooled_fits(data)
        ours, theirs = np.diff([*times, time.process_time()])
    if result.errors:
        raise SystemExit(str(result.errors))
    sheet.add("Every feature: sums", result.sums, "", at_most=60)
    sheet.add("Every feature: CPU time of the rehearsal", ours, "s")
    sheet.add("Every feature: against the pooled fits", ours / theirs, "×", at_most=5)

"""The eICU demo with random hospital effects and imputation, beside fits of the pooled rows.

Give the folder of eicu_patient.csv.gz and eicu_apache.csv.gz as the argument, or as EICU_FOLDER.
The logistic mixed models need `Rscript` with lme4.
"""

import io
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
import tomli_w
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer
from sklearn.linear_model import BayesianRidge
from statsmodels.imputation.mice import MICEData

from benchmarks.figures import ROOT, Sheet
from flower_secure.analyses.pooled import run_pooled
from flower_secure.analyses.study.rehearsal import load_rehearsal

PLAN = ROOT / "examples" / "papers" / "eicu.toml"
TERMS = ["vent", "age", "heartrate", "temperature", "log_bun"]
FORMULA = f"died ~ {' + '.join(TERMS)}"
IMPUTATIONS = 100
_LME4 = f"""
suppressMessages(library(lme4))
rows <- read.csv(file("stdin"))
control <- glmerControl("bobyqa", tolPwrss = 1e-13, optCtrl = list(rhobeg = 0.02, rhoend = %s))
start <- NULL
for (one in split(rows, rows$copy)) {{
  fit <- glmer({FORMULA} + (1 | hospitalid), one, binomial, control, start, nAGQ = %d)
  start <- getME(fit, c("theta", "fixef"))
  cat(fixef(fit)[-1], sqrt(diag(vcov(fit)))[-1], start$theta, "\\n")
}}
"""


def stays(folder: Path) -> pd.DataFrame:
    """Give each patient's first stay. Ages over 89 are 90, and −1 means not measured."""
    ages = pd.read_csv(folder / "eicu_patient.csv.gz", usecols=["patientunitstayid", "age"])
    rows = pd.read_csv(folder / "eicu_apache.csv.gz", na_values=[-1]).merge(ages)
    rows = rows.sort_values("patientunitstayid").drop_duplicates("uniquepid")
    rows["age"] = pd.to_numeric(rows.age.replace("> 89", "90"))
    rows["died"] = rows.hospitaldischargestatus.map({"Alive": 0, "Expired": 1})
    return rows[["hospitalid", "died", *TERMS[:-1], "bun"]].dropna(subset="died")


def ours(rows: pd.DataFrame, **keys: Any) -> tuple[Any, Any, dict[str, Any]]:
    """Run the paper's plan with other keys. Give the estimates, their errors and all its data."""
    plan = tomllib.loads(PLAN.read_text())
    (analysis,) = plan["analysis"]
    keys = analysis | {"missing": None, "imputations": None, "per": None} | keys
    plan["analysis"] = [{key: value for key, value in keys.items() if value is not None}]
    with tempfile.TemporaryDirectory() as folder:
        path, file = Path(folder, "plan.toml"), Path(folder, "stays.csv")
        path.write_text(tomli_w.dumps(plan))
        rows.to_csv(file, index=False)
        data = run_pooled(*load_rehearsal(path, [file]))["death"].data
    terms = pd.DataFrame(data["terms"][1:])
    return terms.estimate.to_numpy(), terms.se.to_numpy(), data


def lme4(tables: Sequence[pd.DataFrame], nodes: int, precision: float) -> tuple[Any, Any, Any]:
    """Give each table's estimates, errors and spread. lme4 needs standardised terms."""
    rows = pd.concat([table.assign(copy=at) for at, table in enumerate(tables)])
    scales = rows[TERMS].std()
    rows[TERMS] = (rows[TERMS] - rows[TERMS].mean()) / scales
    script = "options(digits = 15)" + _LME4 % (precision, nodes)
    printed = subprocess.check_output(["Rscript", "-e", script], input=rows.to_csv(), text=True)
    estimates, errors, spreads = np.split(np.loadtxt(io.StringIO(printed), ndmin=2), [5, 10], 1)
    return estimates / scales.to_numpy(), errors / scales.to_numpy(), spreads


def rubin(estimates: Any, errors: Any) -> tuple[Any, Any]:
    """Pool the imputations' fits."""
    between = (1 + 1 / len(estimates)) * np.var(estimates, axis=0, ddof=1)
    return np.mean(estimates, axis=0), np.sqrt(np.square(errors).mean(axis=0) + between)


def same_draws(sheet: Sheet, rows: pd.DataFrame, pooled: pd.DataFrame) -> None:
    """Compare without site effects, where scikit-learn has the same models to draw from.

    statsmodels' MICE copies values from similar rows instead, which sums cannot do.
    """
    columns, fits = pooled.drop(columns="hospitalid"), []
    # By default it shrinks the coefficients of columns with small units, such as the outcome.
    unshrunk = BayesianRidge(lambda_2=1e6)
    for seed in range(2 * IMPUTATIONS):
        imputer = IterativeImputer(unshrunk, sample_posterior=True, max_iter=5, random_state=seed)
        imputer.set_params(skip_complete=True).set_output(transform="pandas")
        fits.append(smf.logit(FORMULA, imputer.fit_transform(columns)).fit(disp=0))
    estimates, errors = rubin([fit.params[1:] for fit in fits], [fit.bse[1:] for fit in fits])
    keys = {"missing": "impute", "imputations": 2 * IMPUTATIONS, "site-effects": None}
    apart = (
        np.abs(ours(rows.assign(hospitalid=rows.hospitalid % 3), **keys)[0] - estimates) / errors
    )
    sheet.add("eICU, imputed alone, from scikit-learn", apart.max(), "errors", at_most=0.1)


def compare(sheet: Sheet, folder: str | None = None) -> None:
    """Add how far each fit is from its peer's."""
    if not (folder := folder or os.environ.get("EICU_FOLDER")):
        print("The eICU demo is skipped: set EICU_FOLDER to its folder.")
        return
    rows = stays(Path(folder))
    pooled = rows.assign(log_bun=np.log(rows.bun)).drop(columns="bun").reset_index(drop=True)
    complete = pooled.dropna()

    def gap(name: str, found: Any, expected: Any) -> None:
        sheet.add(f"eICU, {name}", np.abs(np.subtract(found, expected)).max(), at_most=1e-6)

    groups = {"cov_type": "cluster", "cov_kwds": {"groups": complete.hospitalid}}
    peer = smf.logit(FORMULA, complete).fit(disp=0, tol=1e-11, **groups)
    found = ours(rows, cluster="site", **{"site-effects": None})
    gap("clustered, from statsmodels", found[:2], [peer.params[1:], peer.bse[1:]])
    others = [term for term in TERMS if term != "temperature"]
    model = smf.mixedlm(f"temperature ~ {' + '.join(others)}", complete, groups="hospitalid")
    peer = model.fit(reml=False, gtol=1e-10)
    found = ours(rows, family="linear", outcome="temperature", covariates=others)
    gap("linear mixed, from statsmodels", found[:2], [peer.fe_params[1:], peer.bse_fe[1:]])
    same_draws(sheet, rows, pooled)
    if not shutil.which("Rscript"):
        print("The eICU demo's logistic mixed models are skipped: they need Rscript with lme4.")
        return
    (estimates,), (errors,), ((spread,),) = lme4([complete], 25, 1e-10)
    found = ours(rows)
    gap("logistic mixed, estimates from lme4", found[0], estimates)
    gap("logistic mixed, errors from lme4", found[1], errors)
    gap("logistic mixed, spread from lme4", found[2]["sites"]["spread"]["estimate"], spread)

    np.random.seed(0)  # It is the only way to seed statsmodels' imputation.
    chain = MICEData(pooled.drop(columns="hospitalid"))
    chain.update_all(10)
    tables = [chain.next_sample().assign(hospitalid=pooled.hospitalid) for _ in range(IMPUTATIONS)]
    estimates, errors, spreads = lme4(tables, 5, 1e-4)
    estimates, errors = rubin(estimates, errors)
    found = ours(rows, missing="impute", imputations=IMPUTATIONS)
    for term, apart in zip(TERMS, np.abs(found[0] - estimates) / errors, strict=True):
        sheet.add(f"eICU, imputed, {term} from MICE and lme4", apart, "errors", at_most=0.1)
    sheet.add("eICU, imputed, errors from theirs", 100 * np.abs(found[1] / errors - 1).max(), "%")
    sheet.add("eICU, imputed, odds ratio of ventilation", np.exp(found[0][0]))
    sheet.add("eICU, imputed, spread", found[2]["sites"]["spread"]["estimate"])
    sheet.add("eICU, imputed, spread by MICE and lme4", spreads.mean())


if __name__ == "__main__":
    compare(figures := Sheet("hospitals"), *sys.argv[1:2])
    figures.finish()

"""Exact regressions through the real protocol, beside statsmodels on the pooled rows.

It fits generated rows, and Heart Disease and Diabetes-130 (both UCI, CC BY 4.0) if their files are
in the folder that is given. They are not in this repository.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import statsmodels.api as sm
import tomli_w

from benchmarks.figures import Sheet
from benchmarks.regression_studies import SITES, repeated, strong
from flower_secure.analyses import rehearse_study

HEART = "age sex cp trestbps chol fbs restecg thalach exang oldpeak slope ca thal num"


def compare(sheet: Sheet, name: str, rows: pd.DataFrame, family: str, **keys: Any) -> None:
    """The rows have `y`, `site` and `patient`, perhaps `years`, and otherwise covariates."""
    covariates = [column for column in rows if column not in ("y", "site", "patient", "years")]
    analysis = {"name": "fit", "kind": "regression", "family": family, "outcome": "y"}
    analysis |= {"covariates": covariates, **keys}
    plan = {"format": 1, "epsilon": "exact", "site-column": "site", "patient-column": "patient"}
    plan["min-cell"] = 1  # This measures the fit, before any rounding that hides a small count.
    with tempfile.TemporaryDirectory() as folder:
        file, table = Path(folder, "plan.toml"), Path(folder, "rows.csv")
        file.write_text(tomli_w.dumps(plan | {"analysis": [analysis]}), encoding="utf-8")
        rows.to_csv(table, index=False)
        result = rehearse_study(file, [table])
    if error := result.findings["fit"].error:
        raise SystemExit(f"{name}: {error}")
    ours = pd.DataFrame(result.findings["fit"].data["terms"]).set_index("term")
    theirs = pooled_fit(rows.dropna(), family, list(ours.index))
    gaps = [ours["estimate"] - theirs.params[ours.index], ours["se"] - theirs.bse[ours.index]]
    sheet.add(f"{name}: largest difference", np.abs(gaps).max(), at_most=1e-6)
    sheet.add(f"{name}: sums", result.sums, at_most=10)


def pooled_fit(rows: pd.DataFrame, family: str, names: list[str]) -> Any:
    """Fit the named terms, with an intercept for each site if they have none."""
    rows = rows.assign(**{"(intercept)": 1.0})
    terms = pd.get_dummies(rows["site"], dtype=float).iloc[
        :, : 0 if "(intercept)" in names else None
    ]
    for name in names:
        column, _, level = name.partition(": ")
        values = rows[column]
        terms[name] = 1.0 * (values == values.dtype.type(level)) if level else values
    errors = {}
    if rows["patient"].duplicated().any():
        errors = {"cov_type": "cluster", "cov_kwds": {"groups": rows["patient"]}}
    if family == "logistic":
        return sm.Logit(rows["y"], terms).fit(disp=0, tol=1e-11, **errors)
    if family == "linear":
        return sm.OLS(rows["y"], terms).fit(**errors)
    model = sm.GLM(rows["y"], terms, sm.families.Poisson(), exposure=rows.get("years"))
    return model.fit(tol=1e-11, tol_criterion="params", **errors)


def heart(sheet: Sheet, folder: Path) -> None:
    parts = [
        pd.read_csv(file, names=HEART.split(), na_values="?").assign(site=file.suffixes[0][1:])
        for file in sorted(folder.glob("processed.*.data"))
    ]
    table = pd.concat(parts, ignore_index=True).reset_index(names="patient")
    table["trestbps"] = table["trestbps"].replace(0, np.nan)
    rows = table[["site", "patient", "age", "sex", "cp", "trestbps", "exang", "oldpeak"]]
    disease = rows.assign(y=1 * (table["num"] > 0))
    compare(sheet, "Heart, logistic", disease, "logistic")
    compare(sheet, "Heart, logistic, site effects", disease, "logistic", **{"site-effects": True})
    compare(sheet, "Heart, linear", rows.assign(y=table["thalach"]), "linear")


def diabetes(sheet: Sheet, file: Path) -> None:
    table = pd.read_csv(file, keep_default_na=False, na_values="?", low_memory=False)
    rows = table[["age", "race", "insulin", "num_medications", "number_emergency"]]
    rows = rows.assign(patient=table["patient_nbr"], site=table["patient_nbr"] % SITES)
    readmitted = 1 * (table["readmitted"] == "<30")
    compare(sheet, "Diabetes-130, logistic", rows.assign(y=readmitted), "logistic")
    procedures = rows.assign(y=table["num_procedures"], years=table["time_in_hospital"])
    compare(sheet, "Diabetes-130, Poisson", procedures, "poisson", exposure="years")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", help="has the real data, if you have them")
    folder, sheet = parser.parse_args().folder, Sheet("regression_exact")
    for design in (strong, repeated):
        for family in ("logistic", "linear", "poisson"):
            generated = design(family, np.random.default_rng(0), 2000)
            rows = generated.rows.assign(site=generated.rows["patient"] % SITES)
            compare(sheet, f"{design.__name__}, {family}", rows, family, **generated.keys)
    if folder:
        heart(sheet, folder)
        diabetes(sheet, folder / "diabetic_data.csv.gz")
    sheet.finish()


if __name__ == "__main__":
    main()

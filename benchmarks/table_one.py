"""A study's Table 1 against pandas on the pooled rows, and how often its margins hold under DP.

Exact tables go through the real protocol, and noised ones have the engine's clipping and seeded
noise. NHANES is shipped. The UCI data sets "Heart Disease" (Janosi, Steinbrunn, Pfisterer and
Detrano) and "Diabetes 130-US Hospitals" (Clore, Cios, DeShazo and Strack), both CC BY 4.0, are not.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import tomli_w

from benchmarks.figures import ROOT, Sheet
from flower_secure.analyses import rehearse_study
from flower_secure.analyses.describe.analysis import compare_figures
from flower_secure.analyses.pooled import run_pooled
from flower_secure.analyses.study.rehearsal import load_rehearsal

HEART_COLUMNS = "age sex cp trestbps chol fbs restecg thalach exang oldpeak slope ca thal num"
DRAWS = 20


def measure(sheet: Sheet, name: str, frame: pd.DataFrame, by: str, ids: str | None = None) -> None:
    """Describe every readable column by this one, at five sites, with a drafted schema."""
    keys = {"format": 1, "sites": 5, "analysis": [{"name": "t", "kind": "describe", "by": by}]}
    keys |= {"patient-column": ids} if ids else {}
    with tempfile.TemporaryDirectory() as folder:
        plan, data = Path(folder, "plan.toml"), Path(folder, "rows.csv")
        frame.to_csv(data, index=False)
        plan.write_text(tomli_w.dumps({"epsilon": "exact", **keys}))
        result = rehearse_study(plan, [data])
        plan.write_text(tomli_w.dumps({"epsilon": 1.0, **keys}))
        study, sites = load_rehearsal(plan, [data])
    exact, rows = result.analyses["t"], frame.drop_duplicates(ids) if ids else frame
    groups = [(rows[rows[by].astype(str) == k], group) for k, group in exact["groups"].items()]
    moments, quartiles = [], []
    for members, group in [(rows, exact), *groups]:
        for column, found in group["columns"].items():
            if found.get("mean") is not None:
                values, (low, high) = members[column], study.schema.column(column).bounds
                moments += [found["mean"] / values.mean() - 1, found["sd"] / values.std() - 1]
                given = [found["q1"], found["median"], found["q3"]]
                quartiles += list((values.quantile([0.25, 0.5, 0.75]) - given) / (high - low))
    name = f"{name} ({len(rows):,} patients, {len(exact['columns'])} columns)"
    sheet.add(f"{name}: exact sums", result.sums)
    sheet.add(f"{name}: relative error of means and SDs", np.abs(moments).max(), at_most=1e-6)
    sheet.add(f"{name}: error of quartiles, in ranges", np.abs(quartiles).max(), at_most=1e-3)

    # Under DP the figures are those of the values within their ranges.
    twin = type(study)(study.plan, study.given_schema, result.study.protection)
    clipped = run_pooled(twin, [site.within_ranges() for site in sites])["t"].data
    noise = np.random.default_rng(0)
    trials = [run_pooled(study, sites, noise)["t"].data for _ in range(DRAWS)]
    figures = pd.DataFrame([each for trial in trials for each in compare_figures(clipped, trial)])
    printed = figures.dropna(subset="noised")
    errors = (printed.noised - printed.exact).abs()
    sheet.add(f"{name}, ε = 1: figures printed", 100 * len(printed) / len(figures), "%")
    points = errors[printed.name == "percent"].quantile(0.95)
    sheet.add(f"{name}, ε = 1: 19 in 20 percentages within", points, "points")
    for kind, share in (errors <= printed.margin).groupby(printed.name).mean().items():
        sheet.add(f"{name}, ε = 1: {kind} within its margin", 100 * share, "%", at_least=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--heart", type=Path, nargs="+", help="the files processed.*.data")
    parser.add_argument("--diabetes", type=Path, help="diabetic_data.csv, which may be gzipped")
    options, sheet = parser.parse_args(), Sheet("table_one")
    measure(sheet, "NHANES", pd.read_csv(ROOT / "simulations/data/nhanes.csv"), "diabetes")
    if options.heart:
        names = HEART_COLUMNS.split()
        heart = pd.concat(pd.read_csv(file, names=names, na_values="?") for file in options.heart)
        heart = heart.assign(num=heart.num.clip(upper=1)).replace(
            {"chol": 0, "trestbps": 0}, np.nan
        )
        measure(sheet, "Heart", heart, "num")
    if options.diabetes:
        visits = pd.read_csv(options.diabetes, keep_default_na=False, low_memory=False)
        measure(sheet, "Diabetes-130", visits, "readmitted", "patient_nbr")
    sheet.finish()


if __name__ == "__main__":
    main()

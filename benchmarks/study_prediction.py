"""A study's risk model under DP, beside pooled logistic regression and a site alone.

Each draw has another split and other noise, with the clipping of the engine and the default noise.
AUCs are the true ones on the held-out patients. The pooled model and the site with a fifth of the
training rows are scikit-learn's, with its default penalty and the same terms of a drafted schema.

NHANES is in this repository. Heart Disease (doi:10.24432/C52P4X) and Diabetes-130
(doi:10.24432/C5230J) are from the UCI Machine Learning Repository, and are measured if given.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd
import tomli_w
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from benchmarks.figures import ROOT
from flower_secure.analyses.analysis import HELD_OUT
from flower_secure.analyses.pooled import run_pooled
from flower_secure.analyses.prediction.analysis import Prediction
from flower_secure.analyses.prediction.report import weights_in
from flower_secure.analyses.study.rehearsal import load_rehearsal
from flower_secure.tables.lots import draw_lots

HEART_COLUMNS = "age sex cp trestbps chol fbs restecg thalach exang oldpeak slope ca thal num"
DEATH_OR_HOSPICE = (11, 13, 14, 19, 20, 21)


@dataclass(frozen=True)
class Case:
    """A table, and by ε the most AUC that may be lost. A noisy one repeats its draws."""

    name: str
    frame: pd.DataFrame
    outcome: str
    positive: str
    targets: dict[float, float | None]
    repeats: int = 1


def cases(heart: Path | None, diabetes: Path | None) -> Iterator[Case]:
    nhanes = pd.read_csv(ROOT / "simulations/data/nhanes.csv")
    yield Case("NHANES", nhanes, "diabetes", "1", {1.0: 0.004, 0.5: 0.008}, repeats=10)
    if heart:
        frame = pd.concat(
            pd.read_csv(file, names=HEART_COLUMNS.split(), na_values="?").assign(site=file.stem)
            for file in sorted(heart.glob("processed.*.data"))
        )
        frame["chol"] = frame["chol"].replace(0, np.nan)
        yield Case("Heart", frame, "num", ">0", {1.0: 0.015}, repeats=5)
    if diabetes:
        frame = pd.read_csv(diabetes, keep_default_na=False).sort_values("encounter_id")
        frame = frame.drop_duplicates("patient_nbr").drop(columns=["encounter_id", "patient_nbr"])
        frame = frame[~frame["discharge_disposition_id"].isin(DEATH_OR_HOSPICE)]
        yield Case("Diabetes-130", frame, "readmitted", "<30", {1.0: 0.015})


def measure(case: Case, epsilon: float, draws: int, curves: bool = False) -> pd.DataFrame:
    """Return a row of figures for each draw."""
    keys = {"outcome": case.outcome, "positive": [case.positive], "curves": curves}
    division = {"site-column": "site"} if "site" in case.frame else {"sites": 5}
    plan = {"format": 1, "epsilon": epsilon, "patient-column": "mrn", **division}
    with tempfile.TemporaryDirectory() as folder:
        path, data = Path(folder, "plan.toml"), Path(folder, "rows.csv")
        planned = {"name": "risk", "kind": "prediction", **keys}
        path.write_text(tomli_w.dumps(plan | {"analysis": [planned]}))
        case.frame.assign(mrn=range(len(case.frame))).to_csv(data, index=False)
        study, tables = load_rehearsal(path, [data])
    analysis, figures = cast(Prediction, study.analyses["risk"]), []
    for draw in range(draws):
        # Other ids give another split.
        sites = [
            replace(table, patients=table.patients + np.uint64(draw << 32)) for table in tables
        ]
        found = run_pooled(study, sites, np.random.default_rng(draw))["risk"]
        rows = [analysis.examples(site, found) for site in sites]
        x, y = np.vstack([each.matrix for each in rows]), np.hstack([each.outcome for each in rows])
        lots = np.hstack([draw_lots(site, HELD_OUT) for site in sites])
        held, test = lots < 0.25, x[lots < 0.25]
        scores = {"study": test @ weights_in(found)}
        for name, training in (("pooled", ~held), ("alone", lots >= 0.85)):
            model = LogisticRegression(solver="newton-cholesky").fit(x[training], y[training])
            scores[name] = model.decision_function(test)
        aucs = {name: roc_auc_score(y[held], each) for name, each in scores.items()}
        reported = {key: found.data[key] for key in ("auc", "auc_low", "auc_high")}
        figures.append(aucs | reported | {"slope": found.data["calibration_slope"]})
    return pd.DataFrame(figures, dtype=float)


def report(case: Case, epsilon: float, figures: pd.DataFrame) -> bool:
    """Print the means, and tell whether the targets are met."""
    mean, target = figures.mean(), case.targets[epsilon]
    gaps = figures["pooled"] - figures["study"]
    is_met = (target is None or gaps.mean() <= target) and (
        epsilon < 1 or mean["study"] > mean["alone"]
    )
    covered = figures["study"].between(figures["auc_low"], figures["auc_high"]).sum()
    print(
        f"{case.name}, ε = {epsilon:g}, {len(figures)} draws: AUC {mean['study']:.4f}, pooled "
        f"{mean['pooled']:.4f}, a fifth alone {mean['alone']:.4f}. Lost {gaps.mean():.4f} ± "
        f"{gaps.sem():.4f}, of {target} allowed: {'met' if is_met else 'MISSED'}.\n"
        f"  Reported: AUC {mean['auc']:.4f}, an interval {mean['auc_high'] - mean['auc_low']:.3f} "
        f"wide that held the true one {covered} times, calibration slope {mean['slope']:.2f}.",
        flush=True,
    )
    return bool(is_met)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--heart", type=Path, help="the folder of the four processed.*.data files")
    parser.add_argument("--diabetes", type=Path, help="diabetic_data.csv, which may be gzipped")
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--curves", action="store_true")
    options = parser.parse_args()
    met = [
        report(case, epsilon, measure(case, epsilon, options.draws * case.repeats, options.curves))
        for case in cases(options.heart, options.diabetes)
        for epsilon in case.targets
    ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()

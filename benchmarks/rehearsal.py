"""A study's rehearsal on generated patients, beside pandas and the same fits on the pooled rows.

Each side is a whole process, imports included.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.figures import Sheet, median_ratio

TURNS = 3
COVARIATES = ["age", "bmi", "pressure", "sex", "arm"]
PLAN = f"""
format = 1
site-column = "hospital"
patient-column = "mrn"
epsilon = EPSILON

[[analysis]]
name = "table-1"
kind = "describe"
by = "arm"

[[analysis]]
name = "odds"
kind = "regression"
family = "logistic"
outcome = "died"
positive = ["yes"]
covariates = {COVARIATES}

[[analysis]]
name = "time-to-death"
kind = "survival"
time = "days"
event = "died"
positive = ["yes"]
horizon = 3650
by = "arm"
covariates = {COVARIATES}

[[analysis]]
name = "risk"
kind = "prediction"
outcome = "died"
positive = ["yes"]
"""
POOLED = f"""
import sys
import pandas as pd
import statsmodels.api as sm
from lifelines import CoxPHFitter, KaplanMeierFitter
from lifelines.statistics import multivariate_logrank_test
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

rows = pd.read_csv(sys.argv[1])
rows.groupby("arm")[["age", "bmi", "pressure", "days"]].describe()
[pd.crosstab(rows[name], rows.arm) for name in ("sex", "died")]
x = pd.get_dummies(rows[{COVARIATES}], drop_first=True, dtype=float)
died = (rows.died == "yes").astype(int)
sm.Logit(died, sm.add_constant(x)).fit(disp=0)
[KaplanMeierFitter().fit(rows.days[at], died[at]) for at in rows.groupby("arm").groups.values()]
multivariate_logrank_test(rows.days, rows.arm, died)
CoxPHFitter().fit(x.assign(days=rows.days, died=died), "days", "died")
x, held = (x - x.mean()) / x.std(), rows.mrn % 4 == 0
model = LogisticRegression().fit(x[~held], died[~held])
roc_auc_score(died[held], model.decision_function(x[held]))
"""


def generate(path: Path, rows: int, sites: int) -> Path:
    rng = np.random.default_rng(rows)
    age, bmi = rng.normal(60, 14, rows).round(), rng.normal(27, 5, rows).round(1)
    sex, arm = rng.choice(["f", "m"], rows), rng.choice(["A", "B"], rows)
    risk = 0.04 * (age - 60) + 0.02 * (bmi - 27) + 0.3 * (sex == "m") - 0.3 * (arm == "B")
    death, seen = rng.exponential(8000 * np.exp(-risk)), rng.uniform(300, 3600, rows)
    columns = {
        "mrn": np.arange(rows),
        "hospital": rng.integers(sites, size=rows),
        "age": age,
        "bmi": bmi,
        "pressure": rng.normal(130, 18, rows).round(),
        "sex": sex,
        "arm": arm,
        "days": np.ceil(np.minimum(death, seen)),
        "died": np.where(death < seen, "yes", "no"),
    }
    pd.DataFrame(columns).to_csv(path, index=False)
    return path


def measure(*words: str | Path) -> tuple[float, float]:
    """Return a Python process's seconds, and its peak memory in MiB."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *words], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{words} failed")
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def rehearse(data: Path, epsilon: str) -> tuple[float, float]:
    (plan := data.with_name("plan.toml")).write_text(PLAN.replace("EPSILON", epsilon))
    command = "from flower_secure.cli.main import main; main()"
    return measure("-c", command, "study", plan, "--data", data, "--out", data.with_name("out"))


def main() -> None:
    sheet = Sheet("rehearsal")
    with tempfile.TemporaryDirectory() as name:
        usual, large = (generate(Path(name, f"{n}.csv"), n, 5) for n in (10**5, 10**6))
        kinds = {"exact": '"exact"', "ε = 1": "1.0"}
        turns = [
            {"pooled": measure("-c", POOLED, usual)}
            | {kind: rehearse(usual, epsilon) for kind, epsilon in kinds.items()}
            for _ in range(TURNS)
        ]
        pooled = [turn["pooled"][0] for turn in turns]
        sheet.add("100,000 rows: pandas and the pooled fits", statistics.median(pooled), "s")
        for kind, epsilon in kinds.items():
            seconds, peaks = zip(*(turn[kind] for turn in turns), strict=True)
            sheet.add(f"100,000 rows, {kind}: a rehearsal", statistics.median(seconds), "s")
            sheet.add(
                f"{kind}: over the pooled fits", median_ratio(seconds, pooled), "×", at_most=3
            )
            longer, larger = rehearse(large, epsilon)
            growth = longer / statistics.median(seconds), larger / statistics.median(peaks)
            sheet.add(f"{kind}: time at a million rows", growth[0], "×", at_most=11)
            sheet.add(f"{kind}: memory at a million rows", growth[1], "×", at_most=11)
        many = generate(Path(name, "many.csv"), 10**5, 500)
        sheet.add("100,000 rows at 500 sites, ε = 1", rehearse(many, "1.0")[0], "s")
    sheet.finish(turns=turns)


if __name__ == "__main__":
    main()

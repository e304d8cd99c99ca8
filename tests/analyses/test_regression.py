"""Exact regressions against statsmodels. All rows are generated."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import tomli_w
from scipy.special import expit

from flower_secure.errors import Refusal, SettingError
from flower_secure.sums.bounded.inquiry import Ask
from tests.studies import load, pooled, rehearse

FAMILIES = ("logistic", "linear", "poisson")
COVARIATES = ["age", "dose", "arm"]


def cohort(family, seed=0, rows=400, level=-0.5, effect=0.7, arms=(0.4, 0.4, 0.2)):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": rng.normal(60, 12, rows).round(),
            "dose": rng.lognormal(0, 0.6, rows).round(1),
            "arm": rng.choice(["A", "B", "C"], rows, p=arms),
            "years": rng.uniform(0.2, 3, rows).round(2),
            "site": rng.integers(0, 3, rows),
            "mrn": np.arange(rows),
        }
    )
    eta = level + 0.03 * (frame.age - 60) - 0.2 * frame.dose + effect * (frame.arm == "B")
    frame["y"] = {
        "logistic": rng.binomial(1, expit(eta)),
        "linear": 100 + 10 * eta + rng.normal(0, 8, rows),
        "poisson": rng.poisson(frame.years * np.exp(eta)),
    }[family]
    return frame


def model(family, **keys):
    keys = {key.replace("_", "-"): value for key, value in keys.items()}
    exposure = {"exposure": "years"} if family == "poisson" else {}
    plain = {"kind": "regression", "family": family, "outcome": "y", "covariates": COVARIATES}
    return plain | exposure | keys


def fit(folder, frame, analysis, **keys):
    return pooled(*load(folder, frame, analysis, site_column="site", **keys))["a0"]


def oracle(frame, family, by_site=False, clustered=None, reference="A"):
    frame = frame.dropna()
    arms = pd.get_dummies(frame.arm, dtype=float).drop(columns=reference).add_prefix("arm: ")
    ones = pd.DataFrame({"(intercept)": 1.0}, frame.index)
    first = pd.get_dummies(frame.site, prefix="site", dtype=float) if by_site else ones
    terms = pd.concat([first, frame[["age", "dose"]], arms], axis=1)
    clustered = family == "poisson" if clustered is None else clustered
    errors = {"cov_type": "cluster", "cov_kwds": {"groups": frame.mrn}} if clustered else {}
    if family == "linear":
        return sm.OLS(frame.y, terms).fit(**errors)
    if family == "logistic":
        with np.errstate(over="ignore", divide="ignore"):
            return sm.Logit(frame.y, terms).fit(disp=0, maxiter=100, tol=1e-11, **errors)
    poisson = sm.GLM(frame.y, terms, sm.families.Poisson(), exposure=frame.years)
    return poisson.fit(tol=1e-11, tol_criterion="params", **errors)


def assert_matches(findings, expected):
    assert findings.error is None
    ours = pd.DataFrame(findings.data["terms"]).set_index("term")
    names = [name for name in expected.params.index if not name.startswith("site_")]
    assert list(ours.index) == names
    errors = expected.bse[names]
    bounds = expected.conf_int().loc[names]
    theirs = {"estimate": expected.params, "se": errors, "low": bounds[0], "high": bounds[1]}
    for key, values in theirs.items():
        gaps = abs(ours[key] - values[names])
        assert (gaps < np.minimum(1e-6, 1e-5 * errors)).all(), key
    assert ours.p.to_numpy() == pytest.approx(expected.pvalues[names].to_numpy(), abs=1e-6)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_real_protocol_gives_the_pooled_fit_in_ten_sums(tmp_path, family):
    frame = cohort(family)
    frame.loc[:19, "dose"] = np.nan
    result = rehearse(tmp_path, frame, model(family, reference={"arm": "b"}))
    findings = result.findings["a0"]
    assert_matches(findings, oracle(frame, family, reference="B"))
    assert result.sums <= 10
    assert (findings.data["n"], findings.data["left_out"]) == (380, 20)
    assert findings.excluded == [("Rows with a missing value", "20")]
    assert "arm: B" in findings.methods
    json.dumps(findings.data, allow_nan=False)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("family", FAMILIES)
def test_rare_levels_ties_tiny_sites_and_repeated_rows(tmp_path, family, seed):
    frame = cohort(family, seed, rows=700, level=0, arms=(0.57, 0.4, 0.03))
    by_site, repeated = bool(seed % 2), seed > 1
    tiny = frame.sort_values("y").index[[0, 1, -1]]
    frame.loc[tiny, "site"] = 3
    if repeated:
        frame["mrn"] = frame.site * 1000 + np.random.default_rng(seed).integers(0, 80, len(frame))
    findings = fit(tmp_path, frame, model(family, site_effects=by_site), patient_column="mrn")
    assert_matches(findings, oracle(frame, family, by_site, repeated or None))
    assert findings.data["patients"] == frame.mrn.nunique()


def test_a_rare_outcome_with_an_odds_ratio_of_twelve(tmp_path):
    frame = cohort("logistic", rows=2000, level=-4.5, effect=np.log(12), arms=(0.5, 0.1, 0.4))
    assert frame.y.mean() < 0.045
    assert_matches(fit(tmp_path, frame, model("logistic")), oracle(frame, "logistic"))


@pytest.mark.parametrize("outlier", [-1e3, 1e6])
@pytest.mark.parametrize("family", FAMILIES)
def test_outliers_are_used_as_they_are(tmp_path, family, outlier):
    frame = cohort(family)
    frame.loc[frame.y.idxmax(), "dose"] = outlier
    assert_matches(fit(tmp_path, frame, model(family)), oracle(frame, family))


@pytest.mark.parametrize(
    ("family", "spread"), [("logistic", 1e7), ("linear", 1e-4), ("linear", 1e11)]
)
def test_a_poor_schema_changes_nothing(tmp_path, family, spread):
    frame = cohort(family)
    poor = {"type": "number", "range": [-1e3, max(10 * spread, 1e3)], "spread": spread}
    columns = [{"name": name, **poor} for name in ("age", "dose", "years", "y")]
    columns += [{"name": "arm", "type": "category", "categories": ["A", "B", "C"]}]
    columns += [{"name": name, "type": "unused"} for name in ("site", "mrn")]
    (tmp_path / "schema.toml").write_text(tomli_w.dumps({"format": 1, "columns": columns}))
    analysis = model(family, **({"positive": ">0"} if family == "logistic" else {}), robust=True)
    result = rehearse(tmp_path, frame, analysis, schema="schema.toml")
    assert_matches(result.findings["a0"], oracle(frame, family, clustered=True))


@pytest.mark.parametrize(("shift", "unit"), [(0, 1e-9), (0, 1e12), (1e7, 1)])
def test_nor_do_a_column_s_units(tmp_path, shift, unit):
    frame, analysis = cohort("linear"), model("linear", robust=True)
    frame = frame.assign(age=shift + unit * frame.age, y=shift + unit * frame.y)
    age = rehearse(tmp_path, frame, analysis).analyses["a0"]["terms"][1]
    peer = oracle(cohort("linear"), "linear", clustered=True)
    assert (age["estimate"], age["se"]) == pytest.approx((peer.params.age, peer.bse.age), rel=1e-6)


@pytest.mark.parametrize("family", ["logistic", "poisson"])
def test_sites_without_rows_or_events_stop_no_site_effects(tmp_path, family):
    frame = cohort(family)
    frame.loc[:4, ["site", "y"]] = 3, 0
    frame.loc[5:9, ["site", "dose"]] = 4, np.nan
    findings = fit(tmp_path, frame, model(family, site_effects=True, robust=False))
    assert_matches(findings, oracle(frame[10:], family, by_site=True, clustered=False))


def test_a_level_that_include_rules_out_has_no_term(tmp_path):
    frame = cohort("logistic")
    findings = fit(tmp_path, frame, model("logistic"), include={"arm": ["B", "C"]})
    assert_matches(findings, oracle(frame[frame.arm != "A"], "logistic", reference="B"))


def test_a_numeric_category_is_a_linear_outcome(tmp_path):
    frame = cohort("linear")
    frame["y"] = pd.qcut(frame.y, 3, [1, 2, 5]).astype(int)
    study, sites = load(tmp_path, frame, model("linear"))
    assert study.schema.column("y").type == "category"
    assert_matches(pooled(study, sites)["a0"], oracle(frame, "linear"))


def test_poisson_errors_allow_for_overdispersion_unless_told_not_to(tmp_path):
    frame = cohort("poisson").eval("y = 4 * y")
    findings = fit(tmp_path, frame, model("poisson"))
    assert_matches(findings, oracle(frame, "poisson", clustered=True))
    assert not findings.warnings
    assert "too narrow" in fit(tmp_path, frame, model("poisson", robust=False)).warnings[0]


def test_robust_intervals_of_few_patients_hold_their_level(tmp_path):
    frame = cohort("linear", rows=15 * 3 * 200).assign(mrn=lambda rows: rows.index // 3)
    rng = np.random.default_rng(0)
    frame["age"] = rng.normal(60, 12, 3000).round().repeat(3)
    frame["y"] = rng.normal(size=3000).repeat(3) + rng.normal(size=9000)
    analysis = model("linear", covariates=["age", "dose"])
    study, sites = load(tmp_path, frame, analysis, patient_column="mrn")
    studies = ([s.take(np.arange(15 * at, 15 * at + 15)) for s in sites] for at in range(200))
    assert np.mean([pooled(study, s)["a0"].data["terms"][1]["p"] < 0.05 for s in studies]) <= 0.08


def test_a_few_missing_rows_are_not_counted_aloud(tmp_path):
    frame = cohort("linear")
    frame.loc[:2, "age"] = np.nan
    findings = fit(tmp_path, frame, model("linear"))
    assert findings.data["left_out"] is None
    assert "fewer than 10" in findings.excluded[0][1]


def where(column, rule, value):
    return lambda frame: frame.assign(**{column: frame[column].mask(frame.eval(rule), value)})


@pytest.mark.parametrize(
    ("family", "spoil", "cause"),
    [
        ("logistic", lambda f: f.assign(y=(f.age > 60) * 1), "separated by 'age'"),
        ("logistic", where("y", "arm == 'C'", 0), "separated by 'arm: C'"),
        ("logistic", where("y", "arm == 'A'", 1), "separated by 'arm: B', 'arm: C'"),
        ("poisson", where("y", "arm == 'C'", 0), "separated by 'arm: C'"),
        ("logistic", lambda f: f.eval("dose = 2 * age + 1"), "'age', 'dose' are collinear"),
        ("linear", lambda f: f.eval("dose = age / 7"), "'age', 'dose' are collinear"),
        ("linear", where("dose", "mrn > 5", np.nan), "fewer than 10 patients have all"),
        ("linear", lambda f: f.eval("y = age / 3 - dose"), "follows exactly"),
        ("logistic", where("age", "arm == 'C'", np.nan), "no patient .* level 'C' of 'arm'"),
        ("logistic", where("arm", "mrn < 3", "D"), r"fewer than 10 .* level '.other.'"),
        ("logistic", lambda f: f.assign(y=0), "no patient .* an event"),
        ("logistic", lambda f: f.assign(y=(f.mrn > 2) * 1), "fewer than 10 .* another outcome"),
        ("poisson", where("y", "mrn == 0", -2), "'y' is negative"),
        ("poisson", where("years", "mrn == 0", 0), "'years' is not above 0"),
        ("linear", where("dose", "mrn == 0", 1e30), "too far outside its range"),
    ],
)
def test_no_number_where_there_is_no_fit(tmp_path, family, spoil, cause):
    findings = fit(tmp_path, spoil(cohort(family)), model(family))
    assert pd.Series([findings.error]).str.contains(cause).all(), findings.error
    assert "terms" not in findings.data


def test_a_covariate_of_the_site_is_refused_beside_site_effects(tmp_path):
    frame = cohort("logistic").eval("dose = site / 3 + 0.1")
    assert (
        "'dose' does not vary" in fit(tmp_path, frame, model("logistic", site_effects=True)).error
    )


def test_too_many_terms_are_refused_after_the_counts_alone(tmp_path):
    result = rehearse(tmp_path, cohort("linear", rows=14), model("linear"), min_cell=1)
    assert "5 terms are too many" in result.findings["a0"].error
    assert result.sums == 1


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"covariates": ["age", "y"]}, "another column than the outcome"),
        ({"reference": {"arm": "Z"}}, "'A', 'B', 'C'"),
        ({"exposure": "years"}, "poisson"),
        ({"site_effects": "random"}, "exact"),
    ],
)
def test_wrong_keys_are_named(tmp_path, keys, named):
    with pytest.raises(SettingError, match=named):
        load(tmp_path, cohort("logistic"), model("logistic", **keys), epsilon=1.0)


@pytest.mark.parametrize(
    ("step", "part", "parameters"),
    [
        (0, "point 0", []),
        (1, "rough", [1.0]),
        (2, "point 99", [1.0] * 16),
        (2, "point 0", [1.0] * 15),
        (2, "point 0", [0.5] * 16),
        (2, "point 0", [0.0] * 16),
        (2, "point 0", [1.0] * 15 + [1e5]),
        (10, "point 0", [1.0] * 16),
    ],
)
def test_a_site_refuses_what_the_plan_does_not_ask(tmp_path, step, part, parameters):
    study, _ = load(tmp_path, cohort("logistic", rows=50), model("logistic"))
    study.shape(Ask(2, "point 0", np.ones(16), "a0"))
    with pytest.raises(Refusal):
        study.shape(Ask(step, part, np.array(parameters), "a0"))

"""Products, splines, subgroups, weights and further families, beside statsmodels.

All rows are generated.
"""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy.optimize import approx_fprime
from scipy.special import expit
from statsmodels.miscmodels.ordinal_model import OrderedModel

from flower_secure.errors import FileError, SettingError
from tests.studies import load, pooled, rehearse

ODDS = {"kind": "regression", "outcome": "died", "covariates": ["arm", "sex", "age"]}
KNOTS = [40, 55, 70, 85]
CURVED = ["arm", "sex", {"product": ["arm", "sex"]}, {"spline": "age", "knots": KNOTS}]
WEIGHTS = {"treatment": "arm", "covariates": ["age", "sex"]}
GAIN = {"kind": "regression", "family": "linear", "outcome": "gain", "covariates": ["arm"]}


def cohort(rows=1500):
    rng = np.random.default_rng(0)
    age, male = rng.normal(62, 12, rows).round(), rng.random(rows) < 0.5
    treated = rng.random(rows) < expit(0.05 * (age - 62) - 0.5 * male)
    risk = 0.04 * (age - 62) + 0.001 * (age - 62) ** 2 + 0.4 * male - 0.6 * treated * male
    return pd.DataFrame(
        {
            "age": age,
            "sex": np.where(male, "M", "F"),
            "arm": np.where(treated, "B", "A"),
            "ward": rng.choice(["east", "north", "west"], rows),
            "died": 1 * (rng.logistic(size=rows) < risk - 0.8),
            "gain": (3 * risk + rng.normal(size=rows)).round(2),
            "grade": np.digitize(risk + rng.logistic(size=rows), [-1, 0.2, 1.5]),
            "visits": rng.poisson(rng.gamma(1.5, np.exp(risk + 0.5))),
        }
    )


def found(folder, analysis, frame=None, **keys):
    findings = pooled(*load(folder, cohort() if frame is None else frame, analysis, **keys))["a0"]
    assert findings.error is None
    return findings


def figures(terms):
    return np.array([(term["estimate"], term["se"]) for term in terms]).T


def logit(formula, frame=None):
    return smf.logit(formula, cohort() if frame is None else frame).fit(disp=0, tol=1e-12)


def test_products_with_their_covariance_likelihood_and_joint_tests(tmp_path):
    products = [{"product": ["arm", "age"]}, {"product": ["ward", "sex"]}]
    data = found(tmp_path, ODDS | {"covariates": ["arm", "sex", "age", "ward", *products]}).data
    peer = logit("died ~ arm * age + ward * sex")
    order = [0, 1, 4, 7, 2, 3, 8, 5, 6]
    assert [term["term"] for term in data["terms"]][-2] == "ward: north × sex: M"
    np.testing.assert_allclose(figures(data["terms"])[0], peer.params.iloc[order], atol=1e-7)
    np.testing.assert_allclose(data["covariance"], peer.cov_params().iloc[order, order], atol=1e-7)
    assert (data["log_likelihood"], data["events"]) == (
        pytest.approx(peer.llf),
        cohort().died.sum(),
    )
    tests = peer.wald_test_terms(scalar=True).table.pvalue
    assert data["joint_p"] == pytest.approx(
        {"ward": tests["ward"], "ward × sex": tests["ward:sex"]}
    )


def test_a_spline_is_the_natural_cubic_one_and_is_drawn(tmp_path):
    def restricted(age, knot):
        cube = lambda at: np.maximum(age - at, 0) ** 3 / 1000  # noqa: E731
        return cube(knot) - (cube(70) * (85 - knot) - cube(85) * (70 - knot)) / 15

    def with_basis(frame):
        return frame.assign(a=restricted(frame.age, 40), b=restricted(frame.age, 55))

    findings = found(tmp_path, ODDS | {"covariates": CURVED})
    peer = logit("died ~ arm * sex + age + a + b", with_basis(cohort()))
    assert findings.data["log_likelihood"] == pytest.approx(peer.llf, abs=1e-8)
    (line,) = findings.charts[1].lines
    ages = with_basis(pd.DataFrame({"age": [*line.x, 70], "arm": "A", "sex": "F"}))
    odds = peer.predict(ages, which="linear").to_numpy()
    np.testing.assert_allclose(np.log(line.y), odds[:-1] - odds[-1], atol=1e-6)


def test_crude_estimates_are_of_the_same_rows_and_levels_have_their_events(tmp_path):
    frame = cohort()
    frame.loc[:99, "age"] = np.nan
    findings, rows = found(tmp_path, ODDS, frame), frame.dropna()
    peers = [logit(f"died ~ {name}", rows) for name in ODDS["covariates"]]
    expected = [[p.params.iloc[1] for p in peers], [p.bse.iloc[1] for p in peers]]
    np.testing.assert_allclose(figures(findings.data["crude"]), expected, atol=1e-7)
    men = rows[rows.sex == "M"]
    assert f"{men.died.sum()} / {len(men)}" in [c for row in findings.listings[0].rows for c in row]


@pytest.mark.parametrize("covariates", [["ward"], ["ward", "age"]])
def test_a_level_s_few_events_follow_from_no_estimate_of_its_own(tmp_path, covariates):
    frame = cohort()
    frame.loc[frame.index[frame.ward == "west"], "died"] = 0
    frame.loc[frame.index[frame.ward == "west"][:4], "died"] = 1
    findings = found(tmp_path, ODDS | {"covariates": covariates}, frame)
    alone = findings.data.get("crude") or findings.data["terms"][1:]
    assert [term["estimate"] for term in alone[:2]] == [None, None]
    assert not any(
        cell[:1].isdigit() and "/" in cell for r in findings.listings[0].rows for cell in r
    )


def test_subgroups_have_their_effects_and_a_test(tmp_path):
    analysis = ODDS | {"subgroups": {"of": "arm", "by": ["sex", "ward"]}}
    result = rehearse(tmp_path, cohort(), analysis)
    for by, subgroups in result.analyses["a0"]["subgroups"].items():
        peer = logit(f"died ~ sex + age + {by} + {by}:arm")
        within = peer.params.index.str.contains("arm")
        expected = peer.params[within], peer.bse[within]
        np.testing.assert_allclose(figures(subgroups["terms"]), expected, atol=1e-7)
        tests = logit(f"died ~ sex + age + {by} * arm").wald_test_terms(scalar=True).table
        assert subgroups["interaction_p"] == pytest.approx(tests.pvalue[f"{by}:arm"], rel=1e-5)
    assert [row[0] for row in result.findings["a0"].charts[-1].rows][:2] == ["sex: F", "sex: M"]
    assert result.sums <= 10


def test_a_subgroup_of_few_patients_is_left_out_alone(tmp_path):
    frame = cohort()
    frame.loc[frame.index[frame.ward == "west"][5:], "arm"] = "A"
    findings = found(tmp_path, ODDS | {"subgroups": {"of": "arm", "by": ["ward", "sex"]}}, frame)
    assert list(findings.data["subgroups"]) == ["sex"]
    assert "no subgroups by 'ward': fewer than 10 patients" in findings.warnings[0]


@pytest.mark.parametrize("estimand", ["ATE", "ATT", "overlap"])
def test_weighted_errors_are_those_of_both_models_stacked(tmp_path, estimand):
    frame = cohort()
    data = found(tmp_path, GAIN | {"weights": WEIGHTS | {"estimand": estimand}}).data
    treated = 1.0 * (frame.arm == "B").to_numpy()
    terms, arms = np.c_[np.ones(1500), frame.age - 62, frame.sex == "M"], sm.add_constant(treated)

    def weights(slopes):
        chance = expit(terms @ slopes)
        scale = {"ATE": 1, "ATT": chance, "overlap": chance * (1 - chance)}[estimand]
        return scale / np.where(treated, chance, 1 - chance)

    def scores(both):
        residuals = weights(both[:3]) * (frame.gain.to_numpy() - arms @ both[3:])
        return np.c_[
            terms * (treated - expit(terms @ both[:3]))[:, None], arms * residuals[:, None]
        ]

    slopes = sm.Logit(treated, terms).fit(disp=0, tol=1e-12).params
    both = np.append(slopes, sm.WLS(frame.gain, arms, weights(slopes)).fit().params)
    bread = np.linalg.inv(approx_fprime(both, lambda at: scores(at).sum(axis=0)))
    errors = np.sqrt(np.diag(bread @ scores(both).T @ scores(both) @ bread.T))
    np.testing.assert_allclose(figures(data["terms"]), [both[3:], errors[3:]], atol=1e-6)
    age = data["weights"]["balance"]["age"]
    groups = frame.groupby("arm").age
    before = groups.mean().diff().iloc[1] / groups.var(ddof=0).mean() ** 0.5
    assert age["before"] == round(before, 2)
    assert abs(age["after"]) < 0.05


def test_an_ordinal_outcome(tmp_path):
    data = found(tmp_path, ODDS | {"family": "ordinal", "outcome": "grade"}).data
    frame = cohort()
    terms = np.c_[frame.arm == "B", frame.sex == "M", frame.age - 62]
    peer = OrderedModel(frame.grade, terms, distr="logit").fit(method="newton", disp=0)
    np.testing.assert_allclose(figures(data["terms"][-3:]), [peer.params[:3], peer.bse[:3]], 1e-4)
    assert data["log_likelihood"] == pytest.approx(peer.llf, abs=1e-6)


def test_a_negative_binomial_outcome(tmp_path):
    analysis = ODDS | {"family": "negative-binomial", "outcome": "visits"}
    data = rehearse(tmp_path, cohort(), analysis).analyses["a0"]
    peer = smf.negativebinomial("visits ~ arm + sex + age", cohort())
    peer = peer.fit(peer.fit(disp=0, maxiter=200).params, method="newton", disp=0)
    np.testing.assert_allclose(figures(data["terms"][2:]), [peer.params[1:4], peer.bse[1:4]], 1e-6)
    assert np.exp(data["terms"][1]["estimate"]) == pytest.approx(peer.params.alpha)
    assert data["log_likelihood"] == pytest.approx(peer.llf)


@pytest.mark.parametrize(
    "analysis",
    [
        ODDS | {"covariates": CURVED},
        ODDS | {"subgroups": {"of": "arm", "by": ["sex"]}},
        ODDS | {"family": "ordinal", "outcome": "grade"},
        GAIN | {"weights": WEIGHTS},
    ],
    ids=["spline and product", "subgroups", "ordinal", "weights"],
)
def test_under_dp_the_intervals_hold_the_exact_estimates(tmp_path, analysis):
    def terms(epsilon):
        data = found(tmp_path / str(epsilon), analysis, cohort(8000), epsilon=epsilon).data
        subgroups = [t for each in data.get("subgroups", {}).values() for t in each["terms"]]
        return [t for t in data["terms"] if not t["term"].startswith("(")] + subgroups

    for noised, exact in zip(terms(4.0), terms("exact"), strict=True):
        assert noised["low"] < exact["estimate"] < noised["high"]
        assert noised["se"] < 4 * exact["se"]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"covariates": ["age", {"product": ["age", "sex"]}]}, "two of the other covariates"),
        ({"covariates": [{"spline": "age", "knots": [40, 70, 55]}]}, "rising order"),
        ({"covariates": [{"spline": "age", "knots": [40, 70]}]}, "knots"),
        ({"subgroups": {"of": "ward", "by": ["sex"]}}, "a covariate of one term"),
        ({"weights": WEIGHTS | {"treatment": "ward"}}, "two values"),
        ({"per": {"sex": 10}}, "a number among the covariates"),
        ({"family": "ordinal"}, "3 to 30 levels"),
        ({"family": "negative-binomial", "outcome": "visits"}, 'epsilon = "exact"'),
    ],
)
def test_what_cannot_work_is_refused_with_the_plan(tmp_path, keys, cause):
    with pytest.raises((SettingError, FileError), match=cause):
        load(tmp_path, cohort(), ODDS | keys, epsilon=1.0)

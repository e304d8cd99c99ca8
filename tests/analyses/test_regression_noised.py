"""Regressions under DP. All rows are generated."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from benchmarks.regression_studies import coverage, draw, fit, plain, repeated, study_of
from flower_secure.analyses.pooled import run_pooled
from flower_secure.errors import Refusal
from flower_secure.sums.bounded.inquiry import Ask
from flower_secure.sums.bounded.rows import Dense, Placed
from tests.studies import load, pooled, rehearse

FAMILIES = ("logistic", "linear", "poisson")


def small(family, patients=3000):
    rng = np.random.default_rng(1)
    return draw(family, rng, rng.normal(size=(patients, 3)), [0.5, -0.3, 0.0], -1.0)


def noised(generated, epsilon=1.0):
    return fit(generated, epsilon, np.random.default_rng(0))


def asks_of(study, sites):
    asks, shape = {}, study.shape
    study.shape = lambda ask: shape(asks.setdefault((ask.step, ask.part), ask))
    run_pooled(study, sites, np.random.default_rng(0))
    study.shape = shape
    return list(asks.values())


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_intervals_cover_where_the_noise_is_most_of_the_error(family):
    found = coverage(repeated, family, studies=40, patients=1200)
    assert found.width > 1.3
    assert found.offered > 0.9
    assert found.covered > 0.88


@pytest.mark.parametrize("family", FAMILIES)
def test_a_large_budget_nears_the_exact_fit(family):
    generated = small(family)
    pairs = zip(*(noised(generated, each).data["terms"] for each in (500.0, "exact")), strict=True)
    for ours, exact in pairs:
        assert abs(ours["estimate"] - exact["estimate"]) < 0.7 * exact["se"]
        assert ours["se"] == pytest.approx(exact["se"], rel=0.25)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_asks_spend_the_budget_and_no_bad_row_exceeds_a_bound(family):
    generated = repeated(family, np.random.default_rng(0), 1500)
    study, sites = study_of(generated, 2.0)
    asks = asks_of(study, sites)
    assert sum(study.shape(ask).share for ask in asks) == pytest.approx(1)
    rows = generated.rows
    own = rows.index[rows.patient == rows.patient.value_counts().idxmax()]
    rows.loc[own, "x0"] = [1e300, -1e9, np.nan, 0, 40, 1]
    rows.loc[own, "y"] = [1, 1e200, 0, -5, 1e6, 1]
    site = study_of(generated, 2.0)[1][rows.patient[own[0]] % 5]
    without = site.take(np.flatnonzero(site.patients != rows.patient[own[0]]))
    respondents = [study.respondent(table) for table in (site, without, site.take(own[:0]))]
    for ask in asks:
        shape = study.shape(ask)
        whole, less, empty = (each.total(ask, shape) for each in respondents)
        assert np.linalg.norm(whole - less) <= shape.bound
        assert not empty.any()


def test_the_real_protocol_reports_with_a_forecast(tmp_path):
    rows = small("logistic").rows
    rows.loc[:999, "x2"] = np.nan
    analysis = {"kind": "regression", "outcome": "y", "covariates": ["x0", "x2"]}
    result = rehearse(tmp_path, rows, analysis, epsilon=4.0)
    findings = result.findings["a0"]
    assert result.sums == 10
    assert findings.data["n"] == pytest.approx(2000, abs=100)
    assert findings.data["left_out"] == pytest.approx(1000, abs=100)
    assert findings.data["terms"][1]["estimate"] == pytest.approx(0.5, abs=0.4)
    assert "include the noise" in findings.methods
    assert "times as wide" in result.outside.forecast[0]


def test_collinear_terms_get_no_number_and_the_others_do():
    generated = small("logistic")
    generated.rows["x2"] = 2 * generated.rows.x1
    findings = noised(generated)
    assert [t["estimate"] is None for t in findings.data["terms"][1:]] == [False, True, True]
    assert "no estimate for 'x1', 'x2'" in findings.warnings[0]
    assert [row[0] for row in findings.charts[0].rows] == ["x0"]
    assert findings.listings[0].rows[1][1] == "no estimate"
    json.dumps(findings.data, allow_nan=False)


@pytest.mark.parametrize(
    ("outcome", "patients", "cause"),
    [("x0 > 9", 3000, "no events"), ("y", 40, "swamps")],
)
def test_no_number_where_the_sums_show_that_there_is_no_fit(outcome, patients, cause):
    generated = small("logistic", patients)
    generated.rows["y"] = 1.0 * generated.rows.eval(outcome)
    assert cause in noised(generated).error


def test_a_covariate_that_separates_the_outcome_gets_no_number():
    generated = small("logistic", 5000)
    generated.rows["y"] = 1.0 * (generated.rows.x0 > 0.5)
    assert noised(generated).data["terms"][1]["estimate"] is None


def holds_the_exact_estimate(generated, epsilon, runs=8):
    """List, for each run that offers the last term, whether its interval holds the exact one."""
    exact = noised(generated, "exact").data["terms"][-1]["estimate"]
    found = [fit(generated, epsilon, np.random.default_rng(seed)) for seed in range(runs)]
    terms = [each.data["terms"][-1] for each in found if not each.error]
    return [t["low"] < exact < t["high"] for t in terms if t["se"]]


def test_a_mean_cost_counts_its_rare_large_bills():
    rng = np.random.default_rng(0)
    generated = draw("linear", rng, (arm := rng.random((8000, 1)) < 0.5), [0.0], 0.0)
    bills = 50_000 * (rng.random(8000) < 0.01 + 0.02 * arm[:, 0])
    generated.rows["y"] = rng.lognormal(7, 0.5, 8000) + bills
    assert holds_the_exact_estimate(generated, 3.0) == [True] * 8


def test_a_bent_effect_of_a_skewed_covariate_gives_the_pooled_slope():
    rng = np.random.default_rng(0)
    logs = rng.normal(1.5, 1.0, (10_000, 1))
    generated = draw("logistic", rng, logs, [0.7], -2.5)
    generated.rows["x0"] = np.exp(logs)
    assert holds_the_exact_estimate(generated, 3.0) == [True] * 8


def test_a_rare_level_with_few_events_is_withheld_alone(tmp_path):
    rng = np.random.default_rng(0)
    rows = small("logistic", 9000).rows.assign(state=np.where(rng.random(9000) < 0.015, "U", "D"))
    rows["y"] = rows.y.mask(rows.state == "U", 1.0 * (rng.random(9000) < 0.97))
    analysis = {"kind": "regression", "outcome": "y", "covariates": ["x0", "state"]}
    study, sites = load(tmp_path, rows, analysis, epsilon=0.5)
    for seed in range(6):
        _, dose, state = pooled(study, sites, seed)["a0"].data["terms"]
        assert state["estimate"] is None
        assert dose["estimate"] == pytest.approx(0.5, abs=0.3)


def test_a_site_refuses_what_the_plan_does_not_ask():
    study, sites = study_of(plain("logistic", np.random.default_rng(0), 1000), 4.0)
    good = asks_of(study, sites)[1].parameters
    for step, part, parameters in [
        (0, "means", []),
        (0, "counts", [1.0]),
        (1, "products", good),
        (9, "lengths", good),
        (10, "score", good),
        (1, "score", good[1:]),
        (1, "score", [*good[:-1], 0.0]),
        (1, "score", [good[0], 1e10, *good[2:]]),
        (1, "score", [good[0] - 1, *good[1:]]),
    ]:
        with pytest.raises(Refusal):
            study.shape(Ask(step, part, np.array(parameters), "fit"))


def test_placed_parts_are_clipped_by_patient():
    # The table's second row has no part, and its third has two.
    placed = Placed(Dense(np.array([[0.5], [0.75], [0.75]])), np.array([0, 2, 2]), 3)
    assert placed.clipped_total(1, np.arange(3), 1.0) == pytest.approx([1.5])
    assert placed.take(np.array([1, 2])).total(1) == pytest.approx([1.5])


def test_site_effects_take_out_a_confounding_site(tmp_path):
    rng = np.random.default_rng(0)
    site = rng.integers(0, 4, 8000)
    dose = (site + rng.normal(size=8000)).round(2)
    rows = pd.DataFrame({"site": site, "dose": dose, "y": 1 * (rng.logistic(size=8000) < site - 2)})
    analysis = {"kind": "regression", "outcome": "y", "covariates": ["dose"], "site-effects": True}
    result = rehearse(tmp_path, rows, analysis, epsilon=8.0, site_column="site")
    (term,) = result.analyses["a0"]["terms"]
    # Without them the estimate is about 0.5.
    assert abs(term["estimate"]) < 5 * term["se"] < 0.3
    study, sites = load(tmp_path, rows, analysis, epsilon=8.0, site_column="site")
    assert "each site's own level" in study.analyses["a0"].releases
    ask = asks_of(study, sites)[1]
    study.shape(replace(ask, place=(3, 4)))
    for place in [(0, 0), (3, 5)]:
        with pytest.raises(Refusal):
            study.shape(replace(ask, place=place))

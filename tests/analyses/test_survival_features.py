"""Survival's further keys, against lifelines and statsmodels.

The rows are generated, but for the lung and heart tables that lifelines has from R's survival.
"""

import json

import numpy as np
import pandas as pd
import pytest
from lifelines import CoxTimeVaryingFitter, KaplanMeierFitter
from lifelines.datasets import load_lung, load_stanford_heart_transplants
from lifelines.utils import median_survival_times, restricted_mean_survival_time
from scipy.interpolate import CubicSpline
from scipy.optimize import fsolve
from scipy.special import expit
from statsmodels.duration.hazard_regression import PHReg
from statsmodels.duration.survfunc import CumIncidenceRight

from tests.studies import load, pooled

CURVES = {"kind": "survival", "time": "months", "event": "end", "positive": ["1"], "horizon": 99}
PLAIN, COMPETING = CURVES | {"censored": ["2"]}, CURVES | {"competing": ["2"], "at": [12, 30.5]}
WEIGHTED = PLAIN | {"covariates": ["arm"], "weights": {"treatment": "arm", "covariates": ["age"]}}
PRECISE = {"precision": 1e-12, "r_precision": 1e-15}


def cohort(size=500, decimals=0):
    rng = np.random.default_rng(0)
    age, stage = rng.normal(60, 10, size).round(1), rng.integers(2, size=size)
    arm = (rng.logistic(size=size) < (age - 60) / 12) * 1
    risk = np.exp(0.04 * (age - 60) - 0.5 * arm + 0.6 * stage * arm)
    ends = [rng.uniform(1, 90, size), 1 + rng.exponential(40 / risk), 1 + rng.exponential(70, size)]
    frame = pd.DataFrame({"age": age, "arm": arm, "stage": stage, "site": np.arange(size) % 3})
    return frame.assign(months=np.min(ends, axis=0).round(decimals), end=np.argmin(ends, axis=0))


def found(folder, frame, analysis, **keys):
    result = pooled(*load(folder, frame, analysis, **keys))["a0"]
    assert result.error is None
    json.dumps(result.data, allow_nan=False)
    return result


def figures(terms):
    return np.array([(term["estimate"], term["se"]) for term in terms]).T


def cox(frame, *columns, **keys):
    terms = np.column_stack([frame.eval(c) if isinstance(c, str) else c for c in columns])
    return PHReg(frame.months, terms, frame.end == 1, ties="efron", **keys).fit(tol=1e-12)


def test_incidence_and_its_band_are_aalen_and_johansens(tmp_path):
    frame = cohort(decimals=1)
    result = found(tmp_path, frame, COMPETING | {"covariates": ["age"]})
    peer, curve = CumIncidenceRight(frame.months, frame.end), result.data["curves"]["all"]
    assert [each["time"] for each in curve["at"]] == [12, 30.5]
    for each in curve["at"]:
        at = np.searchsorted(peer.times, each["time"], "right") - 1
        rest, error = 1 - peer.cinc[0][at], peer.cinc_se[0][at]
        band = 1 - rest ** np.exp(1.96 * error / (rest * np.log(rest)) * np.array([0, 1, -1]))
        assert [each[key] for key in ("incidence", "low", "high")] == pytest.approx(band, abs=6e-4)
    assert "survival" not in curve
    assert result.listings[1].title == "Cause-specific hazard ratios"
    assert result.data["terms"][0]["estimate"] == pytest.approx(cox(frame, "age").params[0])


def test_with_little_noise_so_is_the_incidence_at_the_chosen_times(tmp_path):
    exact, noised = (
        found(tmp_path, cohort(2000, 1), COMPETING, epsilon=each).data["curves"]["all"]["at"]
        for each in ("exact", 1000.0)
    )
    assert noised == [pytest.approx(each, abs=0.004) for each in exact]


def test_a_chosen_time_is_withheld_where_few_events_follow_the_last(tmp_path):
    result = found(tmp_path, cohort(decimals=1), PLAIN | {"at": [12, 12.5, 24, 98]})
    shown = [each["survival"] is not None for each in result.data["curves"]["all"]["at"]]
    assert shown == [True, False, True, False]
    assert "no figure at 12.5, 98" in " ".join(result.warnings)


def test_spells_give_the_fit_with_changing_covariates_and_overlap_stops(tmp_path):
    heart = load_stanford_heart_transplants().drop(columns="year")
    analysis = {"kind": "survival", "time": "stop", "entry": "start", "event": "event"}
    analysis |= {
        "horizon": 2000,
        "covariates": ["age", "surgery", "transplant"],
        "by": "transplant",
    }
    data = found(tmp_path, heart[::-1], analysis, patient_column="id", min_cell=5).data
    peer = CoxTimeVaryingFitter().fit(heart, "event", id_col="id", fit_options=PRECISE)
    np.testing.assert_allclose(figures(data["terms"]), [peer.params_, peer.standard_errors_], 1e-4)
    # 103 patients, of whom 69 are in both groups.
    assert [data["n"], data["curves"]["1"]["n"]] == [105, 70]
    rows, curve = heart[heart.transplant == 0], data["curves"]["0"]
    truth = KaplanMeierFitter().fit(rows.stop, rows.event).predict(curve["time"])
    np.testing.assert_allclose(curve["survival"], truth, atol=5.1e-4)
    for wrong in (heart.assign(start=0), heart.assign(event=1)):
        error = pooled(*load(tmp_path, wrong, analysis, patient_column="id"))["a0"].error
        assert "69 patients have spells that overlap, or that follow an event" in error


@pytest.mark.parametrize("strata", [["stage"], "site"])
def test_late_entry_and_strata(tmp_path, strata):
    frame = cohort()
    frame["since"] = np.floor(frame.months * np.random.default_rng(1).random(500) * 0.7)
    analysis = PLAIN | {"entry": "since", "strata": strata, "covariates": ["age", "arm"]}
    data = found(tmp_path, frame, analysis, site_column="site").data
    # statsmodels has a patient at risk at the time of entry.
    peer = cox(frame, "age", "arm", entry=frame.since + 0.5, strata=frame[np.ravel(strata)[0]])
    np.testing.assert_allclose(figures(data["terms"]), [peer.params, peer.bse], 1e-4)
    curve = data["curves"]["all"]
    for time, share in zip(curve["time"], curve["survival"], strict=True):
        ends = frame.months[(frame.end == 1) & (frame.months <= time)].value_counts()
        at_risk = [((frame.since < t) & (frame.months >= t)).sum() for t in ends.index]
        assert share == pytest.approx((1 - ends / at_risk).prod(), abs=5.1e-4)


def test_an_event_before_enough_have_entered_leaves_no_curve(tmp_path):
    frame = cohort().assign(since=lambda rows: rows.months / 2)
    frame.loc[0, ["since", "months", "end"]] = 0, 0.25, 1
    curve = found(tmp_path, frame, PLAIN | {"entry": "since"}).data["curves"]["all"]
    assert (curve["time"], curve["at_risk"], curve["median"]) == ([0], [None], None)


@pytest.mark.parametrize(("epsilon", "errors"), [("exact", 1e-3), (1000.0, 1.5)])
def test_products_and_splines_are_in_their_own_units(tmp_path, epsilon, errors):
    frame, knots = cohort(1500, 1), [45, 60, 75]
    covariates = ["arm", "stage", {"spline": "age", "knots": knots}, {"product": ["arm", "stage"]}]
    data = found(tmp_path, frame, PLAIN | {"covariates": covariates}, epsilon=epsilon).data
    cubic, within = CubicSpline(knots, np.eye(3)[:, 1:], bc_type="natural"), frame.age.clip(45, 75)
    basis = cubic(within) + cubic(within, 1) * (frame.age - within).to_numpy()[:, None]
    peer = cox(frame, "arm", "stage", basis, "arm * stage")
    assert (np.abs(figures(data["terms"]) - [peer.params, peer.bse]) < errors * peer.bse).all()
    assert data["joint_p"]["age"] < 1e-6
    if epsilon == "exact":
        np.testing.assert_allclose(data["covariance"], peer.cov_params(), atol=1e-5)
        assert data["log_likelihood"] == pytest.approx(peer.llf)


def test_crude_ratios_subgroups_and_events_in_each_level(tmp_path):
    frame = cohort()
    keys = {"covariates": ["age", "arm"], "subgroups": {"of": "arm", "by": ["stage"]}}
    result = found(tmp_path, frame, PLAIN | keys | {"per": {"age": 10}})
    crude = [cox(frame, name).params[0] for name in ("age", "arm")]
    np.testing.assert_allclose(figures(result.data["crude"])[0], crude, 1e-4)
    peer = cox(frame, "arm * (1 - stage)", "arm * stage", "age", "stage")
    ours = figures(result.data["subgroups"]["stage"]["terms"])
    np.testing.assert_allclose(ours, [peer.params[:2], peer.bse[:2]], atol=1e-4)
    treated, rows = frame[frame.arm == 1], result.listings[1].rows
    assert rows[0][0] == "age (per 10)"
    assert rows[2][:2] == ("arm: 1", f"{(treated.end == 1).sum()} / {len(treated)}")


def test_a_models_counts_are_withheld_if_few_of_the_curves_patients_lack_a_covariate(tmp_path):
    frame = cohort()
    frame.loc[:2, "age"] = None
    result = found(tmp_path, frame, PLAIN | {"covariates": ["age", "arm"]})
    assert result.data["events_in_model"] is None
    assert "Events / patients" not in result.listings[1].header


@pytest.mark.parametrize("strata", ["none", "site"])
def test_weighted_errors_allow_for_the_propensity_model(tmp_path, strata):
    frame, nudge = cohort(120), 1e-5
    result = found(tmp_path, frame, WEIGHTED | {"strata": strata}, site_column="site")
    arm, ended, months, site = frame.assign(end=frame.end == 1)[
        ["arm", "end", "months", "site"]
    ].T.to_numpy(float)
    terms, site = np.column_stack([arm * 0 + 1, frame.age / 10 - 6]), site * (strata == "site")
    peers = (site == site[:, None])[ended > 0]
    tied = peers * ended * (months == months[ended > 0, None])
    gone = np.tril(tied[:, ended > 0], -1).sum(axis=1) / tied.sum(axis=1)
    sets = peers * (months >= months[ended > 0, None]) - gone[:, None] * tied

    def scores(point, counts):
        misses = arm - expit(terms @ point[1:])
        weights = counts / (1 - np.abs(misses))
        risks = weights * np.exp(point[0] * arm)
        expected = (tied @ weights / tied.sum(axis=1)) @ (sets @ (risks * arm) / (sets @ risks))
        return np.append(weights * ended @ arm - expected, counts * misses @ terms)

    # The infinitesimal jackknife of both fits together.
    counts = 1 + nudge * np.eye(121, 120, -1)
    fitted, *nudged = (fsolve(scores, np.zeros(3), each, xtol=1e-11)[0] for each in counts)
    expected = [[fitted], [np.linalg.norm(np.subtract(nudged, fitted)) / nudge]]
    np.testing.assert_allclose(figures(result.data["terms"]), expected, atol=1e-4)
    assert result.charts[0].title == "Unweighted survival"


def test_under_dp_a_weighted_interval_holds_the_exact_ratio_and_not_the_crude_one(tmp_path):
    frame = cohort(6000, 1)
    exact, noised = (
        found(tmp_path, frame, WEIGHTED, epsilon=each).data["terms"][0] for each in ("exact", 30.0)
    )
    assert noised["low"] < exact["estimate"] < noised["high"] < cox(frame, "arm").params[0]


def test_medians_means_follow_up_and_proportional_hazards(tmp_path):
    lung = load_lung()[["time", "status", "age", "sex", "wt.loss"]]
    lung["wt.loss"] += 100
    analysis = {"kind": "survival", "time": "time", "event": "status", "horizon": 1100}
    analysis |= {"covariates": ["age", "sex", "wt.loss"]}
    data = found(tmp_path, lung, analysis).data
    curve, peer = data["curves"]["all"], KaplanMeierFitter().fit(lung.time, lung.status)
    assert (
        curve["median_interval"]
        == median_survival_times(peer.confidence_interval_).iloc[0].tolist()
    )
    mean = curve["restricted_mean"]
    assert mean["estimate"] == round(restricted_mean_survival_time(peer, mean["time"]))
    reverse = KaplanMeierFitter().fit(lung.time, 1 - lung.status)
    assert data["median_follow_up"] == reverse.median_survival_time_
    # As R's cox.zph prints them.
    tests = [*data["proportional_hazards_p_by_column"].values(), data["proportional_hazards_p"]]
    assert tests == pytest.approx([0.48, 0.11, 0.90, 0.39], abs=0.005)


def test_without_censoring_a_restricted_mean_has_a_means_interval(tmp_path):
    frame = cohort().assign(end=1)
    mean = found(tmp_path, frame, CURVES | {"horizon": 9}).data["curves"]["all"]["restricted_mean"]
    times = frame.months.clip(upper=9)
    assert mean["high"] == pytest.approx(times.mean() + 1.96 * times.sem(), abs=0.006)


def test_strata_by_site_and_by_a_column_give_one_test_of_proportional_hazards(tmp_path):
    frame, analysis = cohort().assign(ward=lambda rows: rows.site), PLAIN | {"covariates": ["age"]}
    one, other = (
        found(tmp_path, frame, analysis | {"strata": each}, site_column="site").data
        for each in ("site", ["ward"])
    )
    assert one["proportional_hazards_p"] == pytest.approx(other["proportional_hazards_p"], 1e-3)

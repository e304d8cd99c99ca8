"""Exact survival analyses against lifelines. All rows are generated."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from lifelines import CoxPHFitter, KaplanMeierFitter
from lifelines.statistics import multivariate_logrank_test

from flower_secure.errors import FileError, Refusal, SettingError
from flower_secure.models.time_grid import Grid, merge_by_events
from tests.studies import asks_of, load, pooled, rehearse

CURVES = {"kind": "survival", "time": "months", "event": "died", "horizon": 60, "by": "arm"}
COX = CURVES | {"covariates": ["age", "arm"]}


def cohort(seed=0, patients=300, step=1.0):
    """Arm C is rare, and site 2 has three patients. Times are multiples of `step`."""
    generator = np.random.default_rng(seed)
    age = generator.normal(60, 12, patients).round(1)
    arm = generator.permutation(np.append(generator.choice(["A", "B"], patients - 14), ["C"] * 14))
    ends = generator.exponential(40 / np.exp(0.04 * (age - 60) + 0.6 * (arm != "A")))
    lost = generator.exponential(70, patients)
    ends, lost = (np.round(np.floor(times / step) * step, 9) for times in (ends, lost))
    site = np.append(generator.integers(0, 2, patients - 3), [2] * 3)
    columns = {"months": np.minimum(ends, lost), "died": (ends <= lost).astype(int)}
    return pd.DataFrame({"age": age, "arm": arm, "site": site, **columns})


def found(folder, frame, analysis=COX, **keys):
    return pooled(*load(folder, frame, analysis, **keys))["a0"]


def to_horizon(frame):
    return frame.assign(died=frame.died * (frame.months <= 60), months=frame.months.clip(upper=60))


def lifelines_cox(frame, strata=None):
    columns = ["age", "arm", "months", "died", *(strata or ())]
    rows = pd.get_dummies(to_horizon(frame)[columns], drop_first=True)
    options = {"precision": 1e-12, "r_precision": 1e-15}
    fit = CoxPHFitter(strata=strata).fit(rows, "months", "died", fit_options=options)
    return np.array([fit.params_, fit.standard_errors_])


def estimates(data):
    return np.array([(term["estimate"], term["se"]) for term in data["terms"]]).T


@pytest.mark.parametrize(("seed", "step"), list(enumerate([1, 0.1, 12, 1e-6])))
def test_cox_by_site_matches_lifelines(tmp_path, seed, step):
    frame = cohort(seed, step=step)
    result = rehearse(tmp_path, frame, COX | {"strata": "site"}, site_column="site")
    data = result.analyses["a0"]
    assert [term["term"] for term in data["terms"]] == ["age", "arm: B", "arm: C"]
    np.testing.assert_allclose(estimates(data), lifelines_cox(frame, ["site"]), atol=1e-6, rtol=0)
    assert result.sums <= 10


@pytest.mark.parametrize(("seed", "step"), list(enumerate([1, 0.1, 12, 1 / 7, 1e-6])))
def test_curves_test_and_pooled_cox_match_lifelines(tmp_path, seed, step):
    frame = cohort(seed, step=step)
    data = rehearse(tmp_path, frame, COX, site_column="site").analyses["a0"]
    peer, rows = lifelines_cox(frame), to_horizon(frame)
    assert (np.abs(estimates(data) - peer) < 0.1 * peer[1]).all()
    tied = step > 1e-6
    p = multivariate_logrank_test(rows.months, rows.arm, rows.died).p_value
    assert data["log_rank_p"] == pytest.approx(p, rel=1e-6 if tied else 0.1)
    for arm, group in rows.groupby("arm"):
        curve, fit = data["curves"][arm], KaplanMeierFitter().fit(group.months, group.died)
        times = curve["time"][1:]
        theirs = pd.concat([fit.survival_function_, fit.confidence_interval_], axis=1).asof(times)
        ours = np.array([curve[key][1:] for key in ("survival", "low", "high")]).T
        np.testing.assert_allclose(ours, theirs, atol=1e-9 if tied else 0.005)
        still = [
            ((group.months > t) | (group.months == 60) & (group.died == 0)).sum() for t in times
        ]
        assert curve["at_risk"] == [len(group), *still]
        if curve["median"] is not None:
            assert curve["median"] == pytest.approx(fit.median_survival_time_, abs=0.1)


@pytest.mark.parametrize("seed", range(20))
def test_merged_bins_never_rest_on_few_patients(seed):
    generator, grid = np.random.default_rng(seed), Grid(60)
    times = generator.exponential(generator.choice([3, 30, 300]), (2, generator.integers(5, 60)))
    bins = grid.bins(times.round(seed % 2).clip(max=60))
    events, censored = (np.bincount(each, minlength=len(grid)).astype(float) for each in bins)
    at_risk = grid.curve(events, censored, 10).at_risk
    assert not any(0 < count < 10 for count in [*at_risk, *-np.diff(at_risk)])
    assert np.bincount(merge_by_events(events, 10), events).min() >= min(10, events.sum())


def test_a_patient_counts_once_by_their_first_row(tmp_path):
    frame = cohort().assign(mrn=range(300))
    again = frame[:100].assign(months=1.0, died=1, age=90.0)
    once = found(tmp_path / "once", frame, patient_column="mrn")
    twice = found(tmp_path / "twice", pd.concat([frame, again]), patient_column="mrn")
    assert twice.data["curves"] == once.data["curves"]
    np.testing.assert_allclose(estimates(twice.data), estimates(once.data), rtol=1e-6)
    assert not once.warnings
    assert "several rows" in twice.warnings[0]


def test_two_dates_give_the_result_of_their_difference_in_the_earliest_row(tmp_path):
    frame = cohort().assign(mrn=range(300))
    start = pd.Timestamp("2019-12-01") + pd.to_timedelta(frame.mrn * 431, unit="min")
    dated = frame.assign(start=start, end=start + pd.to_timedelta(frame.months, unit="D"))
    later = dated[:50].assign(start=pd.Timestamp("2024-01-01"), end=pd.Timestamp("2024-01-02"))
    dated = pd.concat([later, dated]).drop(columns="months")
    for name in ("start", "end"):
        dated[name] = dated[name].dt.strftime("%d/%m/%Y %H:%M")
    keys = {"patient_column": "mrn", "site_column": "site"}
    analysis = COX | {"strata": "site"}
    dates = analysis | {"time": {"from": "start", "to": "end"}}
    ours = found(tmp_path / "dates", dated, dates, date_format="%d/%m/%Y %H:%M", **keys).data
    theirs = found(tmp_path / "days", frame, analysis, **keys).data
    assert ours["curves"] == theirs["curves"]
    np.testing.assert_allclose(estimates(ours), estimates(theirs), rtol=1e-6)


def test_missing_values_are_left_out_and_small_counts_are_hidden(tmp_path):
    frame = cohort()
    frame.loc[frame.arm == "C", ["died", "months"]] = [[1, 5.0]] * 2 + [[0, 70.0]] * 12
    for row, column in zip(
        frame.index[frame.arm == "A"], COX["covariates"] + ["months", "died"], strict=False
    ):
        frame.loc[row, column] = None
    result = found(tmp_path, frame)
    assert (result.data["n"], result.data["left_out"], result.data["events"]) == (296, None, None)
    assert result.excluded == [("Patients with a missing value", "fewer than 10")]
    assert (result.data["curves"]["C"]["events"], result.data["curves"]["C"]["time"]) == (None, [0])
    assert "no curve for 'C'" in result.warnings[0]
    json.dumps(result.data, allow_nan=False)


def test_include_and_reference_choose_the_levels(tmp_path):
    frame, analysis = cohort(), COX | {"reference": {"arm": "C"}}
    data = found(tmp_path, frame, analysis, include={"arm": ["B", "C"]}).data
    assert list(data["curves"]) == ["B", "C"]
    peer = lifelines_cox(frame[frame.arm != "A"])
    assert data["terms"][1]["term"] == "arm: B"
    assert data["terms"][1]["estimate"] == pytest.approx(-peer[0, 1], abs=0.1 * peer[1, 1])


def test_a_duration_far_past_the_horizon_and_an_outlier_are_used_as_they_are(tmp_path):
    frame = cohort()
    frame.loc[0, ["months", "died"]], frame.loc[1, ["age", "months", "died"]] = (
        (1e7, 1),
        (410, 3, 1),
    )
    data = rehearse(tmp_path, frame, COX, site_column="site").analyses["a0"]
    peer = lifelines_cox(frame)
    assert (np.abs(estimates(data) - peer) < 0.1 * peer[1]).all()


FIRST_ROWS = np.arange(300) < 4
BY_SITE = {"strata": "site"}


@pytest.mark.parametrize(
    ("change", "keys", "cause", "last_step"),
    [
        ({"months": lambda f: f.months.mask(FIRST_ROWS, -0.5)}, {}, "negative duration", 0),
        ({"died": 0}, {}, "no events", 0),
        ({"died": FIRST_ROWS * 1}, {}, "fewer than 10 events", 0),
        ({"age": lambda f: f.age.where(FIRST_ROWS)}, {}, "fewer than 10 patients have all", 0),
        ({"arm": lambda f: f.arm.mask(FIRST_ROWS, "D")}, {}, "group 'D' has fewer than 10", 0),
        ({"x": FIRST_ROWS * 1}, {}, "fewer than 10 patients (min-cell) have the level 'x: 1'", 0),
        (
            {"age": lambda f: f.age.mask(f.arm == "C")},
            {},
            "no patient in the model has the level 'arm: C'",
            0,
        ),
        ({"died": lambda f: f.died * (f.arm != "C")}, {}, "'arm: C' has no events", 0),
        ({"x": lambda f: 2 * f.age + 1}, {}, "'age', 'x' are collinear", 2),
        ({"x": lambda f: f.site % 2}, BY_SITE, "'x: 1' does not vary", 2),
        ({"x": lambda f: f.age.mask(FIRST_ROWS, 1e9)}, {}, "too far outside its range", 1),
        ({"x": lambda f: (f.months < 9) * 1}, BY_SITE, "separated by 'x: 1'", 9),
        ({"x": lambda f: (f.months < 9) * 1}, {}, "separate", 9),
    ],
)
def test_no_result_gives_its_cause_and_asks_no_further(tmp_path, change, keys, cause, last_step):
    analysis = COX | keys | {"covariates": ["age", "arm", *change.keys() & {"x"}]}
    study, sites = load(tmp_path, cohort().assign(**change), analysis, site_column="site")
    result = pooled(study, sites)["a0"]
    assert cause in result.error
    assert result.data.keys() == {"error"}
    assert asks_of(study, sites)[-1].step <= last_step


def test_more_than_a_term_for_three_patients_is_refused(tmp_path):
    wide = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 7))).add_prefix("x")
    analysis = {key: CURVES[key] for key in CURVES.keys() - {"by"}} | {"covariates": list(wide)}
    result = found(tmp_path, wide.assign(months=range(20), died=1), analysis)
    assert "7 terms are too many" in result.error


def test_a_site_learns_which_of_its_rows_are_negative(tmp_path):
    frame = cohort()
    frame.loc[299, "months"] = -0.5
    result = rehearse(tmp_path, frame, CURVES, site_column="site")
    assert result.outside.own == {"2": {"a0": {"rows_with_a_negative_duration": [301]}}}


@pytest.mark.parametrize(
    ("keys", "plan", "message"),
    [
        ({"strata": "site"}, {"epsilon": 1.0}, 'unless epsilon = "exact"'),
        ({"strata": "site", "covariates": []}, {}, "unless there are covariates"),
        ({"covariates": ["died"]}, {}, "another column than the time and the event"),
        ({"by": "site"}, {"site_column": "site"}, "undo the sum"),
        ({"time": {"from": "months"}}, {}, "or two dates"),
        ({"horizon": 0}, {}, "'horizon' is wrong"),
        ({"horizen": 5}, {}, "did you mean 'horizon'"),
        ({}, {"date_format": "%d/%M/%Y"}, "'date-format' is wrong"),
    ],
)
def test_a_wrong_key_is_named(tmp_path, keys, plan, message):
    with pytest.raises((SettingError, FileError), match=message):
        load(tmp_path, cohort(), COX | keys, **plan)


def test_a_site_refuses_asks_that_the_plan_does_not_have(tmp_path):
    study, sites = load(tmp_path, cohort(), COX)
    asks = asks_of(study, sites)
    fit, given = asks[3], asks[3].parameters
    wrong = [replace(ask, step=ask.step + 1) for ask in asks[:3]]
    wrong += [replace(ask, parameters=np.append(ask.parameters, 0)) for ask in asks[:4]]
    wrong += [replace(fit, part="other"), replace(fit, step=1), replace(fit, step=10)]
    wrong += [replace(fit, parameters=np.concatenate([[11], given[1:], np.zeros(30)]))]
    for place, value in [(-1, 1e7), (4, 0), (7, -1), (7, 0.5), (7, 1e9), (slice(7, -3), 0)]:
        wrong.append(replace(fit, parameters=given.copy()))
        wrong[-1].parameters[place] = value
    for ask in wrong:
        with pytest.raises(Refusal):
            study.shape(ask)

"""Exact survival analyses against lifelines. All rows are generated."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from lifelines import CoxPHFitter, KaplanMeierFitter
from lifelines.datasets import load_lung, load_rossi, load_stanford_heart_transplants
from lifelines.statistics import multivariate_logrank_test

from flower_secure.analyses.survival import exact
from flower_secure.errors import FileError, Refusal, SettingError
from tests.studies import asks_of, load, pooled, rehearse

CURVES = {"kind": "survival", "time": "months", "event": "died", "horizon": 60, "by": "arm"}
COX = CURVES | {"covariates": ["age", "arm"]}
ONE_CURVE = {key: CURVES[key] for key in CURVES.keys() - {"by"}}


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
    result = rehearse(tmp_path, frame, COX | {"strata": "site"}, site_column="site", min_cell=3)
    data = result.analyses["a0"]
    assert [term["term"] for term in data["terms"]] == ["age", "arm: B", "arm: C"]
    np.testing.assert_allclose(estimates(data), lifelines_cox(frame, ["site"]), atol=1e-6, rtol=0)
    assert result.sums <= 10


@pytest.mark.parametrize(("seed", "step"), list(enumerate([1, 0.1, 12, 1 / 7, 1e-6])))
def test_curves_test_and_pooled_cox_match_lifelines(tmp_path, seed, step):
    frame = cohort(seed, step=step)
    result = rehearse(tmp_path, frame, COX, site_column="site", min_cell=3)
    data, peer, rows = result.analyses["a0"], lifelines_cox(frame), to_horizon(frame)
    assert (np.abs(estimates(data) - peer) < 1e-3 * peer[1]).all()
    p = multivariate_logrank_test(rows.months, rows.arm, rows.died).p_value
    assert data["log_rank_p"] == pytest.approx(p, rel=1e-6 if step > 1e-6 else 1e-2)
    for arm, group in rows.groupby("arm"):
        curve, fit = data["curves"][arm], KaplanMeierFitter().fit(group.months, group.died)
        times = curve["time"][1:]
        theirs = pd.concat([fit.survival_function_, fit.confidence_interval_], axis=1).asof(times)
        ours = np.array([curve[key][1:] for key in ("survival", "low", "high")]).T
        np.testing.assert_allclose(ours, theirs, atol=5.1e-4)
        for time, at_risk in zip(curve["time"], curve["at_risk"], strict=True):
            assert at_risk in (None, (group.months >= time).sum())
        # Where the curve stays at a half, lifelines takes one end and R the middle.
        ends = [fit.percentile(0.5 + side) for side in (1e-9, -1e-9)]
        assert curve["median"] == pytest.approx(np.mean(ends), rel=1e-3)
    assert not result.findings["a0"].charts[0].steps


def test_numbers_at_risk_count_those_who_leave_at_that_time(tmp_path):
    months = np.repeat([1, 2, 3, 4], 40)
    frame = pd.DataFrame({"months": months, "died": np.arange(160) % 2})
    curve = found(tmp_path, frame, ONE_CURVE).data["curves"]["all"]
    at_risk = dict(zip(curve["time"], curve["at_risk"], strict=True))
    assert [at_risk[time] for time in (0, 1, 1.5, 2, 4)] == [160, 160, 120, 120, 40]
    assert curve["time"][-1] == 4


@pytest.mark.parametrize(("later", "median"), [(1, 75.5), (0, 50)])
def test_a_median_on_a_flat_is_rs(tmp_path, later, median):
    frame = pd.DataFrame({"months": np.r_[1:51, 101:151], "died": [1] * 50 + [later] * 50})
    data = found(tmp_path, frame, ONE_CURVE | {"horizon": 200}).data
    assert data["curves"]["all"]["median"] == median


@pytest.mark.parametrize("strata", ["none", "site"])
def test_no_horizon_past_the_data_schema_or_rounding_error_changes_a_result(tmp_path, strata):
    frame, results = cohort(step=0.1), []
    entered = np.random.default_rng(0).uniform(0, 90, 300)
    inexact = frame.assign(months=(frame.months + entered) - entered)
    assert inexact.months.nunique() > frame.months.nunique()
    schema = """format = 1
    columns = [
        {{ name = "arm", type = "category", categories = ["A", "B", "C"] }},
        {{ name = "died", type = "category", categories = ["0", "1"] }},
        {{ name = "months", type = "number", range = [-1, 500] }},
        {{ name = "age", type = "number", {} }},
    ]"""
    for rows, horizon, age in [
        (frame, 500, "range = [0, 120]"),
        (frame, 999_999, "range = [0, 1e12]"),
        (inexact, 500, "range = [50, 70], centre = 51, spread = 1e-4"),
    ]:
        (tmp_path / "schema.toml").write_text(schema.format(age))
        analysis = COX | {"horizon": horizon, "strata": strata}
        data = found(tmp_path, rows.drop(columns="site"), analysis, schema="schema.toml").data
        results.append(data | {"horizon": None})
    assert results[0]["terms"][0]["se"] > 0
    assert results[0] == results[1] == results[2]


def test_a_trial_with_weekly_ties_has_coxs_ratios(tmp_path):
    rows = load_rossi()[["week", "arrest", "age", "fin"]]
    keys = {"time": "week", "event": "arrest", "covariates": ["age", "fin"]}
    peer = CoxPHFitter().fit(rows, "week", "arrest", fit_options={"r_precision": 1e-15})
    ours = estimates(found(tmp_path, rows, ONE_CURVE | keys).data)
    np.testing.assert_allclose(ours, [peer.params_, peer.standard_errors_], rtol=1e-4)


def test_joined_bins_stay_close_to_cox_or_are_refused(tmp_path, monkeypatch):
    frame = cohort(patients=1000, step=1e-6)
    peer = lifelines_cox(frame)
    monkeypatch.setattr(exact, "_MOST_TIMES", 300)
    ours = estimates(found(tmp_path, frame, min_cell=3).data)
    assert (np.abs(ours - peer) < 0.1 * peer[1]).all()
    crammed = frame.assign(months=50 + frame.months / 1e6)
    assert 'use strata = "site"' in found(tmp_path, crammed).error
    assert found(tmp_path, crammed, COX | {"strata": "site"}).error is None


def test_groups_are_compared_at_one_time_and_a_covariate_changes_no_curve(tmp_path):
    lung = load_lung().rename(columns={"time": "months", "status": "died", "sex": "arm"})
    lung, curves = lung[["months", "died", "arm", "meal.cal"]], CURVES | {"horizon": 1022}
    plain = found(tmp_path, lung, curves)
    adjusted = found(tmp_path, lung, curves | {"covariates": ["meal.cal"]}).data
    assert all(adjusted[key] == plain.data[key] for key in ("n", "curves", "log_rank_p"))
    assert adjusted["left_out_of_model"] == 47
    # As R's survfit gives them.
    assert [curve["median"] for curve in adjusted["curves"].values()] == [270, 426]
    (time,) = {row[4] for row in plain.listings[0].rows}
    assert 365 < float(time) < lung.groupby("arm").months.max().min()


@pytest.mark.parametrize("seed", range(30))
def test_no_two_figures_of_a_curve_differ_by_a_few_patients(seed):
    generator, starts = np.random.default_rng(seed), np.arange(60.0)
    counts = generator.poisson(generator.choice([0.05, 0.5, 3, 12], (2, 1)), (2, 60)) * 1.0
    counts[0, -1] += generator.choice([0, 30])
    censored, events = counts
    curve = exact.LifeTable(starts, censored, events, starts[1::2], 10).curve(starts, 0)
    places = curve.time[1:].astype(int)
    counted = places[~np.isnan(curve.at_risk[1:])]
    known = [*np.diff([0, *events.cumsum()[places], events.sum()] if len(places) else [])]
    known += [*np.diff([0, *censored.cumsum()[counted - 1]]), *-np.diff(curve.at_risk)]
    known += [*curve.at_risk[1:], curve.events, curve.patients - curve.events]
    known += [curve.patients - curve.events - censored[:at].sum() for at in counted]
    for at, survival, at_risk in zip(places, curve.survival[1:], curve.at_risk[1:], strict=True):
        if not censored[:at].any():
            known.append(round(at_risk - curve.patients * survival, 6))
    assert not any(0 < count < 10 for count in known)


def test_follow_up_in_several_rows_stops_until_the_plan_takes_the_first(tmp_path):
    heart = load_stanford_heart_transplants()
    frame = heart.assign(months=heart.stop - heart.start, died=heart.event)
    frame, keys = frame[["id", "months", "died"]], {"patient_column": "id"}
    assert "69 patients have several rows" in found(tmp_path, frame, ONE_CURVE, **keys).error
    first = found(tmp_path, frame, ONE_CURVE | {"rows": "first"}, **keys)
    assert first.data == found(tmp_path, frame.drop_duplicates("id"), ONE_CURVE, **keys).data
    assert "first row was used" in first.methods


@pytest.mark.parametrize(
    "values", [("alive", "relapse", "death"), ("censored", "pcm", "death"), ("0", "1", "2")]
)
def test_a_further_cause_stops_until_the_plan_censors_it(tmp_path, values):
    frame = cohort()
    plain = found(tmp_path, frame, CURVES).data
    causes = frame.assign(died=np.take(values, frame.died + 2 * (frame.died < frame.index % 2)))
    analysis = CURVES | {"positive": [values[1]]}
    with pytest.raises(SettingError, match=f"censored.*'{values[2]}'.* further causes"):
        load(tmp_path, causes, analysis)
    with pytest.raises(SettingError, match="not the event"):
        load(tmp_path, causes, analysis | {"censored": values[1:]})
    result = found(tmp_path, causes, analysis | {"censored": [values[2]]})
    assert result.data == plain
    assert f"censored at '{values[2]}'" in " ".join(result.warnings)


@pytest.mark.parametrize("epsilon", ["exact", 50.0])
def test_so_does_one_in_a_column_of_numbers(tmp_path, epsilon):
    frame = pd.DataFrame({"months": np.arange(600) % 50 + 1, "died": np.arange(600) % 3})
    columns = [f'{{ name = "{name}", type = "number", range = [0, 50] }}' for name in frame]
    (tmp_path / "schema.toml").write_text(f"format = 1\ncolumns = [{', '.join(columns)}]")
    analysis, keys = ONE_CURVE | {"positive": [1]}, {"schema": "schema.toml", "epsilon": epsilon}
    assert "may be another cause" in found(tmp_path, frame, analysis, **keys).error
    data = found(tmp_path, frame, analysis | {"censored": [2]}, **keys).data
    assert data["events"] == pytest.approx(200, abs=5)


def test_cdiscs_censoring_flag_is_not_taken_for_the_event(tmp_path):
    frame, analysis = cohort(), CURVES | {"event": "CNSR"}
    flagged = frame.assign(CNSR=1 - frame.died)
    with pytest.raises(SettingError, match="CNSR"):
        load(tmp_path, flagged, analysis)
    data = found(tmp_path, flagged, analysis | {"positive": [0]}).data
    assert data == found(tmp_path, frame, CURVES).data


def test_two_dates_give_the_result_of_their_difference_in_the_earliest_row(tmp_path):
    frame = cohort().assign(mrn=range(300))
    start = pd.Timestamp("2019-12-01") + pd.to_timedelta(frame.mrn * 431, unit="min")
    dated = frame.assign(start=start, end=start + pd.to_timedelta(frame.months, unit="D"))
    later = dated[:50].assign(start=pd.Timestamp("2024-01-01"), end=pd.Timestamp("2024-01-02"))
    dated = pd.concat([later, dated]).drop(columns="months")
    for name in ("start", "end"):
        dated[name] = dated[name].dt.strftime("%d/%m/%Y %H:%M")
    keys = {"patient_column": "mrn", "site_column": "site", "min_cell": 3}
    analysis = COX | {"strata": "site", "rows": "first"}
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
    data = result.data
    assert [data[key] for key in ("n", "left_out", "left_out_of_model", "events")] == [297] + [
        None
    ] * 3
    assert [count for _, count in result.excluded] == ["fewer than 10"] * 2
    # The curve's fall, the test and the ratio's interval would each tell of the two deaths.
    assert (data["curves"]["C"]["events"], data["curves"]["C"]["time"]) == (None, [0])
    assert [term["se"] is None for term in data["terms"]] == [False, False, True]
    rest = to_horizon(frame[frame.arm != "C"].dropna(subset=["arm", "months", "died"]))
    p = multivariate_logrank_test(rest.months, rest.arm, rest.died).p_value
    assert data["log_rank_p"] == pytest.approx(p)
    assert ["'arm: C'" in result.warnings[0], "leave out 'C'" in result.warnings[1]] == [True] * 2
    json.dumps(result.data, allow_nan=False)


def test_include_and_reference_choose_the_levels(tmp_path):
    frame, analysis = cohort(), COX | {"reference": {"arm": "C"}}
    data = found(tmp_path, frame, analysis, include={"arm": ["B", "C"]}, min_cell=3).data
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
    data = rehearse(tmp_path, frame, COX, site_column="site", min_cell=3).analyses["a0"]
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
        (
            {"arm": lambda f: f.arm.mask(FIRST_ROWS, "D")},
            {},
            "group '(other)' has fewer than 10",
            0,
        ),
        ({"x": FIRST_ROWS * 1}, {}, "fewer than 10 patients (min-cell) have the level 'x: 1'", 0),
        (
            {"age": lambda f: f.age.mask(f.arm == "C")},
            {},
            "no patient in the model has the level 'arm: C'",
            0,
        ),
        ({"died": lambda f: f.died * (f.arm != "C")}, {}, "'arm: C' has no events", 0),
        ({"x": lambda f: 2 * f.age + 1}, {}, "'age', 'x' are collinear", 3),
        ({"x": lambda f: f.site % 2}, BY_SITE, "'x: 1' does not vary", 3),
        ({"x": lambda f: f.age.mask(FIRST_ROWS, 1e19)}, {}, "too large to be summed", 1),
        ({"x": lambda f: (f.months < 9) * 1}, BY_SITE, "separated by 'x: 1'", 10),
        ({"x": lambda f: (f.months < 9) * 1}, {}, "separate", 18),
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
    analysis = ONE_CURVE | {"covariates": list(wide)}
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
        ({"strata": ["arm"], "covariates": ["age"]}, {"epsilon": 1.0}, 'unless epsilon = "exact"'),
        ({"strata": ["arm"]}, {}, "another column than those of strata"),
        ({"strata": "arm"}, {}, "a list of columns"),
        ({"entry": "age"}, {"epsilon": 1.0}, 'unless epsilon = "exact"'),
        ({"entry": "age", "weights": {"treatment": "arm", "covariates": ["age"]}}, {}, "weights"),
        ({"weights": {"treatment": "died", "covariates": ["age"]}}, {}, "the time and the event"),
        ({"competing": [1]}, {}, "not the event"),
        ({"at": [61]}, {}, "up to the horizon"),
        ({"per": {"arm": 2}}, {}, "a number among the covariates"),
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
    wrong = [replace(ask, step=ask.step + 1) for ask in asks if ask.step < 3]
    wrong += [replace(ask, parameters=np.append(ask.parameters, 0)) for ask in asks]
    wrong += [replace(asks[-1], **change) for change in ({"part": "x"}, {"step": 2}, {"step": 20})]
    parts = {ask.part: ask for ask in asks}
    # A grid follows its number of bins, and in a fit that follows three means and three sizes.
    grids = {"fine times": 1, "times": 1, "offsets": 1, "points": 7, "moments": 7}
    changes = [(part, at + step, 50) for part, at in grids.items() for step in (0, 1)]
    for part, place, value in [
        *changes,
        ("points", -1, 1e7),
        ("points", 4, 0),
        ("moments", -4, -1),
    ]:
        wrong.append(replace(parts[part], parameters=parts[part].parameters.copy()))
        wrong[-1].parameters[place] = value
    for ask in wrong:
        with pytest.raises(Refusal):
            study.shape(ask)

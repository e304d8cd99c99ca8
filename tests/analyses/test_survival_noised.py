"""Survival analyses under DP. All rows are generated."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from lifelines import CoxPHFitter, KaplanMeierFitter

from benchmarks.survival_designs import COVARIATES, EFFECTS, HORIZON, Cohort
from flower_secure.analyses.survival.noised import BINS, CELLS, Histogram
from flower_secure.errors import Refusal
from tests.studies import asks_of, load, pooled, rehearse

CURVES = {"kind": "survival", "time": "days", "event": "died", "horizon": HORIZON, "by": "arm"}
MODEL = CURVES | {"covariates": ["age", "sex"]}


def draw(patients=3000, **design):
    return Cohort(**design).draw(patients, np.random.default_rng(0))


def found(folder, frame, analysis=MODEL, epsilon=1.0):
    return pooled(*load(folder, frame, analysis, epsilon=epsilon, hospitals=5))["a0"]


def test_with_little_noise_the_ratios_are_coxs_whatever_the_baseline(tmp_path):
    frame = draw(shape=0.6, uneven=3, hazard=1)
    data = found(tmp_path, frame, CURVES | {"covariates": ["age", "arm"]}, 1000.0).data
    rows = frame.assign(died=frame.died * (frame.days <= HORIZON), arm=frame.arm == "B")
    peer = CoxPHFitter().fit(rows[["age", "arm", "days", "died"]], "days", "died")
    ours = np.array([(term["estimate"], term["se"]) for term in data["terms"]]).T
    assert (np.abs(ours[0] - peer.params_) < peer.standard_errors_).all()
    np.testing.assert_allclose(ours[1], peer.standard_errors_, rtol=0.3)


def test_times_on_the_bins_edges_give_kaplan_meiers_curve(tmp_path):
    frame = draw(step=HORIZON / BINS, losses=2, hazard=1)
    curve = found(tmp_path, frame, CURVES, 1000.0).data["curves"]["A"]
    rows = frame[frame.arm == "A"]
    peer = KaplanMeierFitter().fit(rows.days, rows.died).predict(curve["time"])
    np.testing.assert_allclose(curve["survival"], peer, atol=0.002)


def test_numbers_at_risk_are_those_still_followed(tmp_path):
    frame = draw(losses=2)
    curve = found(tmp_path, frame, CURVES, 1000.0).data["curves"]["A"]
    still = [(frame.days[frame.arm == "A"] > time).sum() for time in curve["time"]]
    np.testing.assert_allclose(curve["at_risk"], still, atol=20)


def test_the_test_and_the_bands_allow_for_the_noise():
    generator, rejected, covered = np.random.default_rng(0), [], []
    chances = np.zeros(CELLS)
    chances[:BINS], chances[-1] = 0.02 * 0.98 ** np.arange(BINS), 0.98**BINS
    for _ in range(300):
        cells = generator.multinomial(2500, chances, 2) + generator.normal(0, 10, (2, CELLS))
        histogram = Histogram(cells, 10.0, np.arange(BINS + 1))
        curve = histogram.curve(0)
        assert (np.diff(curve.survival) <= 0).all()
        rejected.append(histogram.log_rank_p([0, 1]) < 0.05)
        covered.append(curve.low[-1] < 0.98**BINS < curve.high[-1])
    assert 0.02 < np.mean(rejected) <= 0.08
    assert 0.92 < np.mean(covered) < 0.99


def test_a_patients_part_is_their_own_and_the_shares_fit_the_budget(tmp_path):
    frame = draw(600).assign(mrn=np.arange(600) % 500)
    frame.loc[:2, ["days", "age"]] = [(-5, 60), (np.nan, 60), (100, 1e300)]
    analysis, frame.loc[3, "age"] = MODEL | {"rows": "first"}, np.nan
    frame.loc[4, "age"] = np.nan
    study, sites = load(tmp_path, frame, analysis, epsilon=1.0, patient_column="mrn", hospitals=2)
    asks, site = asks_of(study, sites), sites[0]
    assert sum(study.shape(ask).share for ask in asks) == pytest.approx(1)
    is_early = np.isin(site.patients, site.patients[:20])
    parts = [site, site.take(np.flatnonzero(is_early)), site.take(np.flatnonzero(~is_early))]
    respondents = [study.respondent(part) for part in [*parts, site.take(np.arange(0))]]
    for ask in asks:
        whole, some, rest, none = (each.total(ask, study.shape(ask)) for each in respondents)
        np.testing.assert_allclose(whole, some + rest, atol=1e-9)
        assert whole.any()
        assert not none.any()


def test_a_negative_duration_adds_only_to_its_count(tmp_path):
    frame = draw()
    frame.loc[:1, "days"] = -3.5
    study, sites = load(tmp_path / "few", frame, MODEL, epsilon=1.0)
    assert pooled(study, sites)["a0"].error is None
    bad = study.respondent(sites[0].take(np.arange(1)))
    totals = np.concatenate([bad.total(ask, study.shape(ask)) for ask in asks_of(study, sites)])
    assert totals[totals != 0] == pytest.approx([1])
    frame.loc[:99, "days"] = -3.5
    assert "negative duration ('days' is below 0)" in found(tmp_path / "many", frame).error


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        (draw().assign(died=0), "no events"),
        (draw().assign(days=lambda rows: rows.days.where(rows.index < 20)), "swamps the number"),
    ],
)
def test_no_result_gives_its_cause(tmp_path, frame, cause):
    assert cause in found(tmp_path, frame).error


def test_what_the_noise_swamps_gets_no_number(tmp_path):
    frame = draw().assign(twin=lambda rows: 2 * rows.age)
    frame.loc[:2, "arm"] = "C"
    result = found(tmp_path, frame, CURVES | {"covariates": ["age", "twin", "sex"]})
    age, twin, sex = result.data["terms"]
    assert {*age.values(), *twin.values()} == {"age", "twin", None}
    assert sex["se"] > 0
    assert list(result.data["curves"]) == ["A", "B"]
    assert "leave out '(other)'" in result.warnings[1]
    assert "'twin'" in result.warnings[0]
    json.dumps(result.data, allow_nan=False)


@pytest.mark.parametrize("shape", [1, 0.4])
def test_a_horizon_far_past_the_follow_up_biases_nothing(tmp_path, shape):
    frame = draw(hazard=3, losses=3, shape=shape)
    result = found(tmp_path, frame, CURVES | {"horizon": 1e7}, 20.0)
    curve, rows = result.data["curves"]["A"], frame[frame.arm == "A"]
    peer = KaplanMeierFitter().fit(rows.days, rows.died)
    np.testing.assert_allclose(curve["survival"][1:], peer.predict(curve["time"][1:]), atol=0.015)
    assert len(curve["time"]) > 5
    assert curve["time"][-1] <= rows.days.max()
    assert peer.predict(curve["median"]) == pytest.approx(0.5, abs=0.02)
    assert "before the horizon" in result.warnings[-1]
    assert len({row[4] for row in result.listings[0].rows}) == 1


def test_what_one_bin_hides_is_not_estimated(tmp_path):
    frame = draw(hazard=3, losses=3).assign(days=lambda rows: 1100 + rows.days / 1000)
    assert "one of the 10 time bins" in found(tmp_path, frame, CURVES, 20.0).error
    result = found(tmp_path, frame.assign(died=1), CURVES, 20.0)
    assert result.data["curves"]["A"]["median"] is None
    assert "no median for 'A', 'B'" in result.warnings[-1]


def test_a_covariates_missing_values_change_no_curve(tmp_path):
    frame = draw()
    whole = found(tmp_path, frame, epsilon=5.0).data
    lacking = found(tmp_path, frame.assign(age=frame.age.mask(frame.days < 1000)), epsilon=5.0).data
    assert lacking["curves"] == whole["curves"]
    assert lacking["left_out_of_model"] == pytest.approx((frame.days < 1000).sum(), abs=40)


def test_several_rows_stop_the_analysis_by_their_noised_count(tmp_path):
    frame = draw().assign(mrn=np.arange(3000) % 2950)
    result = pooled(*load(tmp_path, frame, CURVES, epsilon=1.0, patient_column="mrn"))["a0"]
    assert "patients have several rows" in result.error


def test_a_rehearsal_forecasts_and_counts_patients_not_rows(tmp_path):
    frame = draw(1500).assign(mrn=range(1500))
    analysis = MODEL | {"rows": "first"}
    result = rehearse(tmp_path, pd.concat([frame] * 2), analysis, epsilon=4.0, patient_column="mrn")
    assert result.analyses["a0"]["n"] == pytest.approx(1500, abs=150)
    assert "percentage points" in result.outside.forecast[0]
    assert "times as wide" in " ".join(result.outside.forecast)


def test_a_skewed_covariate_with_a_bent_effect_gets_coxs_ratio(tmp_path):
    random = np.random.default_rng(0)
    nodes = np.minimum(50, random.lognormal(1, 1, 3000)).round()
    effect = np.log1p(nodes)
    days = random.exponential(3 * HORIZON / np.exp(effect)).round() + 1
    frame = draw().assign(nodes=nodes, days=days, died=1)
    analysis = CURVES | {"covariates": ["nodes"]}
    (exact,) = found(tmp_path / "exact", frame, analysis, "exact").data["terms"]
    study, sites = load(tmp_path, frame, analysis, epsilon=3.0)
    for seed in range(5):
        (term,) = pooled(study, sites, seed)["a0"].data["terms"]
        assert term["low"] < exact["estimate"] < term["high"]
        assert term["estimate"] == pytest.approx(exact["estimate"], rel=0.5)


def test_a_site_refuses_a_clock_that_is_out_of_bounds(tmp_path):
    study, sites = load(tmp_path, draw(), MODEL, epsilon=1.0)
    first, _, times, fit = asks_of(study, sites)[:4]
    wrong = [
        replace(times, parameters=times.parameters[::-1]),
        replace(first, parameters=np.ones(1)),
    ]
    wrong += [replace(fit, parameters=fit.parameters[:size]) for size in (0, BINS + 2, -1)]
    for place, value in [(0, -1), (0, 1e3), (BINS, 5), (BINS, 1.5), (BINS + 1, BINS + 1)]:
        wrong.append(replace(fit, parameters=fit.parameters.copy()))
        wrong[-1].parameters[place] = value
    for ask in wrong:
        with pytest.raises(Refusal):
            study.shape(ask)


@pytest.mark.slow
def test_intervals_for_hazard_ratios_cover(tmp_path):
    studies, analysis = 40, CURVES | {"covariates": COVARIATES}
    study, tables = load(tmp_path, draw(5000 * studies), analysis, epsilon=1.0, hospitals=5)
    covered, errors = [], []
    for number in range(studies):
        sites = [table.take(np.arange(number, len(table), studies)) for table in tables]
        for term in pooled(study, sites, number)["a0"].data["terms"]:
            if term["se"]:
                covered.append(term["low"] < EFFECTS.get(term["term"], 0) < term["high"])
                errors.append((term["estimate"] - EFFECTS.get(term["term"], 0)) / term["se"])
    assert len(covered) > 6 * studies
    assert np.mean(covered) >= 0.93
    # Nor are they much wider than the estimates' scatter calls for.
    assert np.std(errors) > 0.5

"""A frozen model's figures, beside those of the pooled rows. All rows are generated."""

import hashlib
import io
import shutil

import numpy as np
import pandas as pd
import pytest

from benchmarks.papers.validation import FIGURES, errors_apart, pairs, peer
from flower_secure.analyses import rehearse_study
from flower_secure.analyses.study.plan import read_plan, standalone_text
from flower_secure.analyses.study.study import Study
from flower_secure.errors import FileError, SettingError
from flower_secure.sums.bounded.inquiry import Protection
from flower_secure.training.scoring import score_file
from tests.studies import SCORE, load, pooled, tumours, write_model, write_study

MODEL = {"kind": "validation", "model": str(SCORE)}
TIMED = MODEL | {"time": "rfstime", "event": "status", "horizon": 1826}
YES_NO = MODEL | {"outcome": "status"}


def rows(size=1500, seed=0):
    frame = tumours(size, seed)
    bands = pd.cut(frame["size"], [0, 20, 50, 999], labels=["<=20", "20-50", ">50"])
    return frame.assign(size=bands.astype(str), grade=frame.grade.clip(2))


def by_peer(folder, frame, analysis):
    frame.to_csv(folder / "all.csv", index=False)
    risks = pd.read_csv(io.StringIO(score_file(SCORE, folder / "all.csv")[0])).risk.to_numpy()
    times = frame.rfstime.to_numpy() if "time" in analysis else np.ones(len(frame))
    return peer(risks, times, frame.status.to_numpy(), analysis.get("horizon", 1))


def unrounded(study, sites):
    return pooled(Study(study.plan, study.given_schema, Protection()), sites)["a0"].data


@pytest.mark.parametrize(
    ("analysis", "unit"), [(YES_NO, 1), (TIMED, 1), (TIMED | {"horizon": 5}, 365)]
)
def test_exact_figures_are_those_of_the_pooled_rows(tmp_path, analysis, unit):
    frame = rows()
    frame["rfstime"] = np.ceil(frame.rfstime / unit)
    found = unrounded(*load(tmp_path, frame, analysis))
    assert len(found["decision_curve"]) > 5
    for key, figure, value in pairs(found, by_peer(tmp_path, frame, analysis)):
        assert errors_apart(figure, value) < 0.1, key
    assert found["n"] == sum(group["n"] for group in found["calibration"]) == len(frame)


def test_intervals_are_as_wide_as_new_samples_vary(tmp_path):
    study, sites = load(tmp_path, rows(), TIMED, hospitals=2)
    draw, site = np.random.default_rng(0).integers, sites[0]
    samples = (site.take(draw(len(site), size=len(site))) for _ in range(40))
    runs = []
    for sample in samples:
        sample.patients[:] = range(len(sample))
        runs.append(unrounded(study, [sample]))
    for key in FIGURES:
        figures = pd.DataFrame(run[key] for run in runs)
        error = (figures.high - figures.low).mean() / 3.92
        assert 0.75 < error / figures.estimate.std() < 1.5, key


@pytest.mark.parametrize(
    ("analysis", "unit", "size"),
    [(YES_NO, 1, 1500), (TIMED, 1, 1500), (TIMED | {"horizon": 5}, 365, 8000)],
)
def test_intervals_under_dp_hold_the_pooled_figures(tmp_path, analysis, unit, size):
    frame = rows(size)
    frame["rfstime"] = np.ceil(frame.rfstime / unit)
    study, sites = load(tmp_path, frame, analysis, epsilon=0.5)
    truth = by_peer(tmp_path, frame, analysis)
    runs = [pooled(study, sites, seed)["a0"].data for seed in range(30)]
    for key in (key for key in FIGURES if runs[0][key]):
        assert np.mean([run[key]["low"] <= truth[key] <= run[key]["high"] for run in runs]) > 0.85
    assert np.median([run["auc"]["high"] - run["auc"]["low"] for run in runs]) < 0.2


def test_a_rare_risk_is_not_given_away_by_its_groups_mean(tmp_path):
    schema = 'format = 1\ncolumns = [{ name = "arm", type = "category", categories = [1, 2, 3] }]'
    write_model(tmp_path / "m.safetensors", schema, ["arm"], [0, -1, 1, 3])
    own, found = {"kind": "validation", "model": "m.safetensors", "outcome": "died"}, []
    for few in (1, 4):
        arms = np.repeat([1, 2, 3], [600, 600 - few, few])
        frame = pd.DataFrame({"arm": arms, "died": np.arange(1200) % 3 < np.minimum(arms, 2)})
        found.append(pooled(*load(tmp_path, frame, own))["a0"].data)
    assert len(found[0]["calibration"]) == 2
    assert found[0] == found[1]


def test_the_models_bytes_are_in_the_hash_and_in_the_text_that_an_approval_keeps(tmp_path):
    saved = shutil.copy(SCORE, tmp_path / "m.safetensors")
    path, files = write_study(tmp_path, rows(400), YES_NO | {"model": saved.name})
    plan, result = read_plan(path), rehearse_study(path, files, out=tmp_path / "out")
    assert result.analyses["a0"]["model_sha256"] == hashlib.sha256(saved.read_bytes()).hexdigest()
    assert "Decision curve" in (tmp_path / "out/report.html").read_text()
    (kept := tmp_path / "out/kept.toml").write_text(standalone_text(path, plan))
    write_model(saved, 'format = 1\ncolumns = [{name = "age", type = "number", range = [0, 99]}]')
    assert read_plan(kept).digest == plan.digest != read_plan(path).digest


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model": "none.safetensors"}, "cannot be read"),
        ({"model": "hospital-0.csv"}, "cannot be read as a safetensors file"),
        ({"model": str(SCORE.with_name("withheld.safetensors"))}, 'kind = "prediction"'),
        ({"outcome": "status"}, "either outcome, or time"),
        ({"columns": {"weight": "age"}}, "the model does not read"),
        ({"columns": {"size": "grade"}}, "merged into one of the model's"),
        ({"event": "hormon"}, "apart from the time"),
        ({"event": "cause", "positive": ["relapse"]}, "may be another cause"),
    ],
)
def test_what_cannot_work_is_refused_before_any_sum(tmp_path, change, cause):
    frame = rows(300).assign(cause=["relapse", "stroke", "censored"] * 100)
    with pytest.raises((FileError, SettingError), match=cause):
        load(tmp_path, frame, TIMED | change)


@pytest.mark.parametrize(
    ("change", "keys", "cause"),
    [
        ({"horizon": 99999}, {}, "followed to the horizon"),
        ({"horizon": 2}, {}, "the outcome"),
        ({"time": "early"}, {}, "a negative time"),
        ({}, {"patient_column": "pair"}, "several rows"),
    ],
)
def test_rows_that_give_no_answer_stop_it(tmp_path, change, keys, cause):
    frame = rows(400).eval("early = rfstime - 300").assign(pair=np.arange(400) // 2)
    assert cause in pooled(*load(tmp_path, frame, TIMED | change, **keys))["a0"].error

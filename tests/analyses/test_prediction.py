"""A study's risk model. All rows are generated."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from flower_secure.analyses.analysis import HELD_OUT
from flower_secure.analyses.prediction.report import figures_of_rows, weights_in
from flower_secure.analyses.study.rehearsal import forecast
from flower_secure.errors import Refusal, SettingError
from flower_secure.models.metrics import RiskHistogram
from flower_secure.sums.bounded.inquiry import Ask, Sum
from flower_secure.tables.lots import draw_lots
from flower_secure.training.scoring import score_file
from tests.studies import load, pooled, rehearse

RISK = {"kind": "prediction", "outcome": "died"}


def patients(count, seed=0, strength=1.0, base=-1.0, bend=0.0):
    rng = np.random.default_rng(seed)
    age, dose, ward = rng.normal(size=count), rng.normal(size=count), rng.integers(3, size=count)
    logits = base + strength * (age - 0.5 * dose + 0.7 * (ward == 1)) + bend * (dose**2 - 1)
    return pd.DataFrame(
        {
            "age": (60 + 10 * age).round(2),
            "dose": np.where(rng.random(count) < 0.1, np.nan, (5 + dose).round(3)),
            "ward": np.array(["A", "B", "C"])[ward],
            "died": np.where(rng.random(count) < expit(logits), "yes", "no"),
        }
    )


def rows_of(study, sites):
    """Return the terms, labels and weights of all rows, and which are held out."""
    rows = [study.analyses["a0"].training.examples(site) for site in sites]
    names = ("matrix", "outcome", "weights")
    parts = (np.concatenate([getattr(site, name) for site in rows]) for name in names)
    return *parts, np.concatenate([draw_lots(site, HELD_OUT) for site in sites]) < 0.25


def true_auc(study, sites, found):
    x, y, _, held = rows_of(study, sites)
    return roc_auc_score(y[held], x[held] @ weights_in(found))


def exchanges(study, site):
    """Run on one table without noise, and return each ask with its total."""
    seen, respondent = [], study.respondent(site)

    def add_up(ask):
        shape = study.shape(ask)
        seen.append((ask, respondent.total(ask, shape)))
        return Sum(seen[-1][1], study.protection.site_deviation(shape, 3), 3)

    study.run(lambda asks: [add_up(ask) for ask in asks])
    return seen


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    return load(tmp_path_factory.mktemp("private"), patients(4000), RISK, epsilon=1.0)


@pytest.mark.parametrize(("base", "strength"), [(-1, 1), (-6, 3), (0, 30)])
def test_an_exact_fit_is_ridge_regression_on_the_training_patients(tmp_path, base, strength):
    frame = patients(1500, base=base, strength=strength)
    frame["mrn"] = np.random.default_rng(0).integers(1000, size=len(frame))
    frame.loc[:40, "died"] = None
    study, sites = load(tmp_path, frame, RISK, patient_column="mrn")
    found = pooled(study, sites)["a0"]
    x, y, weights, held = rows_of(study, sites)
    oracle = LogisticRegression(solver="newton-cholesky", tol=1e-12)
    oracle.fit(x[~held, 1:], y[~held], weights[~held])
    assert weights_in(found) == pytest.approx([*oracle.intercept_, *oracle.coef_[0]], abs=1e-5)
    known = frame.dropna(subset="died")["mrn"].nunique()
    assert found.data["n"] + found.data["validation"]["n"] == known
    auc = roc_auc_score(y[held], x[held] @ weights_in(found), sample_weight=weights[held])
    assert found.data["auc"] == pytest.approx(auc, abs=0.01)
    risks = expit(x[held] @ weights_in(found))
    mean = np.average(risks, weights=weights[held])
    assert found.data["validation"]["mean_risk"] == pytest.approx(mean, abs=1e-5)


def test_a_noised_model_is_near_the_pooled_one_in_nine_sums(private):
    study, sites = private
    found = pooled(study, sites)["a0"]
    compared = study.analyses["a0"].compare(found, sites).data
    assert compared["study_auc"] == pytest.approx(true_auc(study, sites, found))
    assert compared["study_auc"] > compared["pooled_auc"] - 0.01 > 0.7
    assert found.data["auc_low"] < compared["study_auc"] < found.data["auc_high"]
    assert found.data["calibration_slope"] == pytest.approx(1, abs=0.3)
    assert (study.most_sums, found.warnings) == (9, [])


@pytest.mark.parametrize(("base", "strength"), [(-1, 3), (-5, 1.5)])
@pytest.mark.slow
def test_a_strong_noised_model_is_calibrated(tmp_path, base, strength):
    frame = patients(6000, base=base, strength=strength)
    study, sites = load(tmp_path, frame, RISK | {"held-out": 0}, epsilon=5.0)
    x, y, weights, _ = rows_of(study, sites)
    figures = figures_of_rows(x @ weights_in(pooled(study, sites)["a0"]), y, weights)
    assert figures["calibration_slope"] == pytest.approx(1, abs=0.08)
    assert figures["mean_risk"] == pytest.approx(figures["observed"], abs=0.01)


def test_training_and_validation_each_spend_the_budget_on_their_own_patients(private):
    study, sites = private
    shapes = pd.DataFrame(vars(study.shape(ask)) for ask, _ in exchanges(study, sites[0]))
    spent = shapes.groupby("among")["share"].sum().to_dict()
    assert spent == pytest.approx({(0, 0.25): 1, (0.25, 1): 1})


def test_no_patient_is_clipped_by_the_engine_whatever_their_rows(tmp_path):
    frame = patients(3000).assign(mrn=np.arange(3000) // 3)
    frame.loc[::7, "age"], frame.loc[::11, "died"] = 1e9 + frame.index[::7], None
    study, sites = load(tmp_path, frame, RISK | {"curves": True}, epsilon=5.0, patient_column="mrn")
    owners = np.unique(sites[0].patients, return_inverse=True)[1]
    seen = exchanges(study, sites[0])
    assert len(seen) == 16
    for ask, _ in seen:
        rows, shape = study.analyses["a0"].contribute(ask, sites[0]), study.shape(ask)
        clipped = rows.clipped_total(shape.length, owners, shape.bound)
        assert clipped == pytest.approx(rows.total(shape.length), abs=1e-4)
        nobody = sites[0].take(np.arange(0))
        assert not study.respondent(nobody).total(ask, shape).any()
        json.dumps(study.own_figures(nobody, [ask]))


@pytest.mark.parametrize(
    ("step", "part", "parameters"),
    [
        (0, "information", []),
        (0, "counts", [1]),
        (1, "gram", []),
        (1, "gradient", [0] * 7),
        (1, "gradient", [0] * 7 + [0] * 7),
        (1, "gradient", [1e6] * 7 + [1] * 7),
        (7, "gradient", [0] * 7 + [1] * 7),
        (3, "intercept", [0] * 7),
        (3, "validation", [0] * 7 + [1, 0.5]),
        (8, "validation", [0] * 7 + [1, 1]),
        (8, "validation", [0] * 7 + [1.5, 0.5]),
        (8, "sizes", [0] * 7 + [1, 0.5]),
        (8, "validation", [0] * 7 + [2, 0.6, 0.5]),
        (8, "validation", [0] * 7 + [60, *np.linspace(0.1, 0.9, 60)]),
    ],
)
def test_a_site_refuses_an_ask_outside_the_plan(private, step, part, parameters):
    study, _ = private
    assert study.shape(Ask(1, "gradient", np.array([0.0] * 7 + [1] * 7), "a0")).length == 7
    assert study.shape(Ask(8, "validation", np.array([0] * 7 + [1, 0.5]), "a0")).length == 7
    with pytest.raises(Refusal, match="no step of the approved plan"):
        study.shape(Ask(step, part, np.array(parameters, float), "a0"))


@pytest.mark.parametrize(
    ("held_out", "step", "part", "parameters"),
    [
        (0.25, 1, "score", [0, 0, 0, 0, 0, 0, 2, 0, 1, 2, 3]),
        (0.25, 1, "score", [0, 0, 0, 0, 0, 0, 0.5, 0, 1, 2, 3]),
        (0.25, 1, "score", [201, 0, 0, 0, 0, 0, 1, 0, 1, 2, 3]),
        (0.25, 0, "score", [0, 0, 0, 0, 0, 0, 1, 0, 1, 2, 3]),
        (0.25, 21, "score", [0, 0, 0, 0, 0, 0, 1, 0, 1, 2, 3]),
        (0.25, 1, "levels", []),
        (0.25, 0, "sizes", [0, 0, 0, 0, 0, 1, 0.5]),
        (0, 3, "validation", [0, 0, 0, 0, 0, 1, 0.5]),
        (0, 0, "held-out counts", []),
    ],
)
def test_nor_does_it_answer_one_in_an_exact_study(tmp_path, held_out, step, part, parameters):
    keys = {"covariates": ["age", "ward"], "held-out": held_out}
    study, _ = load(tmp_path, patients(120), RISK | keys)
    assert study.shape(Ask(1, "score", np.array([0.0] * 6 + [1, 0, 1, 2, 3]), "a0")).length == 5
    with pytest.raises(Refusal, match="no step of the approved plan"):
        study.shape(Ask(step, part, np.array(parameters, float), "a0"))


def test_the_errors_of_auc_and_slope_include_the_noise():
    rng, risks = np.random.default_rng(0), expit(np.linspace(-3, 1, 8))
    figures = []
    for _ in range(300):
        counts = rng.poisson([200 * (1 - risks), 200 * risks]) + rng.normal(0, 8, (2, 8))
        histogram = RiskHistogram(*counts, risks, 8.0)
        figures.append([histogram.auc(), histogram.slope()])
    estimates, errors = np.transpose(figures, (2, 0, 1))
    assert errors.mean(axis=0) == pytest.approx(estimates.std(axis=0), rel=0.15)
    assert estimates[:, 1].mean() == pytest.approx(1, abs=0.05)


def test_an_exact_study_asks_for_and_prints_nothing_of_few_patients(tmp_path):
    frame = patients(900)
    frame.loc[:5, "ward"] = "D"
    study, sites = load(tmp_path, frame, RISK | {"covariates": ["age", "ward"]}, hospitals=2)
    totals = {ask.part: total for ask, total in exchanges(study, sites[0])}
    # The rare level's term is the same for everyone, so it singles out nobody.
    assert 0 < totals["levels"][5] < 10
    assert not Sum(totals["information"], 0, 1).matrix()[-1].any()
    assert totals["validation"][:-1].reshape(3, -1)[:2].sum(axis=0).min() >= 10
    found = pooled(study, sites)["a0"]
    held = found.data["validation"]
    cells = [np.diff(held["roc"]["true_positive_rate"]) * held["events"]]
    cells += [[group["n"] * group["observed"] for group in held["calibration"]]]
    assert len(cells[1]) > 2
    assert not set(np.concatenate(cells).round()) & set(range(1, 10))
    assert "commonest" in found.warnings[0]


@pytest.mark.parametrize(
    ("count", "base", "keys", "epsilon", "cause"),
    [
        (300, -30, {}, "exact", "no patient in the model has the outcome in training"),
        (300, -4.5, {}, "exact", "fewer than 10 patients (min-cell) have the outcome"),
        (300, -30, {}, 1.0, "too few patients have the outcome to tell from the noise"),
        (50, 0, {"curves": True}, "exact", "each needs 3 patients"),
    ],
)
def test_where_there_is_no_model_there_is_one_line(tmp_path, count, base, keys, epsilon, cause):
    frame = patients(count, base=base)
    keys = {"covariates": ["age", "dose", "ward"], **keys}
    found = pooled(*load(tmp_path, frame, RISK | keys, epsilon=epsilon))["a0"]
    assert cause in found.error
    assert not found.files


def test_the_outcome_is_no_covariate(tmp_path):
    frame = patients(300).assign(relapsed=[0, 1] * 150)
    study, _ = load(tmp_path, frame, RISK, RISK | {"outcome": "relapsed"})
    assert [c.name for c in study.analyses["a0"].training.columns] == ["age", "dose", "ward"]
    with pytest.raises(SettingError, match="other columns than the outcome"):
        load(tmp_path, frame, RISK | {"covariates": ["age", "died"]})


@pytest.mark.slow
def test_a_useless_model_is_called_no_better_than_chance_before_and_after(tmp_path, private):
    study, sites = load(tmp_path, patients(3000, strength=0), RISK, epsilon=1.0)
    assert "no better than chance" in pooled(study, sites)["a0"].warnings[0]
    assert "no better than chance" in forecast(study, sites)[0][-1]
    lines, _ = forecast(*private)
    assert "expect an AUC of 0.7" in lines[0]
    assert "chance" not in " ".join(lines)


@pytest.mark.parametrize(("held_out", "why"), [(0, "held-out is 0"), (0.02, "Too few held-out")])
@pytest.mark.parametrize("epsilon", ["exact", 1.0])
@pytest.mark.slow
def test_a_model_that_is_not_validated_has_no_auc(tmp_path, held_out, why, epsilon):
    study, sites = load(tmp_path, patients(700), RISK | {"held-out": held_out}, epsilon=epsilon)
    found = pooled(study, sites)["a0"]
    assert found.data["auc"] is None
    assert why in found.warnings[0]
    assert found.files


@pytest.mark.parametrize("epsilon", ["exact", 1.0])
def test_curves_find_a_bend_and_the_saved_model_gives_the_same_risks(tmp_path, epsilon):
    frame = patients(4000, bend=1).assign(unread=np.arange(4000) % 7)
    frame.loc[0, "age"] = 500
    plain = RISK | {"covariates": ["ward", "dose", "age"]}
    study, sites = load(tmp_path, frame, plain | {"curves": True}, plain, epsilon=epsilon)
    curved, straight = pooled(study, sites).values()
    assert curved.data["auc"] > straight.data["auc"] + 0.02
    (tmp_path / "model").write_bytes(curved.files[".safetensors"])
    frame[["dose", "ward", "age"]].to_csv(tmp_path / "new.csv", index=False)
    scores = pd.read_csv(io.StringIO(score_file(tmp_path / "model", tmp_path / "new.csv")[0]))
    risks = expit(study.analyses["a0"].training.examples(sites[0]).matrix @ weights_in(curved))
    assert scores["risk"][::3].to_numpy() == pytest.approx(risks, abs=1e-6)


@pytest.mark.slow
def test_the_comparison_refits_each_of_the_largest_sites_alone_and_left_out(tmp_path):
    frame = patients(1500).assign(site=np.minimum(np.arange(1500) // 40, 11))
    study, sites = load(tmp_path, frame, RISK, site_column="site")
    compared = study.analyses["a0"].compare(pooled(study, sites)["a0"], sites)
    assert "Only the 10 largest of 12 sites" in compared.listings[1].note
    x, y, _, held = rows_of(study, sites)
    own = np.repeat([site.name == "11" for site in sites], list(map(len, sites)))
    (figures,) = [each for each in compared.data["sites"] if each["site"] == "11"]
    for key, training, test in (("alone_auc", own, held), ("left_out_auc", ~own, own)):
        model = LogisticRegression(tol=1e-8).fit(x[training & ~held], y[training & ~held])
        auc = roc_auc_score(y[test], model.decision_function(x[test]))
        assert figures[key] == pytest.approx(auc, abs=1e-3)


@pytest.mark.parametrize("epsilon", ["exact", 1.0])
@pytest.mark.slow
def test_a_rehearsal_with_a_site_of_three_leaves_each_site_its_own_figures(tmp_path, epsilon):
    frame = patients(1503).assign(site=np.arange(1503) // 750)
    result = rehearse(tmp_path, frame, RISK, epsilon=epsilon, site_column="site")
    study, sites = load(tmp_path, frame, RISK, epsilon=epsilon, site_column="site")
    own = result.outside.own
    assert own["0"]["a0"]["auc"] == pytest.approx(true_auc(study, sites[:1], result.findings["a0"]))
    assert sum(group["n"] for group in own["0"]["a0"]["calibration"]) == own["0"]["a0"]["n"]
    assert own["2"]["a0"]["n"] <= 3
    assert result.sums <= 9
    json.dumps([result.as_json(), own], allow_nan=False)

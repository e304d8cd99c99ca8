"""A study's risk model. All rows are generated."""

import io
import json

import numpy as np
import pandas as pd
import pytest
import tomli_w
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
from tests.studies import asks_of, load, pooled, rehearse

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
    named = RISK | {"covariates": ["age", "dose", "ward"]}
    study, sites = load(tmp_path, frame, named, patient_column="mrn", min_cell=1)
    found = pooled(study, sites)["a0"]
    x, y, weights, held = rows_of(study, sites)
    oracle = LogisticRegression(solver="newton-cholesky", tol=1e-12)
    oracle.fit(x[~held, 1:], y[~held], weights[~held])
    assert weights_in(found) == pytest.approx([*oracle.intercept_, *oracle.coef_[0]], abs=0.005)
    known = frame.dropna(subset="died")["mrn"].nunique()
    assert found.data["n"] + found.data["validation"]["n"] == known
    auc = roc_auc_score(y[held], x[held] @ weights_in(found), sample_weight=weights[held])
    assert found.data["auc"] == pytest.approx(auc, abs=0.01)
    risks = expit(x[held] @ weights_in(found))
    mean = np.average(risks, weights=weights[held])
    assert found.data["validation"]["mean_risk"] == pytest.approx(mean, abs=5e-4)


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


@pytest.mark.parametrize("has_ids", [False, True])
def test_training_and_validation_each_spend_the_budget_on_their_own_patients(tmp_path, has_ids):
    keys = {"epsilon": 5.0, "patient_column": "mrn"} if has_ids else {"epsilon": 5.0}
    study, sites = load(
        tmp_path, patients(1500).assign(**{"mrn": range(1500)} if has_ids else {}), RISK, **keys
    )
    shapes = pd.DataFrame(vars(study.shape(ask)) for ask, _ in exchanges(study, sites[0]))
    spent = shapes.groupby("among")["share"].sum().to_dict()
    assert spent == pytest.approx({(0, 0.25): 1, (0.25, 1): 1})


def test_no_patient_is_clipped_by_the_engine_whatever_their_rows(tmp_path):
    frame = patients(3000).assign(mrn=np.arange(3000) // 3)
    frame.loc[::7, "age"], frame.loc[::11, "died"] = 1e9 + frame.index[::7], None
    study, sites = load(tmp_path, frame, RISK | {"curves": True}, epsilon=5.0, patient_column="mrn")
    owners = np.unique(sites[0].patients, return_inverse=True)[1]
    seen = exchanges(study, sites[0])
    assert len(seen) == 17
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
        (0.25, 2, "score", [0, 0, 0, 0, 0, 0, 2, 0, 1, 2, 3]),
        (0.25, 2, "score", [0, 0, 0, 0, 0, 0, 0.5, 0, 1, 2, 3]),
        (0.25, 2, "score", [201, 0, 0, 0, 0, 0, 1, 0, 1, 2, 3]),
        (0.25, 1, "score", [0, 0, 0, 0, 0, 0, 1, 0, 1, 2, 3]),
        (0.25, 22, "score", [0, 0, 0, 0, 0, 0, 1, 0, 1, 2, 3]),
        (0.25, 2, "levels", []),
        (0.25, 0, "repeats", []),
        (0.25, 1, "moments", []),
        (0.25, 0, "sizes", [0, 0, 0, 0, 0, 1, 0.5]),
        (0, 4, "validation", [0, 0, 0, 0, 0, 1, 0.5]),
        (0, 0, "held-out counts", []),
    ],
)
def test_nor_does_it_answer_one_in_an_exact_study(tmp_path, held_out, step, part, parameters):
    keys = {"covariates": ["age", "ward"], "held-out": held_out}
    study, _ = load(tmp_path, patients(120), RISK | keys)
    assert study.shape(Ask(2, "score", np.array([0.0] * 6 + [1, 0, 1, 2, 3]), "a0")).length == 5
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
    assert 0 < totals["levels"].reshape(-1, 2)[5].sum() < 10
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


def with_schema(folder, frame, age, *analyses, **keys):
    """Load a study in which the schema has these keys for age."""
    columns = [
        {"name": "mrn", "type": "unused", "tier": "identifier"},
        {"name": "age", "type": "number", **age},
        {"name": "ward", "type": "category", "categories": sorted(set(frame.ward))},
        {"name": "died", "type": "category", "categories": ["no", "yes"]},
    ]
    folder.mkdir(exist_ok=True)
    (folder / "schema.toml").write_text(tomli_w.dumps({"format": 1, "columns": columns}))
    frame = frame[["age", "ward", "died"]].assign(mrn=range(len(frame)))
    return load(folder, frame, *analyses, schema="schema.toml", patient_column="mrn", **keys)


AGE = {"range": [0, 120], "centre": 60, "spread": 10}


@pytest.mark.parametrize("curves", [False, True])
def test_a_wide_range_changes_no_exact_result(tmp_path, curves):
    frame, risk = patients(1000), RISK | {"curves": curves}
    frame.loc[::9, "age"] = None
    studies = [
        with_schema(tmp_path / str(at), frame, age, risk)
        for at, age in enumerate([AGE, {"range": [0, 120]}, {"range": [-1e4, 1e9]}])
    ]
    given, narrow, wide = (pooled(*each)["a0"] for each in studies)
    assert given.data == narrow.data == wide.data
    study, sites = studies[-1]
    judged = study.analyses["a0"].judge(wide, sites).data["true_auc"]
    assert judged == pytest.approx(given.data["auc"], abs=0.01)
    scores = []
    for found in (given, wide):
        (tmp_path / "model").write_bytes(found.files[".safetensors"])
        scores.append(score_file(tmp_path / "model", tmp_path / "0/hospital-0.csv")[0])
    assert scores[0] == scores[1]
    for ask in asks_of(study, sites):
        if ask.part in ("levels", "score", "validation"):
            ask.parameters[1 + (ask.part != "levels") * len(wide.data["weights"])] = 0
            with pytest.raises(Refusal):
                study.shape(ask)


@pytest.mark.parametrize(("others", "scale"), [("vary", (60, 10)), (60.0, (60, 1)), (None, (0, 1))])
def test_a_measured_scale_shows_nothing_of_a_few_patients(tmp_path, others, scale):
    frame = patients(1000)
    if others != "vary":
        frame["age"] = others
    frame.loc[:5, "age"] = 7777.5
    found = pooled(*with_schema(tmp_path, frame, {"range": [0, 1e4]}, RISK))["a0"]
    assert (found.data["weights"][1]["centre"], found.data["weights"][1]["spread"]) == scale


@pytest.mark.parametrize(("rare", "usual"), [("yes", "no"), ("no", "yes")])
def test_the_output_is_the_same_whichever_small_count_of_an_outcome_a_level_has(
    tmp_path, rare, usual
):
    """A model of one category is otherwise its table of counts in other words."""
    risk, outputs = RISK | {"covariates": ["ward"], "held-out": 0}, []
    for few in (1, 4, 9):
        died = np.repeat([rare, usual, rare, usual], [few, 400 - few, 60 - few, 140 + few])
        frame = pd.DataFrame({"age": 60, "ward": np.repeat(["A", "B"], [400, 200]), "died": died})
        outputs.append(pooled(*with_schema(tmp_path, frame, AGE, risk))["a0"])
    assert outputs[0] == outputs[1] == outputs[2]
    assert "pooled rate: ward" in outputs[0].warnings[-1]
    intercept, first, second = weights_in(outputs[0]) * (1 if rare == "yes" else -1)
    risks = expit(intercept + np.array([1, -1]) * (first - second) / 2)
    assert risks == pytest.approx([10 / 400, 50 / 200], abs=0.01)


@pytest.mark.parametrize("alike", [[(2, 9), (5, 6)], [(9, 9), (8, 9)]])
def test_nor_do_two_small_counts_show_through_their_total(tmp_path, alike):
    risk, outputs = RISK | {"covariates": ["ward"], "held-out": 0}, []
    for few in alike:
        died = np.concatenate([np.arange(200) < count for count in (*few, 80 - sum(few))])
        frame = pd.DataFrame({"ward": np.repeat(list("ABC"), 200), "age": 60})
        frame["died"] = np.where(died, "yes", "no")
        outputs.append(pooled(*with_schema(tmp_path, frame, AGE, risk))["a0"])
    assert outputs[0].data["n"] == 600
    assert outputs[0] == outputs[1]


def test_a_curve_is_the_same_wherever_a_lone_patient_lies_in_its_tail(tmp_path):
    frame, outputs = patients(600), []
    frame["age"] = frame["age"].clip(41, 79)
    for age in (82, 88, 97):
        frame.loc[0, ["age", "died"]] = age, "no"
        risk = RISK | {"curves": True, "held-out": 0}
        outputs.append(pooled(*with_schema(tmp_path, frame, AGE, risk))["a0"])
    assert outputs[0] == outputs[1] == outputs[2]
    assert "nearest: age" in outputs[0].warnings[-1]


def test_an_auc_that_would_give_a_small_count_away_is_withheld(tmp_path):
    """With two risks, the AUC is the mean of the sensitivity and the specificity."""
    frame = pd.DataFrame({"age": 60, "ward": ["A", "B"] * 400})
    frame["died"] = np.where(frame.index % 50 < np.where(frame.ward == "A", 2, 20), "yes", "no")
    risk = RISK | {"covariates": ["ward"]}
    assert pooled(*with_schema(tmp_path, frame, AGE, risk, min_cell=1))["a0"].data["auc"] > 0.65
    found = pooled(*with_schema(tmp_path, frame, AGE, risk))["a0"]
    assert found.data["auc"] is found.data["validation"] is None
    assert not found.charts
    assert "Too few held-out" in found.warnings[0]


def test_exact_figures_have_only_the_digits_that_are_printed(tmp_path):
    numbers = []
    found = pooled(*with_schema(tmp_path, patients(1500), AGE, RISK))["a0"]
    data = found.data | {"weights": weights_in(found).tolist()}
    json.loads(json.dumps(data), parse_float=numbers.append)
    assert len(numbers) > 40
    assert max(len(text.split(".")[1]) for text in numbers) == 3


@pytest.mark.parametrize(
    ("epsilon", "column", "cause"),
    [
        ("exact", "cause", "'cause' gives the outcome away"),
        ("exact", "days", "the AUC is nearly 1"),
        (1.0, "cause", "the AUC is nearly 1"),
        (1.0, "days", "the AUC is nearly 1"),
    ],
)
def test_default_covariates_may_not_give_the_outcome_away(tmp_path, epsilon, column, cause):
    frame = patients(4000)
    later = {"cause": ("heart", "none"), "days": (frame.age / 10, frame.age / 2)}[column]
    frame[column] = np.where(frame.died == "yes", *later)
    analyses = [each | {"share": 0.5} for each in (RISK, RISK | {"covariates": ["age", column]})]
    default, named = pooled(*load(tmp_path, frame, *analyses, epsilon=epsilon)).values()
    assert cause in default.error
    assert not default.files
    assert named.data["auc"] > 0.95


def test_a_follow_up_time_is_a_covariate_only_where_the_plan_names_it(tmp_path):
    frame = patients(600)
    frame["dtime"] = np.random.default_rng(0).exponential(np.where(frame.died == "yes", 3, 9))
    analyses = RISK, RISK | {"covariates": ["age", "dtime"], "held-out": 0}
    default = pooled(*load(tmp_path, frame, analyses[0])).popitem()[1]
    named = pooled(*load(tmp_path, frame, analyses[1])).popitem()[1]
    assert "age" in default.data["covariates"]
    assert "dtime" not in default.data["covariates"]
    assert named.data["covariates"] == ["age", "dtime"]


@pytest.mark.parametrize("epsilon", ["exact", 3.0])
def test_patients_whose_rows_follow_their_outcome_stop_it_until_the_plan_decides(tmp_path, epsilon):
    frame = patients(3000).assign(mrn=range(3000))
    frame = pd.concat([frame, *[frame[(frame.died == "yes") & (frame.mrn < 2000)]] * 3])
    analyses, keys = (RISK, RISK | {"per-patient": True}), {"patient_column": "mrn"}
    unsaid, said = pooled(*load(tmp_path, frame, *analyses, epsilon=epsilon, **keys)).values()
    assert "several rows have the outcome more often" in unsaid.error
    rate = (frame.drop_duplicates("mrn").died == "yes").mean()
    assert said.data["validation"]["mean_risk"] == pytest.approx(rate, abs=0.04)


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

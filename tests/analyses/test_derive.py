"""Derived columns and an analysis's own include, beside the same by hand. Rows are generated."""

import io

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from flower_secure.analyses.study.study import Study
from flower_secure.consortium.jobs.study import check_study
from flower_secure.errors import FileError, SettingError
from flower_secure.tables.snapshot import load_table
from flower_secure.training.scoring import score_file
from tests.studies import load, pooled, rehearse

SCHEMA = """
format = 1
columns = [
    { name = "age", type = "number", range = [30, 85], centre = 60, spread = 12 },
    { name = "nodes", type = "number", range = [0, 30], centre = 3, spread = 2 },
    { name = "days", type = "number", range = [0, 900], centre = 450, spread = 260 },
    { name = "ecog", type = "category", categories = [0, 1, 2, 3], shares = [0.4, 0.3, 0.2, 0.1] },
    { name = "died", type = "category", categories = ["no", "yes"] },
]
"""
DERIVE = {
    "ln": {"log": "nodes"},
    "ln1": {"log1p": "nodes"},
    "root": {"sqrt": "days"},
    "age2": {"square": "age"},
    "gap": {"minus": ["age", "nodes"]},
    "rate": {"ratio": ["age", "nodes"]},
    "band": {"cut": "age", "at": [50, 65]},
    "state": {"merge": "ecog", "levels": {"2+": [2, 3]}},
    "poor": {"any": {"died": ["yes"], "state": ["2+"]}},
}
ODDS = {"kind": "regression", "outcome": "poor", "covariates": ["band", "ln1", "gap"]}
CURVE = {"kind": "survival", "time": "root", "event": "poor", "horizon": 25, "by": "band"}
TABLE = {"kind": "describe", "columns": ["ln", "age2", "rate", "state"], "by": "band"}


@pytest.fixture
def frame(tmp_path):
    (tmp_path / "schema.toml").write_text(SCHEMA)
    rng, size = np.random.default_rng(0), 900
    age = rng.normal(60, 12, size).round()
    died = np.where(rng.logistic(size=size) < (age - 65) / 15, "yes", "no")
    numbers = {"age": age, "nodes": rng.poisson(3, size), "days": rng.integers(1, 900, size)}
    frame = pd.DataFrame(numbers | {"ecog": rng.choice(4, size, p=[0.4, 0.3, 0.2, 0.1])})
    return frame.assign(died=np.where(frame.index < 60, None, died))


def by_hand(frame):
    is_poor, nodes = (frame.died == "yes") | (frame.ecog > 1), frame.nodes.replace(0, np.nan)
    return frame.assign(
        ln=np.log(nodes),
        ln1=np.log1p(frame.nodes),
        root=frame.days**0.5,
        age2=frame.age**2,
        gap=frame.age - frame.nodes,
        rate=frame.age / nodes,
        band=(frame.age >= 50).astype(int) + (frame.age >= 65),
        state=frame.ecog.clip(upper=2),
        poor=np.where(is_poor, 1, np.where(frame.died.isna(), -1, 0)),
    )


def test_each_function_gives_its_values_and_the_schema_its_public_figures(tmp_path, frame):
    keys = {"derive": DERIVE, "schema": "schema.toml", "hospitals": 2}
    study, (site, _) = load(tmp_path, frame, {"kind": "describe"}, **keys)
    values, expected = study.included(site).values(), by_hand(frame[::2])
    np.testing.assert_allclose(values[list(DERIVE)], expected[list(DERIVE)])
    made = {column.name: column for column in study.derived}
    assert made["band"].levels == ("under 50", "50 to under 65", "65 or more")
    assert made["state"].shares == (0.4, 0.3, 0.3)
    assert made["gap"].range == (0, 85)
    for name in ("ln1", "root", "age2", "gap"):
        assert abs(made[name].centre - expected[name].mean()) < 0.2 * expected[name].std()
        assert made[name].spread == pytest.approx(expected[name].std(), rel=0.2)


def test_a_draft_with_its_own_include_gives_what_prepared_files_do(tmp_path, frame):
    own = {"include": {"band": ["50 to under 65", "65 or more"]}}
    keys = {"derive": DERIVE, "include": {"ln1": ">0.5"}}
    result = rehearse(tmp_path / "a", frame, ODDS | own, CURVE, TABLE, **keys)
    rows = by_hand(frame).query("nodes > 0 and age >= 50 and poor >= 0")
    prepared = rows.assign(band=rows.band.map({1: "a", 2: "b"}))
    found, expected = result.analyses["a0"], rehearse(tmp_path / "b", prepared, ODDS).analyses["a0"]
    assert not result.errors
    for term, other in zip(found["terms"], expected["terms"], strict=True):
        assert (term["estimate"], term["se"]) == pytest.approx((other["estimate"], other["se"]))
    assert "band is age cut at 50, 65." in result.findings["a0"].methods


@pytest.mark.parametrize("epsilon", ["exact", 20.0])
def test_values_outside_a_domain_are_counted(tmp_path, frame, epsilon):
    keys = {"derive": DERIVE, "schema": "schema.toml", "epsilon": epsilon}
    found = pooled(*load(tmp_path, frame, {"kind": "describe", "columns": ["ln"]}, **keys))["a0"]
    (line,) = (line for line in found.warnings if "ln is missing where nodes is 0 or less" in line)
    count = int(line.split(" for ")[1].removeprefix("about ").split()[0])
    assert abs(count - (frame.nodes == 0).sum()) <= (0 if epsilon == "exact" else 8)


def test_an_own_include_counts_the_patients_of_whom_it_takes_no_row(tmp_path, frame):
    frame["id"] = frame.index // 2
    model = {"kind": "regression", "family": "linear", "outcome": "days", "covariates": ["age"]}
    own = model | {"include": {"age": ">=60"}}
    found = pooled(*load(tmp_path, frame, own, patient_column="id"))["a0"]
    count = (frame.groupby("id").age.max() < 60).sum()
    assert found.data["not_included"] == count
    assert found.excluded[0] == ("Not: age >=60", str(count))


def test_a_snapshot_has_only_sources_and_still_tells_why_a_row_is_left_out(tmp_path, frame):
    keys = {"derive": DERIVE, "schema": "schema.toml", "include": {"band": "under 50", "ln1": ">1"}}
    study, sites = load(tmp_path, frame, TABLE | {"by": "poor"}, **keys)
    kept = []
    for site in sites:
        (path := tmp_path / "snapshot").write_bytes(check_study(study, site.path).pack())
        kept.append(load_table(path, study.schema))
    assert list(kept[0].values()) == study.columns == ["age", "nodes", "ecog", "died"]
    assert pooled(Study(study.plan, study.given_schema), kept) == pooled(study, sites)


def test_score_derives_a_saved_models_columns_as_the_study_did(tmp_path, frame):
    risk = {"kind": "prediction", "outcome": "poor", "covariates": ["band", "gap", "ln", "age"]}
    study, sites = load(tmp_path, frame, risk, derive=DERIVE, schema="schema.toml")
    found = pooled(study, sites)["a0"]
    (saved := tmp_path / "risk.safetensors").write_bytes(found.files[".safetensors"])
    frame[::3][["age", "nodes"]].to_csv(tmp_path / "new.csv", index=False)
    assert frame[::3].age.max() > 85
    scores = pd.read_csv(io.StringIO(score_file(saved, tmp_path / "new.csv")[0]))
    matrix = study.analyses["a0"].examples(study.included(sites[0]), found).matrix
    weights = [term["weight"] for term in found.data["weights"]]
    np.testing.assert_allclose(scores.risk, expit(matrix @ weights), atol=1e-6)


def test_what_makes_an_outcome_is_no_default_covariate(tmp_path, frame):
    risk = {"kind": "prediction", "outcome": "poor"}
    study, _ = load(tmp_path, frame, risk, derive=DERIVE, schema="schema.toml")
    assert [c.name for c in study.analyses["a0"].training.columns] == ["age", "nodes", "days"]


@pytest.mark.parametrize(
    ("derive", "cause"),
    [
        ({"x": {"log": "age", "sqrt": "age"}}, "exactly one of"),
        ({"x": {"cut": "age", "at": [60, 50]}}, "numbers that rise"),
        ({"x": {"cut": "age", "at": [60], "levels": ["a"]}}, "one more than at"),
        ({"x": {"cut": "age", "at": [60], "levels": ["a", "A"]}}, "different names"),
        ({"x": {"merge": "ecog"}}, "needs levels"),
        ({"x": {"merge": "ecog", "levels": {"a": [0, 1], "b": [1]}}}, "no other level has"),
        ({"x": {"merge": "ecog", "levels": {"a": [7]}}}, "a value of 'ecog'"),
        ({"x": {"minus": ["age", "AGE"]}}, "two different"),
        ({"x": {"log": "died"}}, "a number"),
        ({"x": {"log": "x"}}, "one of the schema's columns"),
        ({"Age": {"log": "nodes"}}, "no other column has"),
    ],
)
def test_a_rule_that_cannot_work_is_refused(tmp_path, frame, derive, cause):
    with pytest.raises((FileError, SettingError), match=cause):
        load(tmp_path, frame, {"kind": "describe"}, derive=derive, schema="schema.toml")


def test_an_include_that_the_plans_rules_out_is_refused(tmp_path, frame):
    own = {"kind": "describe", "include": {"ecog": [0]}}
    with pytest.raises(SettingError, match="a0: include"):
        load(tmp_path, frame, own, include={"ecog": ">0"}, schema="schema.toml")

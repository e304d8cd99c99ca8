"""An outcome's value is an event, a non-event or missing, in studies and in training alike."""

import numpy as np
import pandas as pd
import pytest

from flower_secure.errors import FileError, SettingError
from flower_secure.tables.drafting import draft_schema
from flower_secure.tables.schema import parse_schema, schema_text
from flower_secure.tables.table import read_table
from flower_secure.training.settings import Settings
from flower_secure.training.tables import run_schema
from tests.studies import load, pooled

# Of 300 patients, 120 have the first value, 150 the second and 30 the third.
WHICH = np.random.default_rng(0).permutation(np.repeat([0, 1, 2], [120, 150, 30]))
USES = ["regression", "survival", "prediction", "training"]
BY_HAND = """format = 1
{top}
[[columns]]
name = "days"
type = "number"
range = [0, 100]
[[columns]]
name = "y"
type = "category"
{keys}
"""


def patients(values, name="y"):
    return pd.DataFrame({"days": np.arange(300) % 97 + 1, name: np.array(values)[WHICH]})


def counts(folder, use, frame, positive=(), keys=None):
    """Give the events, and the patients whose outcome is known. Without `keys` it is drafted."""
    name, plan = frame.columns[1], {}
    if use == "training":
        frame.to_csv(path := folder / "a.csv", index=False)
        top = f'label = "y"\npositive = {list(positive)}'
        schema = keys and parse_schema(BY_HAND.format(top=top, keys=keys))
        table = read_table(path, schema or draft_schema([path], label=name, positive=positive))
        return table.labels().sum(), len(table)
    if keys:
        (folder / "schema.toml").write_text(BY_HAND.format(top="", keys=keys))
        plan = {"schema": "schema.toml"}
    analysis = {
        "regression": {"outcome": name, "covariates": ["days"]},
        "survival": {"event": name, "time": "days", "horizon": 100},
        "prediction": {"outcome": name, "covariates": ["days"], "held-out": 0},
    }[use] | {"kind": use, "positive": list(positive)}
    study, sites = load(folder, frame, analysis, **plan)
    data = pooled(study, sites)["a0"].data
    if use == "regression":
        model = study.analyses["a0"].model
        return sum(model.sample(site).outcome.sum() for site in sites), data["n"]
    return data["events"], data["n"]


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(
    ("values", "positive", "keys"),
    [
        (["1", "0", "UNK"], ["1"], None),
        (["yes", "no", "[Not Available]"], [], None),
        (["2", "0", "999"], [">0"], None),
        (["dead", "alive", "Unknown"], ["dead"], 'categories = ["alive", "dead", "Unknown"]'),
        (
            ["yes", "no", "rare"],
            ["yes"],
            'categories = ["no", "yes"]\nother = true\nmissing = ["(other)"]',
        ),
    ],
)
def test_an_unknown_outcome_is_missing(tmp_path, use, values, positive, keys):
    assert counts(tmp_path, use, patients(values), positive, keys) == (120, 270)


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(
    ("values", "keys"),
    [
        (["1", "0", "9"], 'categories = ["0", "1", "9"]'),
        (["1", "0", "-1"], 'categories = ["0", "1", "-1"]'),
        (["yes", "no", "see notes"], 'categories = ["no", "yes", "see notes"]'),
        (["ill", "well", "Pending"], 'categories = ["ill", "well", "Pending"]'),
        (["yes", "no", "(other)"], 'categories = ["no", "yes"]\nother = true'),
    ],
)
def test_a_doubtful_outcome_is_no_non_event_until_the_schema_says_so(tmp_path, use, values, keys):
    frame, positive = patients(values), values[:1]
    for given in [keys] + [None] * (values[2] != "(other)"):
        with pytest.raises(FileError, match=r"column 'y': .* If it means unknown, write missing"):
            counts(tmp_path, use, frame, positive, given)
    assert counts(tmp_path, use, frame, positive, f"{keys}\nvalid = {values[2:]}") == (120, 300)


def test_to_be_lost_is_censoring_in_survival_and_a_question_elsewhere(tmp_path):
    frame = patients(["dead", "alive", "Lost to follow-up"])
    assert counts(tmp_path, "survival", frame, ["dead"]) == (120, 300)
    with pytest.raises(FileError, match="'Lost to follow-up' may be"):
        counts(tmp_path, "regression", frame, ["dead"])


def test_an_unknown_value_may_be_named_as_the_event(tmp_path):
    frame, keys = patients(["yes", "no", "UNK"]), 'categories = ["no", "yes", "UNK"]'
    assert counts(tmp_path, "regression", frame, ["UNK"], keys) == (30, 300)


def test_a_rare_label_is_not_pooled_among_the_negative_ones(tmp_path):
    frame = patients(["yes", "no", "no"])
    frame.loc[5, "y"] = "yse"
    frame.to_csv(path := tmp_path / "a.csv", index=False)
    with pytest.raises(FileError, match=r"row 7, column 'y': fewer than 10 patients"):
        draft_schema([path], label="y", positive=["yes"])


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("CNSR", ["0", "1", "1"]),
        ("is_censored", ["false", "true", "true"]),
        ("AliveAt30Days", ["no", "yes", "yes"]),
        ("survived", ["0", "1", "1"]),
        ("status", ["2", "1", "1"]),
    ],
)
def test_a_column_that_may_be_inverted_has_no_default_event(tmp_path, use, name, values):
    with pytest.raises(SettingError, match=f"positive = None .* '{name}'"):
        counts(tmp_path, use, patients(values, name))
    assert counts(tmp_path, use, patients(values, name), values[:1]) == (120, 300)


def test_nor_has_it_as_a_label_that_a_schema_left_open(tmp_path):
    patients(["0", "1", "1"], "CNSR").to_csv(path := tmp_path / "a.csv", index=False)
    (schema := tmp_path / "schema.toml").write_text(schema_text(draft_schema([path])), "utf-8")
    with pytest.raises(SettingError, match="positive"):
        run_schema(Settings(data=str(path), schema=str(schema), label="CNSR"))


def test_a_linear_outcome_averages_no_code_that_a_schema_lists(tmp_path):
    def fit(third):
        keys = f'categories = ["1", "2", "{third}"]'
        (tmp_path / "schema.toml").write_text(BY_HAND.format(top="", keys=keys))
        plan = {"kind": "regression", "family": "linear", "outcome": "y", "covariates": ["days"]}
        return pooled(*load(tmp_path, patients(["1", "2", third]), plan, schema="schema.toml"))

    assert fit("UNK")["a0"].data["n"] == 270
    with pytest.raises(FileError, match="'99' may be a code"):
        fit("99")

"""A name that looks like a term's, such as "2 × daily", changes no figure. Rows are generated."""

import json

import numpy as np
import pandas as pd
import pytest

from flower_secure.errors import FileError, SettingError
from tests.studies import load, pooled

ODD = {"dose": "dose × day", "twice": "twice × daily", "ward": "Stay: ward", "lab": "Lab: size"}
WEIGHTS = {"treatment": "arm", "covariates": ["dose", "lab"]}
CROSSED = ["dose", "ward", "lab", {"product": ["dose", "lab"]}]
SURVIVAL = {"kind": "survival", "time": "days", "event": "died", "horizon": 400}
ANALYSES = {
    "few events in a level": {"covariates": ["ward", "dose"]},
    "a small cell": {"covariates": ["ward", "dose", "lab"]},
    "a linear fit": {"family": "linear", "outcome": "days", "covariates": ["ward", "dose", "lab"]},
    "units": {"covariates": CROSSED, "per": {"lab": 100}},
    "few in an arm": {"covariates": ["arm"], "weights": WEIGHTS},
    "hazards": SURVIVAL | {"covariates": CROSSED},
}


def patients():
    rng, rows = np.random.default_rng(0), 600
    frame = pd.DataFrame(
        {
            "dose": np.repeat(["once", "thrice", "twice"], [280, 280, 40]),
            "ward": rng.choice(["east", "west"], rows),
            "arm": rng.choice(["A", "B"], rows),
            "lab": rng.normal(5000, 1000, rows).round(),
            "days": rng.integers(1, 400, rows),
            "died": rng.integers(2, size=rows),
        }
    )
    frame.loc[560:, "died"] = 1 * (np.arange(40) < 4)
    frame.loc[560:, "arm"] = np.where(np.arange(40) % 8, "A", "B")
    return frame


def renamed(value, names):
    text = json.dumps(value, ensure_ascii=False)
    for old, new in names.items():
        text = text.replace(old, new)
    return json.loads(text)


def shown(folder, frame, analysis):
    found = pooled(*load(folder, frame, analysis))["a0"]
    assert found.error is None
    return [found.data, found.warnings, [each.rows for each in found.listings]]


@pytest.mark.parametrize("case", ANALYSES)
def test_odd_names_change_nothing_that_is_printed_or_withheld(tmp_path, case):
    analysis = ANALYSES[case]
    if "kind" not in analysis:
        analysis = {"kind": "regression", "outcome": "died"} | analysis
    odd = patients().replace(ODD).rename(columns=ODD)
    found = shown(tmp_path / "odd", odd, renamed(analysis, ODD))
    plain = shown(tmp_path / "plain", patients(), analysis)
    assert renamed(found, {new: old for old, new in ODD.items()}) == renamed(plain, {})


def test_per_takes_any_spelling_of_its_column(tmp_path):
    analysis = {"kind": "regression", "outcome": "died", "covariates": ["lab"], "per": {"LAB": 500}}
    assert shown(tmp_path, patients(), analysis)[2][0][0][0] == "lab (per 500)"


@pytest.mark.parametrize("name", ["ward: west", "ward: east", "ward × lab"])
def test_a_column_that_is_named_like_another_term_is_refused(tmp_path, name):
    covariates = ["ward", "lab", name, {"product": ["ward", "lab"]}]
    analysis = {"kind": "regression", "outcome": "died", "covariates": covariates}
    with pytest.raises((FileError, SettingError), match="named like another term"):
        load(tmp_path, patients().rename(columns={"days": name}), analysis)


def test_a_splines_terms_are_rounded_as_coarsely_as_levels_beside_a_small_cell(tmp_path):
    frame = patients()
    frame["ward"] = np.where((frame.arm == "A") ^ (frame.index < 6), "east", "west")
    frame["days"] += frame.lab // 10
    curve = {"spline": "lab", "knots": [4000, 5000, 6000]}
    analysis = {"kind": "regression", "family": "linear", "outcome": "days"}
    terms = shown(tmp_path, frame, analysis | {"covariates": ["arm", "ward", curve]})[0]["terms"]
    assert terms[-1]["estimate"] == 200  # With a number's step it would be 202.

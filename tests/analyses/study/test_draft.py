"""What a rehearsal's draft keeps and pools. All rows are generated."""

import re

import numpy as np
import pandas as pd
import pytest

from flower_secure.analyses.study.results import StudyResult, write_results
from flower_secure.errors import SettingError
from tests.studies import load, pooled, write_model

SIZE = 600
CAUSES = [f"cause {first}{second}" for first in "abcdef" for second in "uvwxyz"]
TABLE = {"kind": "describe", "columns": ["found"]}
ODDS = {"kind": "regression", "outcome": "found", "covariates": ["age"]}
CURVE = {"kind": "survival", "time": "days", "event": "found", "horizon": 800}
FEMALE = {"outcome": "sex", "positive": ["f"], "covariates": ["found", "age"]}


def patients(common, rare):
    rng = np.random.default_rng(0)
    columns = {"age": rng.normal(60, 10, SIZE).round(), "days": rng.integers(1, 900, SIZE)}
    columns |= {"sex": rng.choice(["f", "m"], SIZE)}
    return pd.DataFrame(columns | {"found": [*rare, *np.resize(common, SIZE - len(rare))]})


@pytest.mark.parametrize("epsilon", [1.0, "exact"])
@pytest.mark.parametrize(
    "analysis",
    [
        ODDS | {"positive": ["zebra"]},
        CURVE | {"positive": CAUSES[:20], "competing": ["zebra"], "censored": CAUSES[20:]},
        CURVE | {"positive": CAUSES[:20], "censored": ["zebra", *CAUSES[20:]]},
        TABLE | {"include": {"found": ["zebra", CAUSES[0]]}},
    ],
    ids=["positive", "competing", "censored", "include"],
)
def test_among_many_values_a_rare_one_that_the_plan_names_is_kept(tmp_path, analysis, epsilon):
    study, _ = load(tmp_path, patients(CAUSES, ["zebra"] * 3), analysis, TABLE, epsilon=epsilon)
    assert "zebra" in study.schema.column("found").categories


def test_under_noise_a_rare_yes_is_still_the_event(tmp_path):
    study, sites = load(tmp_path, patients(["no"], ["yes"] * 12), ODDS, TABLE, epsilon=0.5)
    assert sum(study.analyses["a0"].model.event.of(site).sum() for site in sites) == 12


@pytest.mark.parametrize("epsilon", [1.0, "exact"])
@pytest.mark.parametrize("common", [[0, 1], range(7)])
@pytest.mark.parametrize("keys", [{"family": "poisson"}, {"positive": ">0"}])
def test_numbers_that_the_plan_counts_or_compares_stay_numbers(tmp_path, keys, common, epsilon):
    table = TABLE | {"by": "found", "columns": ["age"]}
    study, _ = load(tmp_path, patients(common, [12, 13]), ODDS | keys, table, epsilon=epsilon)
    assert study.schema.column("found").levels[-2:] == ("12", "13")


@pytest.mark.parametrize("values", [["flu", "cold", "zebra"], ["250", "401", "73142"]])
def test_an_exact_study_shares_no_rare_level_s_name(tmp_path, values):
    *common, rare = values
    analyses = [TABLE, TABLE | {"by": "found", "columns": ["age"]}, ODDS | FEMALE]
    analyses += [FEMALE | {"kind": "prediction"}]
    study, sites = load(tmp_path, patients(common, [rare] * 9), *analyses)
    found = pooled(study, sites)
    write_results(tmp_path / "out", StudyResult(study, found, 1, len(sites)))
    said = b"".join(path.read_bytes() for path in (tmp_path / "out").glob("*.*"))
    assert not re.search(rf"(?<![\w.]){rare}(?![\w.])".encode(), said)
    assert common[0].encode() in said
    assert found["a0"].data["n"] == SIZE


def test_levels_that_are_never_printed_are_not_pooled(tmp_path):
    hazards = CURVE | {"event": "sex", "positive": ["f"], "covariates": ["age"]}
    frame = patients(["flu", "cold"], ["zebra", "okapi"] * 4)
    study, sites = load(tmp_path, frame, hazards | {"strata": ["found"]})
    assert study.schema.column("found").levels == ("cold", "flu", "okapi", "zebra")
    assert "zebra" not in repr(pooled(study, sites))


def test_a_frozen_model_s_levels_are_kept(tmp_path):
    column = '{ name = "found", type = "category", categories = ["cold", "flu", "zebra"] }'
    write_model(tmp_path / "m.safetensors", f"format = 1\ncolumns = [{column}]", ["found"], [0] * 4)
    frozen = {"kind": "validation", "model": "m.safetensors", "outcome": "sex", "positive": ["f"]}
    study, _ = load(tmp_path, patients(["flu", "cold"], ["zebra"]), frozen, TABLE)
    assert study.schema.column("found").levels == ("cold", "flu", "zebra")


def test_a_plan_that_needs_a_rare_level_s_name_asks_for_a_schema(tmp_path):
    frame = patients(["mild", "moderate", "severe"], ["zebra"])
    with pytest.raises(SettingError, match=r"schema.*few patients have, and then a0: outcome"):
        load(tmp_path, frame, ODDS | {"family": "ordinal"})

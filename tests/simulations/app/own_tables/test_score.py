"""Scoring new rows with a saved model."""

import csv
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from flower_secure.errors import FileError, SettingError
from flower_secure.simulations.scenarios.loading import load_problem
from flower_secure.training.output import write_model
from tests.simulations.app.own_tables.runs import command, visits, write


def save_pooled(settings):
    problem = load_problem(settings)
    weights = problem.model.pooled_weights(problem.sites[0], 0)
    weights = {name: np.ascontiguousarray(values) for name, values in weights.items()}
    write_model(Path(settings.out), weights, problem.metadata)
    return Path(settings.out, "model.safetensors")


def test_a_row_with_no_usable_feature_is_flagged(one_file, tmp_path):
    new = visits(3, first=5000).astype(object)
    new.iloc[1] = "NA"
    scored = command("score", save_pooled(one_file), write(tmp_path / "new.csv", new))
    flags = [row["flag"] for row in csv.DictReader(scored.stdout.splitlines())]
    assert flags == ["", "no usable feature", *[""] * 4]
    assert "row 3: no usable feature" in scored.stderr


def test_formulas_stay_text_in_the_scores(staged):
    printed = command("score", save_pooled(staged), staged.data, "--copy", "ward").stdout
    header, *rows = csv.reader(printed.splitlines())
    assert header == ["row", "ward", "class", "chance of =1+1", "chance of b", "chance of c"]
    assert {row[1] for row in rows} == {"<script>", "'=1+1", "west"}
    assert {row[2] for row in rows} == {"'=1+1", "b", "c"}


def test_a_model_file_alone_imports_no_code(one_file, factory):
    saved = save_pooled(replace(one_file, model=factory))
    del sys.modules["ward_models"]
    with pytest.raises(SettingError, match="needs code"):
        command("score", saved, one_file.data)
    assert "ward_models" not in sys.modules
    assert len(command("score", saved, one_file.data, "--model", factory).stdout.split()) == 601
    with pytest.raises(FileError, match="do not fit"):
        command("score", saved, one_file.data, "--model", "mlp")
    with pytest.raises(FileError, match="safetensors"):
        command("score", one_file.data, one_file.data)


def test_a_file_is_scored_alike_with_either_decimal_mark(one_file, tmp_path):
    def scores(rows, *options, **layout):
        rows.to_csv(tmp_path / "new.csv", index=False, **layout)
        return command("score", saved, tmp_path / "new.csv", *options).stdout

    saved, new = save_pooled(one_file), visits(3, first=5000)
    new["age"] += 0.5
    assert scores(new, sep=";", decimal=",") == scores(new)
    doubtful = {"sep": ";", "decimal": ",", "float_format": "%.3f"}
    with pytest.raises(FileError, match="decimal or thousands: give --decimal"):
        scores(new, **doubtful)
    assert scores(new, "--decimal", ",", **doubtful) == scores(new.round(3))
    with pytest.raises(SettingError, match="decimal"):
        scores(new, "--decimal", ";")

"""Simulations on a user's tables."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord
from sklearn.metrics import roc_auc_score

from flower_secure.errors import FileError, RoundError, SettingError
from flower_secure.simulations.report import complete_report
from flower_secure.simulations.scenarios import own_tables
from flower_secure.simulations.scenarios.loading import FINGERPRINT_KEY, fingerprint, load_problem
from flower_secure.strategies import SecretShareStrategy
from flower_secure.tables import limits
from flower_secure.tables.schema import load_schema
from flower_secure.training.choices import join_files, join_values, split_values
from flower_secure.training.settings import Settings
from flower_secure.training.tables import run_schema
from tests.simulation_grid import grid_for
from tests.simulations.app.own_tables.runs import command, run, visits, write


def test_one_file_trains_with_a_drafted_schema_and_scores_new_rows(one_file, tmp_path):
    summary = run(replace(one_file, epsilon=8, rounds=7))
    assert summary["privacy_unit"] == "patient at one site"
    assert summary["auc"] > 0.8
    assert "ε does not cover that step" in summary["notes"][0]
    assert load_schema(tmp_path / "out/schema.toml").label == "died"
    assert str(tmp_path) not in json.dumps(summary)

    new = visits(50, first=5000)
    data = write(tmp_path / "new.csv", new.drop(columns=["died", "patient"]))
    command("score", tmp_path / "out/model.safetensors", data, "--out", tmp_path / "risks.csv")
    risks = pd.read_csv(tmp_path / "risks.csv")
    assert risks["row"].tolist() == list(range(2, 102))
    assert roc_auc_score(new["died"] == "yes", risks["risk"]) > 0.8


def test_without_a_patient_column_epsilon_is_said_to_be_for_a_row(one_file, caplog):
    caplog.set_level("INFO", "flwr")
    unnamed = replace(one_file, patient_column=None, rounds=1)
    with pytest.raises(FileError, match="'patient' looks like a patient's id and repeats"):
        run(unnamed)
    summary = run(replace(unnamed, one_row_per_patient=True))
    assert summary["privacy_unit"] == "row at one site"
    assert "per row at one site" in caplog.text
    assert "per patient" not in caplog.text


@pytest.mark.parametrize("split", [{}, {"skew": 0.1}, {"site_column": "ward"}])
def test_a_patient_is_at_one_site_and_on_one_side(one_file, split):
    problem = load_problem(replace(one_file, drop="stage,pulse,ward", **split))
    parts = [*problem.sites, *problem.site_tests]
    ages = [set(part.features[:, 0]) for part in parts]
    assert sum(map(len, ages)) == len(set().union(*ages)) == 300
    assert [2 * part.count_patients() for part in parts] == list(map(len, parts))
    assert (np.ptp([site.labels.mean() for site in problem.sites if len(site)]) > 0.3) == (
        "skew" in split
    )
    assert ("=1+1" in problem.names) == ("site_column" in split)


@pytest.mark.parametrize("model", ["logistic", "mlp", "ward_models:build"])
def test_each_model_learns_three_classes(staged, model, factory):
    summary = run(replace(staged, model=model, noise="off", rounds=12))
    assert summary["auc"] > 0.75
    assert summary["mean_risk"] is None


def test_the_tables_are_read_once_for_all_messages(one_file, monkeypatch):
    reads, read = [], own_tables.read_sites
    monkeypatch.setattr(own_tables, "read_sites", lambda *given: reads.append(1) or read(*given))
    run(one_file)
    assert len(reads) == 1


@pytest.mark.parametrize(
    ("damage", "line"),
    [
        (lambda rows: rows.drop(columns="age"), r"south\.csv, column 'age': there is no such"),
        (lambda rows: rows.assign(ward="east"), r"south\.csv, row 2 and \d+ more, column 'ward'"),
    ],
)
def test_a_bad_file_is_refused_in_one_line_before_anything_starts(
    deployment, tmp_path, damage, line
):
    settings, sites = deployment
    south = write(tmp_path / "south.csv", damage(visits(60, first=7000)))
    files = ["--data", sites[0]["data"], south, "--schema", settings.schema]
    with pytest.raises(FileError, match=line) as refusal:
        command("simulate", *files, "--out", settings.out)
    assert "\n" not in str(refusal.value)
    assert not Path(settings.out).exists()


def test_the_limit_on_encoded_values_is_for_all_sites_together(one_file, monkeypatch):
    monkeypatch.setattr(limits, "FEATURE_VALUES", 2000)
    with pytest.raises(FileError, match="more than 2,000 values"):
        load_problem(one_file)


def test_a_label_with_one_class_is_refused(one_file):
    write(one_file.data, visits(60).assign(died="no"))
    with pytest.raises(FileError, match=r"all\.csv, column 'died'"):
        load_problem(one_file)


def test_a_column_called_auto_survives_the_run_config(one_file):
    settings = replace(one_file, patient_column="auto")
    assert Settings.from_run_config(settings.to_run_config()).patient_column.lower() == "auto"


def test_several_values_may_follow_one_option(one_file):
    with pytest.raises(FileError, match="column 'nowhere'"):
        command("simulate", "--drop", "age", "nowhere", "--data", one_file.data, "--label", "died")
    assert split_values(join_values(["weight, kg", 'a"b'])) == ["weight, kg", 'a"b']


def test_a_note_on_a_file_is_in_no_result(deployment, tmp_path):
    settings, sites = deployment
    rows = visits(60, first=7000)
    rows.loc[4, "age"] = 900
    data = join_files([write(tmp_path / "south.csv", rows), sites[0]["data"], sites[1]["data"]])
    settings = replace(settings, data=data, rounds=1)
    (note,) = (note for note in load_problem(settings).file_notes if "column 'age'" in note)
    assert "south.csv, row 6" in note
    assert "row 6" not in json.dumps(run(settings))


@pytest.mark.parametrize(
    ("change", "allowed"),
    [
        ({"model": "ward_models:too_wide"}, "gave the shape"),
        ({"model": "nowhere:build"}, "PYTHONPATH"),
        ({"site_column": "ward", "sites": 4}, "the number in the data, 3"),
        ({"site_column": "ward", "skew": 1}, "unless one file is to be split"),
    ],
)
def test_settings_that_do_not_fit_the_data_are_refused(one_file, factory, change, allowed):
    with pytest.raises(SettingError, match=allowed):
        load_problem(replace(one_file, **change))


def test_settings_complete_a_schema_and_never_contradict_it(deployment):
    settings, _ = deployment
    completed = run_schema(replace(settings, site_column="ward", drop="pulse", label="DIED"))
    assert [column.name for column in completed.feature_columns] == ["age"]
    for change in ({"label": "ward"}, {"positive": "no"}):
        with pytest.raises(SettingError, match="schema"):
            run_schema(replace(settings, **change))


def test_a_virtual_site_reads_no_schema_that_the_coordinator_does_not_have(deployment, one_file):
    settings = replace(deployment[0], data=one_file.data, ledger="none")
    first = load_problem(settings).model.initial_weights(0)
    arrays = ArrayRecord({name: Array(values) for name, values in first.items()})
    config = ConfigRecord({FINGERPRINT_KEY: fingerprint(settings.files)})
    with pytest.raises(RoundError, match="3 × no-data"):
        SecretShareStrategy().start(grid_for(settings), arrays, 1, train_config=config)


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"noise": "distributed", "model": "mlp"},
        {"noise": "off"},
        {"noise": "off", "aggregation": "plain"},
    ],
)
def test_sites_with_three_patients_or_none_stop_nothing(deployment, tmp_path, change):
    settings, sites = deployment
    tiny = write(tmp_path / "tiny.csv", visits(3, first=7000))
    # Its patient stays at the first site.
    schema = tmp_path / "overlapping.toml"
    schema.write_text('at_several_sites = "first"\n' + Path(settings.schema).read_text())
    emptied = write(tmp_path / "emptied.csv", visits(1))
    data = join_files([sites[0]["data"], tiny, emptied])
    settings = replace(settings, data=data, schema=str(schema), rounds=1, min_sites=None, **change)
    problem = load_problem(settings)
    assert len(problem.sites[2]) == 0
    assert run(settings)["history"][0]["sites_counted"] == 3
    report = complete_report(Path(settings.out), problem, settings, leakage_audit=False)
    assert "Sites with no rows" in report.read_text()


def test_the_recipe_does_not_follow_the_number_of_patients(one_file, deployment, tmp_path):
    many = replace(one_file, schema=deployment[0].schema)
    fewer = replace(many, data=write(tmp_path / "fewer.csv", visits(40)))
    assert load_problem(fewer).recipe == load_problem(many).recipe


def test_only_a_model_that_epsilon_covers_is_set_apart_to_be_shared(one_file, deployment):
    reviewed = replace(one_file, schema=deployment[0].schema, rounds=1)
    out = Path(one_file.out)
    for uncovered in (replace(reviewed, noise="off"), replace(reviewed, schema=None)):
        run(reviewed)
        (shared,) = out.glob("shareable/[!.]*")
        assert shared.read_bytes() == (out / "model.safetensors").read_bytes()
        run(uncovered)
        assert not shared.exists()

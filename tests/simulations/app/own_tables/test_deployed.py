"""Runs in which each site reads a table of its own."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest

from flower_secure.errors import FileError, RoundError
from flower_secure.privacy.ledger_statement import read_statements
from tests.simulation_grid import grid_for
from tests.simulations.app.own_tables.runs import command, run, visits, write


def with_snapshot(site, rows=None):
    data = site["data"] if rows is None else write(Path(site["data"]).with_suffix(".tsv"), rows)
    command("site", "snapshot", data, "--schema", site["schema"], "--out", f"{data}.snapshot")
    Path(data).unlink()
    return site | {"data": f"{data}.snapshot"}


@pytest.fixture
def deployment(deployment):
    settings, sites = deployment
    return settings, list(map(with_snapshot, sites))


@pytest.mark.parametrize("noise", ["local", "distributed"])
def test_deployed_sites_train_on_their_own_files(deployment, noise):
    settings, sites = deployment
    settings = replace(settings, noise=noise, colluders=int(noise != "local"))
    grid = grid_for(settings, sites, schema="/at/the/coordinator.toml", sites="auto")
    summary = run(settings, grid)
    assert (summary["rounds"], summary["auc"], summary["pooled_auc"]) == (2, None, None)
    assert not (Path(settings.out) / "site-logs").exists()
    for site in sites:
        assert 0.99 < read_statements(Path(site["dp-ledger"]))[0].epsilon <= 1
    with pytest.raises(FileError, match="exists already, and is not overwritten"):
        run(settings, grid)


def test_a_site_with_its_own_data_declines_without_a_ledger(deployment):
    settings, sites = deployment
    sites[0] = {key: sites[0][key] for key in ("data", "schema")}
    with pytest.raises(RoundError, match="1 × no-ledger"):
        run(settings, grid_for(settings, sites))


@pytest.mark.parametrize(
    ("run_config", "code"),
    [
        ({"epsilon": 50.0}, "budget-spent"),
        ({"data": "/another.csv"}, "no-data"),
        ({"scenario": "nhanes", "schema": "auto"}, "no-data"),
        ({"model": "ward_models:build"}, "not-allowed"),
    ],
)
def test_the_run_config_chooses_no_budget_file_or_code(deployment, factory, run_config, code):
    settings, sites = deployment
    with pytest.raises(RoundError, match=f"3 × {code}"):
        run(settings, grid_for(settings, sites, **run_config))
    assert "ward_models" not in sys.modules


def test_a_site_runs_the_model_that_its_node_config_names(deployment, factory):
    settings, sites = deployment
    settings = replace(settings, model=factory, rounds=1)
    assert run(settings, grid_for(settings, [site | {"model": factory} for site in sites]))[
        "rounds"
    ]


def test_a_site_with_another_schema_declines(deployment, tmp_path):
    settings, sites = deployment
    text = Path(settings.schema).read_text().replace('positive = ["yes"]', 'positive = ["no"]')
    (tmp_path / "other.toml").write_text(text)
    sites[0]["schema"] = str(tmp_path / "other.toml")
    with pytest.raises(RoundError, match="1 × schema-mismatch"):
        run(settings, grid_for(settings, sites))


@pytest.mark.parametrize("noise", ["local", "distributed"])
def test_a_deployed_site_with_one_patient_trains(deployment, noise):
    settings, sites = deployment
    sites[0] = with_snapshot(sites[0], visits(1))
    settings = replace(settings, noise=noise, rounds=1, colluders=int(noise != "local"))
    assert run(settings, grid_for(settings, sites))["history"][0]["sites_counted"] == 3


def test_a_rows_fault_is_found_in_private_and_a_node_declines_every_file_alike(deployment, caplog):
    settings, sites = deployment
    with pytest.raises(FileError, match="column 'ward'"):
        with_snapshot(sites[0], visits(60).assign(ward="east"))
    sites[0]["data"] = write(Path(sites[0]["data"]).with_name("sound.csv"), visits(60))
    with pytest.raises(RoundError, match="1 × no-data") as failure:
        run(settings, grid := grid_for(settings, sites))
    assert "`flower-secure site snapshot` makes one" in caplog.text
    assert b"sound" not in b"".join([*grid.received, str(failure.value).encode()])


def test_a_snapshot_serves_the_schema_that_it_was_read_with(deployment, caplog):
    settings, sites = deployment
    schema = Path(settings.schema)
    schema.write_text(schema.read_text().replace('"NULL"', '"NULL", "70"'))
    with pytest.raises(RoundError, match="3 × no-data"):
        run(settings, grid_for(settings, sites))
    assert "made with another schema" in caplog.text


def test_neither_a_site_nor_the_coordinator_takes_a_draft(deployment, tmp_path):
    settings, sites = deployment
    text = Path(settings.schema).read_text().replace("drafted = false", "drafted = true")
    (draft := tmp_path / "draft.toml").write_text(text)
    with pytest.raises(FileError, match="set drafted = false"):
        run(replace(settings, schema=str(draft)), grid_for(settings, sites))
    sites[0]["schema"] = str(draft)
    with pytest.raises(RoundError, match="1 × no-data"):
        run(settings, grid_for(settings, sites))


def test_a_site_whose_ids_repeat_cannot_declare_one_row_per_patient(deployment):
    settings, sites = deployment
    schema = Path(settings.schema)
    schema.write_text(schema.read_text().replace('patient_column = "patient"', ""))
    with pytest.raises(FileError, match="'patient' looks like a patient's id and repeats"):
        with_snapshot(sites[0], visits(60))

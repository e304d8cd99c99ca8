import sys
import tempfile
from dataclasses import replace

import pytest
import torch

from flower_secure.tables.schema import schema_text
from flower_secure.training.settings import Settings
from flower_secure.training.tables import run_schema
from tests.simulations.app.own_tables.runs import visits, write

FACTORY = """
from torch import nn

def build(features, outputs):
    return nn.Sequential(nn.Linear(features, 3), nn.Tanh(), nn.Linear(3, outputs))

def no_bias(features, outputs):
    return nn.Sequential(nn.Linear(features, outputs), nn.Linear(outputs, outputs, bias=False))

def logs(features, outputs):
    return nn.Sequential(nn.Linear(features, outputs), nn.LogSoftmax(1))

def too_wide(features, outputs):
    return nn.Linear(features, outputs + 1)
"""


QUICK = {"aggregation": "secret-share", "rounds": 2}


@pytest.fixture(autouse=True)
def _private_and_single_threaded(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def one_file(tmp_path):
    data, out = write(tmp_path / "all.csv", visits(300)), str(tmp_path / "out")
    roles = {"label": "died", "patient_column": "patient", "drop": "stage"}
    return Settings(data=data, sites=3, out=out, **roles, **QUICK)


@pytest.fixture
def staged(one_file):
    return replace(one_file, label="stage", drop="died")


@pytest.fixture
def factory(tmp_path, monkeypatch):
    (tmp_path / "ward_models.py").write_text(FACTORY)
    monkeypatch.syspath_prepend(tmp_path)
    yield "ward_models:build"
    sys.modules.pop("ward_models", None)


@pytest.fixture
def deployment(tmp_path, one_file):
    """The coordinator's settings, and three sites' node configs."""
    schema = tmp_path / "agreed.toml"
    schema.write_text(schema_text(run_schema(one_file).model_copy(update={"drafted": False})))
    sites = [
        {
            "data": write(tmp_path / f"own-{site}.csv", visits(60, first=1000 * site)),
            "schema": str(schema),
            "dp-ledger": str(tmp_path / f"own-{site}.sqlite"),
            "dp-dataset": "ward",
            "dp-epsilon-cap": 1.0,
            "dp-noise": "local, distributed",
        }
        for site in range(3)
    ]
    return Settings(schema=str(schema), sites=3, min_sites=3, out=one_file.out, **QUICK), sites

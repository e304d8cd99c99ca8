"""The tutorials that need a consortium are followed in tests/consortium."""

import os
import re
import shutil
import tempfile
from pathlib import Path

import pandas as pd
import pytest

from flower_secure.simulations.launch.launcher import private_superlink
from flower_secure.simulations.launch.offline import prepare_offline_home
from tests.tutorials import follow

pytestmark = pytest.mark.slow


@pytest.fixture
def environment():
    with tempfile.TemporaryDirectory(prefix="fs-", dir="/tmp") as home:
        own = {"RAY_TMPDIR": home, "PYTHONUTF8": "1", "PYTHONUNBUFFERED": "1"}
        yield os.environ | prepare_offline_home(Path(home)) | own


def test_protect_my_flower_app(tmp_path, environment):
    with private_superlink(Path(environment["HOME"]), environment):
        logs = list(follow("protect-my-app.md", tmp_path, environment))
    plain, secure, private = (re.findall(r"accuracy (\S+)", log) for log in logs)
    assert secure == plain
    assert float(private[-1]) > 0.8


def test_run_a_study_on_my_tables(tmp_path, environment):
    shutil.copy(
        Path(__file__).parents[1] / "simulations/data/nhanes.csv", tmp_path / "patients.csv"
    )
    assert len(list(follow("run-a-study.md", tmp_path, environment))) == 4
    risks, rows = (pd.read_csv(tmp_path / name) for name in ("risks.csv", "patients.csv"))
    assert risks["risk"].corr(rows["diabetes"]) > 0.3

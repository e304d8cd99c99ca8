import json
from pathlib import Path

import pytest

from flower_secure.simulations.launch.launcher import RunError, run_flower_app

pytestmark = pytest.mark.slow

PYPROJECT = """
[project]
name = "probe"
version = "1.0.0"
[tool.flwr.app]
publisher = "tests"
components = {serverapp = "probe:server", clientapp = "probe:client"}
config = {text = ""}
"""
APP = """
import json, os, pathlib
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

client = ClientApp()
server = ServerApp()

@server.main()
def main(grid, context):
    print("SEEN", json.dumps({
        "text": context.run_config["text"],
        "home": str(pathlib.Path.home()),
        "ray": (pathlib.Path.home() / "ray_bootstrap_config.yaml").read_text(),
        "telemetry": os.environ["FLWR_TELEMETRY_ENABLED"],
    }))
    raise ValueError("the probe gives up")
"""


def test_an_app_runs_in_a_private_home_and_its_failure_is_raised(tmp_path, monkeypatch):
    monkeypatch.delenv("FLWR_TELEMETRY_ENABLED")
    (tmp_path / "pyproject.toml").write_text(PYPROJECT)
    (tmp_path / "probe.py").write_text(APP)
    text = """St. Mary's "ε" ward.toml"""
    lines = []
    with pytest.raises(RunError, match=r"^the run failed: the probe gives up$"):
        run_flower_app(tmp_path, {"text": text}, nodes=1, on_line=lines.append)
    (seen,) = (json.loads(line.partition("SEEN")[2]) for line in lines if "SEEN {" in line)
    assert (seen["text"], seen["ray"], seen["telemetry"]) == (text, "{}\n", "0")
    assert not Path(seen["home"]).exists()


def test_the_cause_of_a_failure_is_the_one_that_the_app_sent(tmp_path):
    sends = """from flower_secure.training.progress import Failed, send
    send(Failed("too few sites"))
    raise"""
    (tmp_path / "pyproject.toml").write_text(PYPROJECT)
    (tmp_path / "probe.py").write_text(APP.replace("raise", sends))
    with pytest.raises(RunError, match=r"^the run failed: too few sites$"):
        run_flower_app(tmp_path, {}, nodes=1, on_line=lambda line: None)


def test_a_folder_that_is_no_app_is_an_error(tmp_path):
    with pytest.raises(RunError, match=r"^flwr run failed: .*pyproject\.toml"):
        run_flower_app(tmp_path, {})


def test_a_ray_that_cannot_start_is_named_as_the_cause(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES", "1")
    (tmp_path / "pyproject.toml").write_text(PYPROJECT)
    (tmp_path / "probe.py").write_text(APP.replace('raise ValueError("the probe gives up")', ""))
    with pytest.raises(RunError, match=r"^the run failed: .*object store memory"):
        run_flower_app(tmp_path, {}, nodes=1, on_line=lambda line: None)

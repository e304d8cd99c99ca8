"""The wheel, installed outside the checkout and used from another folder."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
INSTALLED_AS = {
    "flower_secure": "flower_secure",
    "clients": "flower_secure/clients",
    "simulations": "flower_secure/simulations",
    "strategies": "flower_secure/strategies",
}
PROJECT = """
[project]
name = "own-packages"
version = "1.0.0"

[tool.flwr.app]
publisher = "someone"

[tool.flwr.app.components]
serverapp = "strategies:app"
clientapp = "clients:app"
"""
COORDINATOR = """
import numpy as np
from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

import flower_secure.strategies as secure

app = ServerApp()

@app.main()
def main(grid, context):
    wrapped = FedAvg(min_train_nodes=3, min_available_nodes=3, fraction_evaluate=0)
    result = secure.SecretShareStrategy(wrapped).start(grid, ArrayRecord([np.zeros(1)]), 1)
    print(f"mean {result.arrays.to_numpy_ndarrays()[0][0]:.3f} by {secure.__file__}")
"""
SITE = """
import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from flower_secure.clients import secure_mod

app = ClientApp(mods=[secure_mod])

@app.train()
def train(message, context):
    arrays = ArrayRecord([np.array([1.5 * context.node_config["partition-id"]])])
    content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 10})})
    return Message(content, reply_to=message)
"""


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *arguments, "--no-deps", "--no-index"], check=True)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, since a build leaves files behind."""
    folder = tmp_path_factory.mktemp("source")
    for name in INSTALLED_AS:
        shutil.copytree(
            ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", ".*")
        )
    for name in ["pyproject.toml", "README.md"]:
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", source, "--no-build-isolation", "--wheel-dir", folder)
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture(scope="module")
def environment(wheel, tmp_path_factory):
    return environment_with(wheel, tmp_path_factory.mktemp("environment"))


@pytest.fixture(scope="module")
def environment_from_git(source, tmp_path_factory):
    clone = shutil.copytree(
        source,
        tmp_path_factory.mktemp("git") / "repository",
        ignore=shutil.ignore_patterns("build", "*.egg-info"),
    )
    shutil.copy(ROOT / ".gitignore", clone)
    git = ["git", "-C", clone, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for words in (["init"], ["add", "."], ["commit", "--message", "All"]):
        subprocess.run([*git, *words], check=True, capture_output=True)
    return environment_with(f"git+{clone.as_uri()}", tmp_path_factory.mktemp("environment"))


def environment_with(package, folder):
    """Make a new environment, which borrows this one's other packages."""
    venv.create(folder, symlinks=True)
    python = folder / "bin" / "python"
    # The .pth files in a folder that is added this way are not run, so no editable install is.
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib") + "\n")
    pip("--python", python, "install", "--no-build-isolation", "--ignore-installed", package)
    # Flower starts its parts by name, and this environment's would see the checkout.
    for entry in distribution("flwr").entry_points.select(group="console_scripts"):
        script = folder / "bin" / entry.name
        call = f"from {entry.module} import {entry.attr} as main\nraise SystemExit(main())"
        script.write_text(f"#!{python}\n{call}\n")
        script.chmod(0o755)
    return folder


def run(environment, folder, program, *arguments):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables["PATH"] = os.pathsep.join([str(environment / "bin"), os.defpath])
    command = [environment / "bin" / program, *arguments]
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_wheel_holds_every_module_template_and_data_file(source, wheel):
    expected = {
        f"{target}/{file.relative_to(source / name)}"
        for name, target in INSTALLED_AS.items()
        for file in (source / name).rglob("*")
        if file.is_file()
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


def test_the_environment_cannot_see_the_checkout(environment, tmp_path):
    code = "import flower_secure, sys; print(*flower_secure.__path__); print(*sys.path, sep='\\n')"
    package, *search = run(environment, tmp_path, "python", "-c", code).splitlines()
    assert Path(package).is_relative_to(environment)
    assert str(ROOT) not in search
    assert "__editable__" not in run(
        environment, tmp_path, "python", "-c", "import sys; print(*sys.modules)"
    )


@pytest.mark.parametrize("installed", ["environment", "environment_from_git"])
def test_simulate_and_study_run_from_another_folder(installed, request, tmp_path):
    environment, data = request.getfixturevalue(installed), ROOT / "simulations/data/nhanes.csv"
    plan = ROOT / "examples/study/plan.toml"
    run(environment, tmp_path, "flower-secure", "study", plan, "--data", data, "--out", "study")
    assert "Methods" in (tmp_path / "study/report.html").read_text(encoding="utf-8")
    run(environment, tmp_path, "flower-secure", "simulate", "--rounds", "2", "--sites", "3")
    out = tmp_path / "out"
    assert json.loads((out / "summary.json").read_bytes())["rounds"] == 2
    assert all((out / name).stat().st_size for name in ["model.safetensors", "report.html"])


def test_an_app_may_have_its_own_strategies_and_clients(environment, tmp_path):
    (tmp_path / "pyproject.toml").write_text(PROJECT)
    for package, code in [("strategies", COORDINATOR), ("clients", SITE)]:
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").write_text(code)
    code = (
        "from pathlib import Path; from flower_secure.simulations import run_flower_app; "
        "run_flower_app(Path(), {}, nodes=3)"
    )
    assert f"mean 1.500 by {environment}" in run(environment, tmp_path, "python", "-c", code)

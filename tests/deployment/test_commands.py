"""`flower-secure bundle`, and the ways in which `flower-secure supernode` refuses to start."""

import hashlib
import subprocess

import pytest

from flower_secure.flower.fab import Bundle
from tests.consortium_files import make_consortium
from tests.deployment.federation import PATIENCE_SECONDS
from tests.deployment.marking_app import MarkingApp


def run(folder, *command):
    return subprocess.run(
        command, cwd=folder, capture_output=True, text=True, timeout=PATIENCE_SECONDS
    )


@pytest.mark.slow
def test_bundle_prints_the_hash_of_what_flower_builds_and_runs_none_of_it(tmp_path):
    app = MarkingApp(tmp_path / "app")
    printed = run(tmp_path, "flower-secure", "bundle", "app")
    assert "'marking_client:app'" in printed.stderr
    assert "'marking_server.py'" in printed.stderr
    assert not app.ran
    run(tmp_path, "flwr", "build", "--app", "app").check_returncode()
    (fab,) = tmp_path.glob("*.fab")
    assert printed.stdout == hashlib.sha256(fab.read_bytes()).hexdigest() + "\n"


def test_the_hash_covers_the_choice_of_client_app(tmp_path):
    app = MarkingApp(tmp_path / "app")
    before, project = Bundle.build(app.folder).digest, app.folder / "pyproject.toml"
    project.write_text(project.read_text().replace("marking_client:", "elsewhere:"))
    assert Bundle.build(app.folder).digest != before


@pytest.mark.slow
@pytest.mark.parametrize("project", [None, "not toml", "[project]"])
def test_bundle_explains_a_folder_that_is_no_app_in_one_line(tmp_path, project):
    if project is not None:
        (tmp_path / "pyproject.toml").write_text(project)
    printed = run(tmp_path, "flower-secure", "bundle", ".")
    assert (printed.returncode, printed.stdout, printed.stderr.count("\n")) == (1, "", 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("node_config", "cause"),
    [
        ("partition-id=0", "names the site's policy"),
        ("secure-policy=unquoted", 'key="text"'),
        ('secure-policy="missing.toml"', "missing.toml cannot be read"),
        ('secure-policy="site-0/policy.toml"', "has no approved-bundles"),
    ],
)
def test_a_supernode_needs_a_policy_that_approves_something(tmp_path, node_config, cause):
    make_consortium(tmp_path)
    # Flower would stop at this key, before it connects to anything.
    (tmp_path / "empty").touch()
    flags = ["--superlink=127.0.0.1:0", "--root-certificates=empty", f"--node-config={node_config}"]
    printed = run(
        tmp_path, "flower-secure", "supernode", "--auth-supernode-private-key=empty", *flags
    )
    assert printed.returncode
    (line,) = printed.stderr.splitlines()
    assert cause in line

"""Flower's private parts stay in `flower_secure/flower/`, and load only where they are needed."""

import runpy
import subprocess
import sys
from pathlib import Path

CHECKS = runpy.run_path(str(Path(__file__).parents[1] / "scripts" / "check_source.py"))
PRIVATE_IMPORTS = {
    "flwr.common.constant": "from flwr.common import constant",
    "flwr.common.config": "from flwr.common.config import parse_config_args",
    "flwr.proto.runtime_pb2": "import flwr.proto.runtime_pb2",
    "flwr.server.compat": "from flwr.server import compat",
    "flwr.supercore.run": "def later():\n    from flwr.supercore.run import Run",
}


def test_import_linter_names_each_private_import_outside_that_folder(tmp_path, capfd):
    CHECKS["lay_out"](tmp_path)
    source = "\n".join(["from flwr.app import Message", *PRIVATE_IMPORTS.values()])
    for folder in ("clients", "flower"):
        (tmp_path / "flower_secure" / folder / "stray.py").write_text(source)
    assert not CHECKS["layers_hold"](tmp_path)
    report = " ".join(capfd.readouterr().out.split())
    for module in PRIVATE_IMPORTS:
        assert f"flower_secure.clients.stray -> {module} " in report
    assert "stray -> flwr.app" not in report
    assert "flower.stray" not in report


def test_the_mod_and_the_strategies_load_neither_the_supernode_nor_the_command_line():
    program = "import sys, flower_secure.clients, flower_secure.strategies; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "flower_secure.clients.mod" in loaded
    assert not {"flwr.cli", "flwr.supernode"}.intersection(loaded)

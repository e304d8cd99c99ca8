"""An app that leaves a file behind as soon as any of its code runs."""

PROJECT = """\
[project]
name = "marking"
version = "1.0.0"

[tool.flwr.app]
publisher = "tests"

[tool.flwr.app.components]
serverapp = "marking_server:app"
clientapp = "marking_client:app"

[tool.flwr.app.config]
word = "own"
overridden = ""
"""

CLIENT = """\
from pathlib import Path

Path({marker!r}).touch()

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp

from flower_secure.clients.mod_rules import RUNNING_BUNDLE

app = ClientApp()


@app.query()
def query(message, context):
    context.state["seen"] = ConfigRecord(dict(context.run_config))
    context.state["bundle"] = ConfigRecord(dict(hash=RUNNING_BUNDLE.get().hex()))
    return Message(RecordDict(), reply_to=message)
"""

SERVER = """\
import numpy as np
from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from flower_secure.strategies import SecretShareStrategy

app = ServerApp()


@app.main()
def main(grid, context):
    everyone = FedAvg(min_train_nodes=3, min_available_nodes=3)
    SecretShareStrategy(everyone).start(grid, ArrayRecord([np.zeros(3)]), 1)
"""


class MarkingApp:
    """Two of these have the same name and version, and different hashes."""

    def __init__(self, folder):
        self.folder, self._marker = folder, folder.with_suffix(".ran")
        self.client = folder / "marking_client.py"
        folder.mkdir()
        (folder / "pyproject.toml").write_text(PROJECT)
        (folder / "marking_server.py").write_text(SERVER)
        self.client.write_text(CLIENT.format(marker=str(self._marker)))

    @property
    def ran(self):
        return self._marker.exists()

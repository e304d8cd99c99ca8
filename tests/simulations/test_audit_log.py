import tempfile

import pytest

from flower_secure.simulations import client_app
from flower_secure.simulations.server_app import coordinate
from flower_secure.simulations.settings import Settings
from flower_secure.trust.audit.public_files import PublicFiles
from flower_secure.trust.audit.reading import read_log
from tests.grid import LocalGrid


@pytest.mark.parametrize("aggregation", ["secret-share", "plain"])
def test_the_output_folder_has_a_log_of_each_round(tmp_path, monkeypatch, aggregation):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    settings = Settings(aggregation=aggregation, sites=3, rounds=2, out=str(tmp_path / "out"))
    grid = LocalGrid(client_app.app, 3, lambda partition: {"num-partitions": 3})
    for context in grid.contexts.values():
        context.run_config.update(settings.to_run_config())
    coordinate(grid, settings)
    log = read_log(tmp_path / "out" / "audit.jsonl", PublicFiles([]))
    assert [line.round for line in log.lines if line.event == "round"] == [1, 2]

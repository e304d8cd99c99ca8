import tempfile

import pytest

from flower_secure.errors import RoundError
from flower_secure.flower.runtime import audit_folder
from flower_secure.simulations.server_app import coordinate
from flower_secure.training.settings import Settings
from flower_secure.trust.audit.reading import PublicFiles, read_log
from flower_secure.trust.audit.writing import FINGERPRINT_KEY_FILE
from tests.grid import RUN
from tests.simulation_grid import grid_for


@pytest.fixture(autouse=True)
def _private_folders(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("FLWR_HOME", str(tmp_path / "home"))


@pytest.mark.parametrize("aggregation", ["secret-share", "plain"])
def test_the_output_folder_has_a_log_of_each_round(tmp_path, aggregation):
    settings = Settings(aggregation=aggregation, sites=3, rounds=2, out=str(tmp_path / "out"))
    coordinate(grid_for(settings), settings)
    log = read_log(tmp_path / "out" / "audit.jsonl", PublicFiles([]))
    assert [line.round for line in log.lines if line.event == "round"] == [1, 2]


def test_the_sites_fingerprint_key_stays_out_of_the_output_folder(tmp_path):
    settings = Settings(aggregation="secret-share", sites=3, rounds=1, out=str(tmp_path / "out"))
    coordinate(grid_for(settings), settings)
    key = (audit_folder() / FINGERPRINT_KEY_FILE).read_bytes()
    kept = [path for path in tmp_path.glob("out/**/*") if path.is_file()]
    assert sum(path.match("site-logs/*/site-*.jsonl") for path in kept) == 3
    assert [path for path in kept if key in path.read_bytes()] == []


def test_a_failed_run_keeps_its_sites_logs(tmp_path):
    settings = Settings(aggregation="secret-share", sites=3, out=str(tmp_path / "out"))
    grid = grid_for(settings)
    grid.loses = lambda message: message.metadata.dst_node_id != 101
    with pytest.raises(RoundError, match="too-few-sites"):
        coordinate(grid, settings)
    (kept,) = (path for path in tmp_path.glob("out/site-logs/**/*") if path.is_file())
    assert kept == tmp_path / f"out/site-logs/{RUN}/site-101.jsonl"
    assert kept.stat().st_mode & 0o777 == 0o600
    assert read_log(kept, PublicFiles([])).lines[0].node == "101"

"""The mod gives a site's ledger a witness, wherever the site's audit log is."""

import shutil

import pytest
from flwr.serverapp.strategy import FedAvg

from flower_secure.strategies import SecretShareStrategy, SiteNoise
from tests.consortium_files import make_consortium
from tests.grid import LocalGrid, first_model, message_app, record
from tests.pinned_grid import grid_of, pinned_strategy

NOISE = SiteNoise(mode="local", epsilon=1, rounds=1, clipping_norm=1)
DP = {"dataset": "ward", "epsilon-cap": 9.0, "unit": "site"}


def left_out(strategy, grid):
    strategy.start(grid, record(first_model()), 1)
    return strategy.reports[0].left_out


@pytest.mark.parametrize(
    ("key", "value", "folder"),
    [
        ("other", "", "home/flower-secure/audit"),
        ("secure-audit-log", "logs/audit.jsonl", "logs"),
        ("dp-witness", "apart", "apart"),
    ],
)
def test_a_deleted_ledger_is_noticed_in_a_later_run(key, value, folder, tmp_path, monkeypatch):
    def config(site):
        keys = {f"dp-{name}": setting for name, setting in DP.items()}
        return {"dp-ledger": str(tmp_path / f"{site}.db"), key: str(tmp_path / value), **keys}

    def train(run):
        strategy = SecretShareStrategy(FedAvg(fraction_evaluate=0), noise=NOISE)
        return left_out(strategy, LocalGrid(message_app(), 4, config, run))

    monkeypatch.setenv("FLWR_HOME", str(tmp_path / "home"))
    assert train(1) == {}
    (tmp_path / "0.db").unlink()
    assert train(2) == {101: "ledger-damaged"}
    assert len(list((tmp_path / folder).glob("*.witness"))) == 4


def test_so_is_a_policys_whole_folder_that_was_restored(tmp_path):
    def train(run):
        strategy = pinned_strategy(files, "secret-share", FedAvg(fraction_evaluate=0), noise=NOISE)
        return left_out(strategy, grid_of(files, message_app(), run))

    files = make_consortium(tmp_path, 4, dp={"ledger": "ledger.db", **DP})
    shutil.copytree(tmp_path / "site-0", tmp_path / "backup")
    assert train(1) == {}
    shutil.rmtree(tmp_path / "site-0")
    (tmp_path / "backup").rename(tmp_path / "site-0")
    assert train(2) == {101: "ledger-damaged"}

import pytest
from typer.testing import CliRunner

from flower_secure.cli.main import app
from flower_secure.errors import FileError, Refusal
from flower_secure.privacy.accounting import GaussianEvent
from flower_secure.privacy.ledger import Ledger


def show(path):
    return CliRunner().invoke(app, ["ledger", str(path)], catch_exceptions=False).output


def test_it_shows_what_is_spent_by_which_run_and_what_is_left(tmp_path):
    path, spend = tmp_path / "ledger.db", [GaussianEvent(5.0)]
    ward = Ledger(path, "[bold]ward[/red]\x1b", 2.0)
    ward.charge(7, spend, unit="patient", mode="local")
    ward.charge(2**64 - 1, spend, unit="patient", mode="central")
    Ledger(path, "watch", 3.0, 1e-6, "site").charge(8, spend, unit="site", mode="local")

    first, second = show(path).split("\n\n")
    assert r"'[bold]ward[/red]\x1b'" in first
    assert "Spent  ε = 1.061 per patient, δ = 1e-05" in first
    assert "Left   ε = 0.939 per patient, δ = 1e-05" in first
    assert first.count("ε = 0.726 per patient, δ = 1e-05 by itself") == 2
    assert first.index("Run 7,") < first.index(f"Run {2**64 - 1},")
    assert "does not hold against the coordinator" in first
    assert "Cap    ε = 3.000 per site, δ = 1e-06" in second
    assert "coordinator" not in second


def test_a_missing_or_empty_file_is_not_shown_as_unspent(tmp_path):
    path = tmp_path / "ledger.db"
    with pytest.raises(FileError, match="there is no ledger at"):
        show(path)
    assert not path.exists()
    path.touch()
    with pytest.raises(Refusal, match="ledger-damaged"):
        show(path)

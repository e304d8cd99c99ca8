import re

import pytest
from typer.testing import CliRunner

from flower_secure.cli.main import app
from flower_secure.errors import FileError, Refusal
from flower_secure.privacy.accounting import GaussianEvent
from flower_secure.privacy.ledger import EXACT_KINDS, Ledger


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
    assert "not against the coordinator" in first
    assert "Cap    ε = 3.000 per site, δ = 1e-06" in second
    assert "coordinator" not in second
    assert "Unit   one patient" in first
    assert "Unit   this whole site" in second
    assert "patient" not in second


def test_a_missing_or_empty_file_is_not_shown_as_unspent(tmp_path):
    path = tmp_path / "ledger.db"
    with pytest.raises(FileError, match="there is no ledger at"):
        show(path)
    assert not path.exists()
    path.touch()
    with pytest.raises(Refusal, match="ledger-damaged"):
        show(path)


@pytest.fixture
def ward(tmp_path):
    return Ledger(tmp_path / "ledger.db", "ward", 9.0)


def spend(ledger, run_id=1, mode="local", **terms):
    ledger.charge(run_id, [GaussianEvent(5.0)], unit="patient", mode=mode, **terms)


def test_the_weakest_run_decides_against_whom_the_total_holds(ward):
    together = "against the coordinator together with"
    model = "only against those who get the model{}, not against the coordinator"
    runs = [
        ("local", 0, "against everyone", None),
        ("distributed", 2, f"{together} at most 2 other sites", None),
        (
            "distributed",
            3,
            f"{together} at most 3 other sites",
            f"{together} at most 2 other sites",
        ),
        ("distributed", 0, f"{together} no other site", None),
        ("local", 0, "against everyone", f"{together} no other site"),
        ("central", 0, model.format(""), model.format(" (with the help of no other site)")),
    ]
    for run_id, (mode, colluders, own, total) in enumerate(runs):
        spend(ward, run_id, mode, colluders=colluders)
        text = show(ward.path)
        assert re.findall(r"It holds (.*)\.", text)[-1] == own
        assert f"In total, ε holds {total or own}." in text


def test_each_spend_shows_its_purpose_and_whether_it_had_patient_ids(ward):
    spend(ward, has_ids=True)
    spend(ward, has_ids=True)
    assert "row" not in show(ward.path)
    spend(ward, purpose="evaluate", has_ids=False)
    assert "Some spends had no patient ids" in show(ward.path)
    assert "unknown" not in show(ward.path)
    spend(ward, purpose="statistics")
    text = show(ward.path)
    assert "Training: 2 sums with local noise, per patient id\n" in text
    assert "Evaluation: 1 sum with local noise, per row (no patient ids)\n" in text
    assert "For 'statistics': 1 sum with local noise, per row or patient id (unknown)\n" in text
    assert "their ε may be per row" in text


def test_every_exact_figure_is_listed(ward):
    spend(ward)
    assert "No exact figure has left since the ledger began to record them" in show(ward.path)
    for kind in EXACT_KINDS:
        ward.note_exact(2, kind, [f"a {kind}", "loss"])
    ward.note_exact(2, "evaluation", ["loss", "a evaluation"])
    text = show(ward.path)
    assert "No exact figure" not in text
    assert "ε does not cover them" in text
    assert re.search(r"In run 2, exact evaluation metrics: .*\n +2 times, from 2.* to 2", text)
    for kind in EXACT_KINDS:
        assert f": 'a {kind}', 'loss'\n" in text
    assert text.count("once, at 2") == len(EXACT_KINDS) - 1


def test_a_name_cannot_write_a_line_or_steer_the_terminal(ward):
    name = "x\n  No exact figure has left\r\x1b[2J\u202e"
    spend(ward, purpose=name)
    ward.note_exact(1, "evaluation", [name, "\udc80"])
    lines = show(ward.path).split("\n")
    assert all(line.isprintable() for line in lines)
    assert sum(repr(name) in line for line in lines) == 2

"""The app's two halves, joined in this process, with the node configs of Flower's simulation."""

import json
import tempfile

import pytest

from flower_secure.errors import Refusal, RoundError, SettingError
from flower_secure.privacy.ledger_statement import read_statements
from flower_secure.simulations.server_app import coordinate
from flower_secure.training.settings import Settings
from tests.simulation_grid import grid_for, virtual_sites

SITES = 3


@pytest.fixture
def kept(tmp_path):
    return tmp_path / "ledgers"


@pytest.fixture
def run(tmp_path):
    run_ids = iter(range(1, 100))

    def run(own_keys=None, **changes):
        """Return the summary. `own_keys` go into the node config of site 0."""
        defaults = {"aggregation": "secret-share", "noise": "distributed", "epsilon": 1.0}
        defaults |= {"sites": SITES, "rounds": 2, "out": str(tmp_path / "out")}
        settings = Settings(**defaults | changes)
        sites = virtual_sites(settings)
        sites[0] |= own_keys or {}
        coordinate(grid_for(settings, sites, next(run_ids)), settings)
        return json.loads((tmp_path / "out/summary.json").read_text())

    return run


def statements(folder):
    return [read_statements(path)[0] for path in sorted(folder.glob("*.sqlite"))]


@pytest.mark.parametrize(
    ("aggregation", "noise"),
    [
        ("plain", "local"),
        *(
            (aggregation, noise)
            for aggregation in ("paillier", "secret-share")
            for noise in ("local", "distributed", "central")
        ),
    ],
)
def test_a_run_spends_a_new_ledger_and_the_next_is_refused(run, kept, aggregation, noise):
    settings = {"aggregation": aggregation, "noise": noise, "ledger": str(kept)}
    summary = run(**settings)
    assert [entry["sites_counted"] for entry in summary["history"]] == [SITES] * 2
    assert 0.99 < summary["epsilon"] <= 1
    spent = statements(kept)
    assert [(each.cap, each.runs[0].modes) for each in spent] == [(1, (noise,))] * SITES
    assert [each.epsilon for each in spent] == pytest.approx([summary["epsilon"]] * SITES)
    with pytest.raises(Refusal, match=r"budget-spent: .*site-0.* past its cap of 1$"):
        run(**settings)
    assert statements(kept) == spent


@pytest.mark.parametrize("change", [{"epsilon": 4.0}, {"delta": 0.5}, {"sites": 7}, {"seed": 1}])
def test_no_setting_renews_a_spent_ledger(run, kept, change):
    run(ledger=str(kept))
    with pytest.raises(Refusal, match="past its cap of 1"):
        run(ledger=str(kept), **change)


def test_a_given_cap_lasts_for_later_runs_and_cannot_be_raised(run, kept):
    run(ledger=str(kept), ledger_cap=1.5)
    assert run(ledger=str(kept))["rounds"] == 2
    spent = statements(kept)
    assert [(each.cap, len(each.runs)) for each in spent] == [(1.5, 2)] * SITES
    # There is room for the first round of a third run, and not for its second.
    with pytest.raises(Refusal, match="budget-spent"):
        run(ledger=str(kept))
    with pytest.raises(SettingError, match=r"ledger-cap = 9 .* the cap of 1\.5"):
        run(ledger=str(kept), ledger_cap=9)
    assert statements(kept) == spent


def test_fresh_ledgers_start_empty_and_are_removed(run, tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    assert [run()["rounds"] for _ in range(2)] == [2, 2]
    assert not list(temporary.glob("flower-secure*"))


def test_without_ledgers_a_site_still_keeps_to_the_run_s_budget(run, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "on-another-machine"))
    assert 0.99 < run(ledger="none")["epsilon"] <= 1


def test_no_ledger_in_the_run_config_leaves_a_real_site_its_own(run, tmp_path):
    own = {"dp-ledger": str(tmp_path / "own.sqlite"), "dp-dataset": "ward", "dp-epsilon-cap": 1.0}
    own |= {"dp-one-row-per-patient": True, "dp-noise": "distributed", "dp-colluders": 0}
    run(own, ledger="none")
    assert statements(tmp_path)[0].epsilon > 0.99


def test_devices_are_charged_as_whole_sites(run, kept):
    devices = {"scenario": "iot", "noise": "local", "ledger": str(kept)}
    run(**devices)
    assert [(each.unit, each.epsilon > 0.99) for each in statements(kept)] == [("site", True)] * 3
    with pytest.raises(Refusal, match="budget-spent"):
        run(**devices)
    with pytest.raises(Refusal, match=r"ledger-unit: .*site-0"):
        run(ledger=str(kept))


def test_a_damaged_ledger_stops_the_run_and_is_not_replaced(run, kept):
    run(ledger=str(kept), ledger_cap=9)
    (kept / "site-1.sqlite").write_bytes(b"")
    with pytest.raises(Refusal, match="ledger-damaged"):
        run(ledger=str(kept))
    assert (kept / "site-1.sqlite").read_bytes() == b""


def test_a_run_config_needs_an_absolute_ledger(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SettingError, match="absolute"):
        run(ledger="ledgers")


def test_the_run_config_chooses_neither_ledger_nor_cap_of_a_real_site(run, kept, tmp_path):
    own = {"dp-ledger": str(tmp_path / "own.sqlite"), "dp-dataset": "ward", "dp-epsilon-cap": 1.0}
    own |= {"dp-one-row-per-patient": True, "dp-noise": "distributed", "dp-colluders": 0}
    settings = {"ledger": str(kept), "ledger_cap": 9, "min_sites": SITES}
    run(own, **settings)
    (statement,) = statements(tmp_path)
    assert (statement.dataset, statement.cap, len(statement.runs)) == ("ward", 1, 1)
    assert [len(each.runs) for each in statements(kept)] == [0, 1, 1]
    with pytest.raises(RoundError, match="1 × budget-spent"):
        run(own, **settings)


def test_a_real_site_without_a_ledger_is_not_given_one(run, kept):
    run({"name": "ward"}, ledger=str(kept))
    assert [len(each.runs) for each in statements(kept)] == [0, 1, 1]


@pytest.mark.parametrize("noise", ["local", "distributed"])
def test_the_schedule_reaches_the_sites(run, kept, noise):
    run(noise=noise, schedule="falling", ledger=str(kept))
    first, last = statements(kept)[0].runs[0].events[-2:]
    assert first.noise_multiplier == pytest.approx(1.5 * last.noise_multiplier)


def test_the_colluders_reach_the_sites(run):
    wary = {"dp-colluders": 1}
    assert run(wary, min_sites=SITES)["rounds"] == 2
    with pytest.raises(RoundError, match="1 × unsafe-noise"):
        run(wary, min_sites=SITES, colluders=0)


@pytest.mark.parametrize(
    ("changes", "colluders", "twice"),
    [({"sites": 2}, 1, 2.2), ({"colluders": 0}, 0, 2.2), ({"noise": "local"}, 0, 1.4)],
)
def test_a_summary_has_the_colluders_and_the_epsilon_at_two_sites(run, changes, colluders, twice):
    summary = run(**changes)
    assert (summary["rounds"], summary["settings"]["colluders"]) == (2, colluders)
    assert summary["epsilon_at_two_sites"] == pytest.approx(twice, abs=0.1)

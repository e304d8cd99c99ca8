"""Each scenario at a small size, with the app's two halves joined in this process."""

import json
import tempfile
from collections import Counter

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord
from safetensors.numpy import load_file

from flower_secure.errors import RoundError, SettingError
from flower_secure.simulations.scenarios.generated import build_cnn, generate_scans
from flower_secure.simulations.scenarios.loading import FINGERPRINT_KEY, fingerprint, load_problem
from flower_secure.simulations.server_app import coordinate
from flower_secure.strategies import SecretShareStrategy
from flower_secure.training.choices import join_files
from flower_secure.training.problem import score
from flower_secure.training.settings import Settings
from tests.simulation_grid import grid_for, virtual_sites


def train_once(settings, grid, config=()):
    """Be a coordinator that asks for no noise, whatever its run config says."""
    first = load_problem(settings).model.initial_weights(0)
    arrays = ArrayRecord({name: Array(values) for name, values in first.items()})
    SecretShareStrategy().start(grid, arrays, 1, train_config=ConfigRecord(dict(config)))


@pytest.fixture
def run(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))  # For the fresh ledgers.
    caplog.set_level("INFO", "flwr")

    def run(**given):
        """Return the summary, and the grid."""
        settings = Settings(out=str(tmp_path / "out"), **given)
        coordinate(grid := grid_for(settings), settings)
        return json.loads((tmp_path / "out/summary.json").read_text()), grid

    return run


@pytest.fixture
def hospitals(tmp_path):
    """Two files of twelve patients, with two colour images each, in three classes."""
    rng, patients = np.random.default_rng(0), np.arange(24) // 2
    paths = [tmp_path / "north.npz", tmp_path / "south.npz"]
    for path, ids in zip(paths, ({"patients": patients}, {}), strict=True):
        images = rng.integers(256, size=(24, 20, 30, 3), dtype=np.uint8)
        np.savez(path, images=images, labels=patients % 3, **ids)
    return Settings(scenario="imaging", data=join_files(list(map(str, paths))), ledger="none")


def test_devices_take_turns_drop_out_and_spend_their_budget_once(run, caplog):
    summary, grid = run(scenario="iot", sites=60, fraction=1 / 3, rounds=3)
    rounds = [(entry["sites_sampled"], entry["sites_counted"]) for entry in summary["history"]]
    assert rounds == [(20, 18)] * 3
    assert Counter(site["steps"] for site in summary["sites"]) == {1: 54, None: 6}
    assert 3.99 < summary["epsilon"] <= 4
    assert (summary["privacy_unit"], summary["generated_data"]) == ("device", True)
    assert "The data are GENERATED" in caplog.text
    # Those that drop out were greeted first, so the others had masked for them.
    assert len({message.metadata.dst_node_id for message in grid.sent}) == 60


def test_a_budget_lasts_for_the_most_turns_that_a_site_can_get(run):
    summary, _ = run(aggregation="secret-share", sites=5, fraction=0.6, rounds=4)
    assert [entry["sites_counted"] for entry in summary["history"]] == [3] * 4
    assert sorted(site["steps"] for site in summary["sites"]) == [2, 2, 2, 3, 3]
    assert 0.49 < summary["epsilon"] <= 0.5


def test_a_device_does_not_train_unless_the_mod_will_add_noise():
    settings = Settings(scenario="iot", sites=3)
    with pytest.raises(RoundError, match="3 × noise-required"):
        train_once(settings, grid_for(settings, virtual_sites(settings, name="watch")))


@pytest.mark.slow
def test_the_mlp_learns_at_a_tenth_of_the_bytes(run):
    summary, _ = run(scenario="mlp", noise="off", sites=3, rounds=4, bits=8, keep=0.25)
    assert summary["model_bytes"] == 4 * (785 * 128 + 129 * 10)
    assert summary["history"][-1]["expansion"] < 0.1
    assert summary["pooled_auc"] > summary["auc"] > 0.75
    assert (summary["mean_risk"], summary["prevalence"]) == (None, None)


@pytest.mark.parametrize(
    ("aggregation", "exchanges", "phases"),
    [
        ("plain", 1, {"train", "sum", "total"}),
        ("secret-share", 2, {"train", "protect", "sum", "open", "total"}),
        ("paillier", 2, {"train", "protect", "sum", "open", "total"}),
    ],
)
def test_every_round_has_its_costs(run, caplog, aggregation, exchanges, phases):
    summary, _ = run(aggregation=aggregation, noise="off", sites=3, rounds=2)
    for entry in summary["history"]:
        # The round that counts the classes sends a tally of eight values with the model.
        values = 13 + 8 * (entry["round"] == 1 and aggregation != "plain")
        assert entry["expansion"] == pytest.approx(entry["bytes_up"] / 3 / (values * 4))
        assert entry["bytes_down"] > 3 * 13 * 4
        assert entry["exchanges"] >= exchanges
        assert entry["seconds"].keys() == {"setup", "train", "protect", "sum", "open", "total"}
        assert all(entry["seconds"][phase] for phase in phases)
        for way in ("up", "down"):
            by_phase = {phase: sizes[way] for phase, sizes in entry["traffic"].items()}
            assert sum(by_phase.values()) == entry[f"bytes_{way}"]
            assert by_phase["train"] > 3 * 13 * 4
            assert bool(by_phase["open"]) == (aggregation != "plain")
            assert bool(by_phase["setup"]) == (aggregation != "plain" and entry["round"] == 1)
    for key in ("bytes_up", "bytes_down"):
        assert sum(e[key] for e in summary["history"]) == sum(s[key] for s in summary["sites"])
    assert not summary["generated_data"]
    assert "GENERATED" not in caplog.text


def test_the_cnn_has_five_million_parameters_and_the_seed_fixes_its_scans():
    assert 5.0e6 <= sum(each.numel() for each in build_cnn().parameters()) < 5.1e6
    first, again, other = (generate_scans(8, seed).features for seed in (1, 1, 2))
    assert first.shape == (8, 1, 64, 64)
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.slow
def test_the_user_s_images_train_under_the_lattice_scheme(run, hospitals, tmp_path):
    summary, _ = run(scenario="imaging", data=hospitals.data, rounds=1)
    assert (summary["settings"]["scheme"], summary["generated_data"]) == ("lattice", False)
    assert summary["history"][0]["sites_counted"] == 2
    assert summary["history"][0]["expansion"] < 1.3
    assert 0.49 < summary["epsilon"] <= 0.5
    assert any(note.startswith("south.npz names no patients") for note in summary["notes"])
    assert str(tmp_path) not in json.dumps(summary)
    saved = load_file(tmp_path / "out/model.safetensors")
    assert saved["9.bias"].shape == (3,)


def test_a_site_reads_no_file_that_the_coordinator_does_not_have(hospitals):
    with pytest.raises(RoundError, match="2 × no-data"):
        train_once(hospitals, grid_for(hospitals), {FINGERPRINT_KEY: "a guess"})


def test_a_real_site_reads_no_file_that_the_run_config_names(hospitals):
    config = {FINGERPRINT_KEY: fingerprint(hospitals.files)}
    with pytest.raises(RoundError, match="2 × no-data"):
        train_once(hospitals, grid_for(hospitals, virtual_sites(hospitals, name="ward")), config)


def test_a_run_config_needs_absolute_files(run):
    with pytest.raises(SettingError, match="absolute"):
        run(scenario="imaging", data=join_files(["north.npz", "south.npz"]))


def test_a_class_that_the_test_rows_lack_is_left_out_of_the_auc():
    logits = np.array([[3.0, 0, 0], [2, 0, 1], [0, 0, 1], [0, 3, 2]])
    result = score(logits, np.array([0, 0, 2, 2], np.float32))
    assert (result.auc, result.accuracy, result.mean_risk) == (1, 0.75, None)

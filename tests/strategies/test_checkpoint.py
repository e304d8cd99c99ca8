import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from flwr.app import ConfigRecord
from flwr.server import strategy as legacy_api
from flwr.serverapp.strategy import (
    DifferentialPrivacyClientSideFixedClipping,
    FedAdam,
    FedAvg,
    FedAvgM,
)
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from flower_secure.errors import FileError, MismatchError, SettingError
from flower_secure.strategies import SecretShareStrategy, legacy
from tests.grid import (
    LocalGrid,
    Models,
    assert_close,
    components_app,
    first_model,
    first_parameters,
    message_app,
    numpy_app,
    record,
    run_legacy,
    workflow_app,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def run(inner, rounds, model=None, **options):
    strategy = SecretShareStrategy(inner, **options)
    result = strategy.start(LocalGrid(message_app()), record(model or first_model()), rounds)
    return result.arrays, [report.round for report in strategy.reports if report.purpose == "train"]


class Decaying(FedAvgM):
    def aggregate_train(self, server_round, replies):
        self.server_learning_rate *= 0.5
        return super().aggregate_train(server_round, replies)


@pytest.mark.parametrize(
    "make",
    [FedAdam, lambda: FedAvgM(server_momentum=0.9), lambda: Decaying(server_momentum=0.9)],
    ids=["FedAdam", "FedAvgM", "a subclass with a number that changes"],
)
def test_resuming_gives_the_uninterrupted_model(make, path):
    whole, _ = run(make(), 4)
    assert run(make(), 2, checkpoint=path, resume=True)[1] == [1, 2]
    resumed, rounds = run(make(), 4, checkpoint=path, resume=True)
    assert rounds == [3, 4]
    assert_close(resumed, whole, 1e-5)
    finished, rounds = run(make(), 4, checkpoint=path, resume=True)
    assert rounds == []
    assert_close(finished, resumed, 0)


@pytest.mark.parametrize("server_app", [components_app, workflow_app])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [(legacy_api.FedAdam, {"tau": 0.01}), (legacy_api.FedAvgM, {"server_momentum": 0.9})],
)
def test_resuming_a_legacy_run_gives_the_uninterrupted_model(kind, settings, server_app, path):
    def models_of(rounds, **options):
        models = Models()
        inner = kind(initial_parameters=first_parameters(), evaluate_fn=models, **settings)
        strategy = legacy.SecretShareStrategy(inner, **options)
        run_legacy(strategy, LocalGrid(numpy_app(), sites=3), rounds, server_app)
        return models

    whole = models_of(4)
    models_of(2, checkpoint=path)
    for ours, theirs in zip(models_of(4, checkpoint=path, resume=True), whole[2:], strict=True):
        assert_close(ours, theirs, 1e-5)


def test_a_setting_changed_between_runs_is_not_overwritten(path):
    run(FedAdam(eta=0.1), 1, checkpoint=path)
    run(inner := FedAdam(eta=0.01), 2, checkpoint=path, resume=True)
    assert inner.eta == 0.01


def test_a_write_that_fails_leaves_the_last_checkpoint_whole(path, monkeypatch):
    run(FedAvg(), 1, checkpoint=path)
    before = path.read_bytes()

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(FileError, match="No space left"):
        run(FedAvg(), 2, checkpoint=path, resume=True)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-5],
        lambda data: data[:-1] + bytes([data[-1] ^ 1]),
        lambda data: data.replace(b'round\\": 1', b'round\\": 7'),
        lambda data: data.replace(b"flower-secure", b"someone-elses"),
    ],
    ids=["empty", "cut", "one bit", "header", "foreign"],
)
def test_a_damaged_file_is_refused(damage, path):
    run(FedAvg(), 1, checkpoint=path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(FileError, match="is not a whole checkpoint"):
        SecretShareStrategy(checkpoint=path, resume=True)


def test_a_newer_format_asks_for_an_upgrade(path):
    run(FedAvg(), 1, checkpoint=path)
    with safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["flower-secure"])
    save_file(load_file(path), path, {"flower-secure": json.dumps({**header, "format": 2})})
    with pytest.raises(FileError, match=r"format 2.*upgrade"):
        SecretShareStrategy(checkpoint=path, resume=True)


def test_a_checkpoint_is_neither_overwritten_nor_used_for_another_run(path):
    run(FedAvg(), 1, checkpoint=path)
    with pytest.raises(FileError, match="pass resume=True"):
        SecretShareStrategy(checkpoint=path)
    with pytest.raises(SettingError, match="together with a checkpoint"):
        SecretShareStrategy(resume=True)
    with pytest.raises(FileError, match="a run of FedAvg, which FedAdam cannot resume"):
        SecretShareStrategy(FedAdam(), checkpoint=path, resume=True)
    for bias in (np.zeros(6, "f4"), np.zeros(5, "f8")):
        with pytest.raises(FileError, match="other tensors"):
            run(FedAvg(), 2, {**first_model(), "b": bias}, checkpoint=path, resume=True)


def test_a_loop_that_bypasses_start_cannot_skip_rounds_on_the_wrong_model(path):
    run(FedAvg(), 1, checkpoint=path)
    strategy = SecretShareStrategy(checkpoint=path, resume=True)
    with pytest.raises(MismatchError, match="never loaded"):
        strategy.configure_train(1, record(first_model()), ConfigRecord(), LocalGrid(message_app()))


def noising(inner):
    return DifferentialPrivacyClientSideFixedClipping(inner, 0.0, 100.0, 5)


def test_state_from_before_flowers_noise_is_only_in_a_private_file(path):
    private = path.with_name("run.safetensors.private")
    run(noising(FedAdam()), 1, checkpoint=path)
    behind = path.read_bytes()
    run(noising(FedAdam()), 2, checkpoint=path, resume=True)
    assert sorted(load_file(path)) == ["b", "w"]
    assert private.stat().st_mode & 0o777 == 0o600
    path.write_bytes(behind)  # As after a crash between the two writes.
    resumed, rounds = run(noising(FedAdam()), 3, checkpoint=path, resume=True)
    assert rounds == [3]
    assert_close(resumed, run(noising(FedAdam()), 3)[0], 1e-5)
    private.unlink()
    with pytest.raises(FileError, match=r"safetensors\.private is not a whole checkpoint"):
        run(noising(FedAdam()), 4, checkpoint=path, resume=True)


def test_a_persons_file_is_not_taken_for_the_private_one(path):
    path.with_name("run.safetensors.private").write_text("notes")
    with pytest.raises(FileError, match="not a whole checkpoint"):
        run(noising(FedAdam()), 1, checkpoint=path)


def test_a_stored_pair_of_files_resumes(tmp_path):
    for stored in (Path(__file__).parents[1] / "formats/3").glob("checkpoint.*"):
        shutil.copy(stored, tmp_path)
    path = tmp_path / "checkpoint.safetensors"
    resumed, rounds = run(noising(FedAdam()), 3, checkpoint=path, resume=True)
    assert rounds == [3]
    assert_close(resumed, run(noising(FedAdam()), 3)[0], 1e-5)

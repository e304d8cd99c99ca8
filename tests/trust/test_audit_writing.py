"""What goes into the audit logs, and what happens when it cannot."""

import resource
import signal
import subprocess
import sys

import numpy as np
import pytest
from flwr.server import strategy as legacy_api
from flwr.serverapp.strategy import FedAvg

from flower_secure.clients import note_dataset
from flower_secure.encoding.model import model_digest
from flower_secure.errors import FileError, RoundError, SettingError
from flower_secure.strategies import PaillierStrategy, PatientNoise, SecretShareStrategy, legacy
from flower_secure.trust.audit.chain import Chain
from flower_secure.trust.audit.checking import compare
from flower_secure.trust.audit.reading import PublicFiles, read_log
from tests.consortium_files import COORDINATOR, make_consortium
from tests.grid import (
    RUN,
    LocalGrid,
    assert_close,
    exact_mean,
    first_model,
    message_app,
    numpy_app,
    record,
    run_legacy,
    tensors,
)
from tests.pinned_grid import grid_of, lines_of, log_of, pinned_strategy, under_message_api

PATIENT = "Ada Patient"


@pytest.fixture(autouse=True)
def logs(tmp_path, monkeypatch):
    """The default folder of the run's logs."""
    monkeypatch.setenv("FLWR_HOME", str(tmp_path / "home"))
    return tmp_path / "home" / "flower-secure" / "audit" / str(RUN)


def read(path):
    return read_log(path, PublicFiles([]))


def train(grid, strategy=SecretShareStrategy, **options):
    strategy = strategy(FedAvg(fraction_evaluate=0), **options)
    return strategy.start(grid, record(first_model()), 1).arrays, strategy.reports


def test_every_party_keeps_a_log_with_no_setting(logs):
    model, _ = train(LocalGrid(message_app(), 3), PaillierStrategy)
    assert compare([read(path) for path in logs.iterdir()]) == []
    outcome, site = lines_of(logs / "coordinator.jsonl")[-1], lines_of(logs / "site-101.jsonl")
    assert outcome["model"] == site[-1]["model"] == model_digest(first_model()).hex()
    assert outcome["new_model"] == model_digest(tensors(model)).hex()
    assert outcome["counted"] == site[-1]["participants"] == ["101", "102", "103"]
    assert (outcome["run"], outcome["round"], outcome["protocol_version"]) == (str(RUN), 1, 3)
    used = [line["plan"] for line in site if line.get("share_used") == "key"]
    assert used == [opened["plan"] for opened in outcome["opened"]]
    assert (logs / "site-101.jsonl").stat().st_mode & 0o777 == 0o600


def test_under_the_legacy_api_both_sides_note_the_others_head(logs):
    strategy = legacy.SecretShareStrategy(legacy_api.FedAvg())
    run_legacy(strategy, LocalGrid(numpy_app(), 3))
    assert compare([read(path) for path in logs.iterdir()]) == []
    for line in lines_of(logs / "site-101.jsonl"):
        assert "heads" in line
    assert not any(report.shared for report in strategy.reports)


def test_a_refusal_is_logged_by_its_code_alone(logs):
    def fail(content, partition):
        if partition == 3:
            raise ValueError(PATIENT)

    train(LocalGrid(message_app(amend=fail), 4))
    refusal = lines_of(logs / "site-104.jsonl")[-1]
    assert (refusal["event"], refusal["code"], refusal["round"]) == ("refusal", "site-error", 1)
    assert lines_of(logs / "coordinator.jsonl")[-1]["left_out"] == {"104": "site-error"}
    assert not any(PATIENT in path.read_text() for path in logs.iterdir())


def test_a_rejected_round_is_logged_without_its_norm(logs):
    with pytest.raises(RoundError, match="norm-exceeded"):
        train(LocalGrid(message_app(), 3), max_norm=0.01)
    outcome = lines_of(logs / "coordinator.jsonl")[-1]
    assert (outcome["event"], outcome["code"]) == ("failed-round", "norm-exceeded")
    assert outcome["new_model"] is None
    assert [set(opened) for opened in outcome["opened"]] == [{"plan", "summed"}]


def test_a_sum_is_logged_even_if_the_wrapped_strategy_then_fails(logs):
    class Fails(FedAvg):
        def aggregate_train(self, server_round, replies):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        SecretShareStrategy(Fails()).start(LocalGrid(message_app(), 3), record(first_model()), 1)
    assert lines_of(logs / "coordinator.jsonl")[-1]["counted"] == ["101", "102", "103"]


def test_a_relay_is_in_all_three_logs_with_the_keys_epoch(tmp_path):
    files = make_consortium(tmp_path, light={"clinic": "site-1"})
    under_message_api(files, "packed", grid_of(files, message_app()))
    assert lines_of(log_of(files, "clinic"))[-1]["relay"] == "site-1"
    assert ["clinic"] in [line.get("relayed") for line in lines_of(log_of(files, "site-1"))]
    outcome = lines_of(log_of(files, COORDINATOR))[-1]
    assert (outcome["relays"], outcome["key_epoch"]) == ({"clinic": "site-1"}, 1)


def test_the_fingerprint_follows_the_data_and_the_sites_key_and_stays_there(tmp_path, logs):
    table = tmp_path / "table.csv"

    def fingerprints():
        def note(content, partition):
            note_dataset(table, np.array([PATIENT.lower()], object))

        def node_config(partition):
            return {"secure-audit-log": str(tmp_path / str(partition) / "audit.jsonl")}

        grid = LocalGrid(message_app(amend=note), 2, node_config)
        train(grid)
        own = [lines_of(tmp_path / site / "audit.jsonl") for site in "01"]
        found = [[line["dataset"] for line in lines if "dataset" in line][-1] for lines in own]
        sent = b"".join(grid.received) + (logs / "coordinator.jsonl").read_bytes()
        assert found[0].encode() not in sent
        assert bytes.fromhex(found[0]) not in sent
        return found

    table.write_text("age\n93\n")
    first = fingerprints()
    assert first[0] != first[1]
    assert fingerprints() == first
    table.write_text("age\n94\n")
    assert not set(fingerprints()) & set(first)
    assert (tmp_path / "0" / "fingerprint.key").stat().st_mode & 0o777 == 0o600


def test_a_site_that_cannot_log_its_contribution_does_not_send_it(logs):
    def fill_the_disk(content, partition):
        if partition == 3:
            (logs / "site-104.jsonl").unlink()
            (logs / "site-104.jsonl").mkdir()

    model, reports = train(LocalGrid(message_app(amend=fill_the_disk), 4))
    assert reports[0].left_out == {104: "site-files"}
    assert_close(model, exact_mean(range(3)))


def test_a_site_that_cannot_sign_declines_and_logs_that_in_the_default_place(tmp_path, logs):
    files = make_consortium(tmp_path, 4)
    files.edit_policy("site-2", passphrase_file="missing")
    _, reports = under_message_api(files, "secret-share", grid_of(files, message_app()))
    assert reports[0].left_out == {103: "site-files"}
    assert not log_of(files, "site-2").read_text()
    assert lines_of(logs / "site-103.jsonl")[0]["code"] == "site-files"


def test_a_coordinator_that_cannot_log_asks_nothing(tmp_path):
    grid = LocalGrid(message_app(), 3)
    with pytest.raises(FileError, match="cannot be written"):
        train(grid, audit_log=tmp_path)
    assert not grid.sent


def test_no_transcript_is_kept_of_a_sum_that_lacks_its_noise(tmp_path):
    noise = PatientNoise(mode="central", epsilon=1.0, rounds=1, public_size=100)
    with pytest.raises(SettingError, match="central noise"):
        pinned_strategy(make_consortium(tmp_path), "packed", noise=noise, transcripts=tmp_path)


APPEND = """
import sys
from pathlib import Path
from flower_secure.trust.audit.chain import Chain
fields = dict(role="site", party=None, roster=None, key_epoch=None, run="1", event="answer")
sys.stdin.read()
for count in range(300):
    Chain(Path(sys.argv[1]), False).append(fields | {"padding": "x" * 20 * count})
"""


def test_processes_that_share_a_log_keep_one_chain(tmp_path):
    command = [sys.executable, "-c", APPEND, tmp_path / "log"]
    writers = [subprocess.Popen(command, stdin=subprocess.PIPE) for _ in range(3)]
    for writer in writers:
        writer.stdin.close()
    assert [writer.wait() for writer in writers] == [0] * 3
    assert len(read(tmp_path / "log").lines) == 900


def test_a_write_that_fails_halfway_leaves_the_log_as_it_was(tmp_path):
    chain = Chain(tmp_path / "log", True)
    chain.append({})
    before, limits = chain.path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 20, limits[1]))
    try:
        with pytest.raises(FileError, match="too large"):
            chain.append({})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert chain.path.read_bytes() == before


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"}\n", b"}", "damaged"),
        (b'"line":1', b'"line":7', "damaged"),
        (b"{", b"", "damaged"),
        (b'"format":1', b'"format":2', "upgrade"),
    ],
)
def test_nothing_is_added_to_a_damaged_or_newer_log(tmp_path, old, new, cause):
    chain = Chain(tmp_path / "log", False)
    chain.append({})
    chain.path.write_bytes(spoilt := chain.path.read_bytes().replace(old, new))
    with pytest.raises(FileError, match=cause):
        chain.append({})
    assert chain.path.read_bytes() == spoilt

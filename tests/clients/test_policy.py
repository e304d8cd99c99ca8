"""The pinned level from end to end: policy files, the mod and the strategies."""

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.server import strategy as legacy_api
from flwr.serverapp.strategy import FedAvg

from flower_secure.clients import DPClient, SecureMod, secure_mod
from flower_secure.errors import MismatchError, RoundError, SettingError
from flower_secure.privacy.ledger_statement import read_statements
from flower_secure.strategies import SecretShareStrategy, legacy
from tests.consortium_files import make_consortium
from tests.grid import (
    LocalGrid,
    assert_close,
    exact_mean,
    first_model,
    loss_of,
    mean_of,
    message_app,
    numpy_app,
    record,
    run_legacy,
)
from tests.pinned_grid import (
    grid_of,
    lines_of,
    log_of,
    pinned_strategy,
    under_legacy_api,
    under_message_api,
)

either_api = pytest.mark.parametrize("run", [under_message_api, under_legacy_api])
either_protocol = pytest.mark.parametrize("scheme", ["secret-share", "packed"])
DP = {"ledger": "ledger.db", "dataset": "ward", "epsilon-cap": 1.5, "one-row-per-patient": True}


@either_api
@either_protocol
def test_the_mean_holds_every_member_and_a_light_one_through_its_relay(tmp_path, run, scheme):
    files = make_consortium(tmp_path, light={"clinic": "site-1"}, metrics=["loss"])
    model, reports = run(files, scheme, grid_of(files, numpy_app()))
    assert_close(model, exact_mean(range(4)))
    for report in reports:
        assert sorted(report.names[site] for site in report.counted) == sorted(files.sites)
        assert report.relays == {104: 102}


def test_only_the_policys_metrics_and_names_leave(tmp_path):
    def add(content, partition):
        content["metrics"]["oldest"] = 93
        content["device"] = content["notes"] = ConfigRecord({"name": "cpu"})

    files = make_consortium(tmp_path, metrics=["loss"], allow=["device"])
    grid = grid_of(files, message_app([SecureMod(allow=["notes"])], add))
    strategy = pinned_strategy(files, "secret-share")
    result = strategy.start(grid, record(first_model()), 1)
    metrics = result.evaluate_metrics_clientapp[1]
    assert dict(metrics) == {"loss": pytest.approx(mean_of(loss_of, range(3)))}
    assert list(strategy.reports[0].shared[101]) == ["device"]


def test_a_metric_cannot_be_passed_off_as_the_weight(tmp_path):
    files = make_consortium(tmp_path)
    strategy = pinned_strategy(files, "secret-share", FedAvg(weighted_by_key="loss"))
    with pytest.raises(RoundError, match="3 × not-allowed"):
        strategy.start(grid_of(files, message_app()), record(first_model()), 1)
    for name in files.sites:
        files.edit_policy(name, metrics=["loss"])
    assert strategy.start(grid_of(files, message_app(), 2), record(first_model()), 1).arrays


def test_a_policy_gives_no_parameters_unless_it_allows_that(tmp_path):
    files = make_consortium(tmp_path)
    strategy = pinned_strategy(files, "secret-share", legacy_api.FedAvg(), legacy)
    with pytest.raises(RoundError, match="no-model"):
        run_legacy(strategy, grid_of(files, numpy_app()), asks_a_site=True)
    (line,) = lines_of(log_of(files, "site-0"))
    assert (line["message_type"], line["code"]) == ("get_parameters", "not-allowed")
    files.edit_policy("site-2", allow=["get_parameters"])
    run_legacy(strategy, grid_of(files, numpy_app()), asks_a_site=True)
    assert len(strategy.reports[0].counted) == 3


@pytest.mark.parametrize("spoil", [lambda path: path.unlink(), lambda path: path.write_text("=")])
def test_a_site_whose_policy_is_unreadable_does_not_fall_back(tmp_path, spoil):
    files = make_consortium(tmp_path)
    for name in files.sites:
        spoil(files.policy(name))
    grid = grid_of(files, numpy_app())
    with pytest.raises(RoundError, match="3 × site-files"):
        SecretShareStrategy().start(grid, record(first_model()), 1)
    request = RecordDict({"getparametersins.config": ConfigRecord()})
    assert grid.deliver(Message(request, 101, "get_parameters")).has_error()


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("secure_policy", "secure-policy"),
        ("Secure-Policy", "secure-policy"),
        ("secure-polcy", "secure-policy"),
        ("secure-min-site", "secure-min-sites"),
        ("DP_LEDGER", "dp-ledger"),
        ("dp-coluders", "dp-colluders"),
    ],
)
def test_a_misspelt_key_does_not_leave_a_site_without_its_rule(key, meant, caplog):
    grid = LocalGrid(message_app(), 3, lambda partition: {key: "policy.toml"})
    with pytest.raises(RoundError, match="3 × site-error"):
        SecretShareStrategy().start(grid, record(first_model()), 1)
    assert f"spelt {meant!r}" in caplog.text


def test_an_apps_own_keys_are_not_taken_for_misspelt_ones():
    own = {"dp-epsilon": 1.0, "dp-rounds": 3, "dataset": "ward", "min-sites": 2, "data": "a.csv"}
    grid = LocalGrid(message_app(), 3, lambda partition: own)
    assert SecretShareStrategy().start(grid, record(first_model()), 1).arrays


def test_a_policy_does_not_override_the_node_config_in_silence(tmp_path, caplog):
    files = make_consortium(tmp_path, dp=DP)
    grid = grid_of(files, message_app())
    for context in grid.contexts.values():
        context.node_config["dp-epsilon-cap"] = 0.5
    with pytest.raises(RoundError, match="3 × site-error"):
        under_message_api(files, "secret-share", grid)
    assert "the policy sets it to 1.5" in caplog.text


def test_the_two_levels_do_not_mix(tmp_path):
    files = make_consortium(tmp_path)
    with pytest.raises(MismatchError, match="same roster"):
        SecretShareStrategy().start(grid_of(files, message_app()), record(first_model()), 1)
    with pytest.raises(MismatchError, match="same roster"):
        under_message_api(files, "secret-share", LocalGrid(message_app(), 3))


def test_a_policy_limits_the_schemes(tmp_path):
    files = make_consortium(tmp_path, schemes=["packed"])
    with pytest.raises(RoundError, match="3 × scheme-not-allowed"):
        under_message_api(files, "secret-share", grid_of(files, message_app()))


def test_sites_that_were_given_different_run_configs_sum_nothing(tmp_path):
    files = make_consortium(tmp_path)
    grid = grid_of(files, message_app())
    grid.contexts[101].run_config["epochs"] = 0
    with pytest.raises(RoundError, match="3 × forged-cohort"):
        under_message_api(files, "secret-share", grid)


def test_a_site_that_is_sent_another_config_declines(tmp_path):
    def meddle(message):
        if message.metadata.dst_node_id == 104 and "config" in message.content:
            message.content["more"] = MetricRecord({"epochs": 0})

    files = make_consortium(tmp_path, 4)
    grid = grid_of(files, message_app())
    grid.loses = meddle
    model, reports = under_message_api(files, "secret-share", grid)
    assert reports[0].left_out == {104: "wrong-config"}
    assert_close(model, exact_mean(range(3)))


def test_a_policy_with_dp_lets_no_update_leave_without_noise(tmp_path):
    files = make_consortium(tmp_path, dp=DP)
    with pytest.raises(RoundError, match="3 × noise-required"):
        under_message_api(files, "secret-share", grid_of(files, message_app()))


def test_dp_client_charges_the_policys_ledger_up_to_its_cap(tmp_path):
    def client_fn(context):
        features = np.random.default_rng(context.node_id).normal(size=(50, 4))
        rows = features, (features[:, 0] > 0).astype(int)
        settings = {"epsilon": 1.2, "rounds": 1, "public_size": 50}
        return DPClient(torch.nn.Linear(4, 1), *rows, context=context, **settings).to_client()

    def train(run_id):
        grid = grid_of(files, ClientApp(client_fn=client_fn, mods=[secure_mod]), run_id)
        strategy = pinned_strategy(files, "secret-share", FedAvg(fraction_evaluate=0))
        strategy.start(grid, ArrayRecord(torch.nn.Linear(4, 1).state_dict()), 1)
        assert "dp-ledger" not in grid.contexts[101].node_config

    files = make_consortium(tmp_path, light={"clinic": "site-0"}, dp=DP)
    train(1)
    fingerprints = set()
    for name in files.sites:
        (statement,) = read_statements(tmp_path / name / "ledger.db")
        (trained,) = (line for line in lines_of(log_of(files, name)) if "dataset" in line)
        assert trained["epsilon"] == pytest.approx(statement.epsilon) == pytest.approx(1.2, 0.05)
        fingerprints.add(trained["dataset"])
    assert len(fingerprints) == 4
    with pytest.raises(RoundError, match="budget-spent"):
        train(2)


def test_options_that_do_not_fit_the_level_are_refused(tmp_path):
    files = make_consortium(tmp_path)
    for scheme, options, name in [
        ("packed", {"identity": files.keyring("site-0").identity}, "identity"),
        ("packed", {"identity": None}, "passphrase_file"),
        ("packed", {"identity": None, "passphrase_file": None}, "identity"),
        ("packed", {"threshold": 3}, "threshold"),
        ("packed", {"roster": None}, "key"),
        ("secret-share", {"roster": None}, "identity"),
        ("secret-share", {"transcripts": tmp_path}, "transcripts"),
        ("lattice", {"transcripts": tmp_path}, "transcripts"),
    ]:
        with pytest.raises(SettingError, match=f"^{name} = "):
            pinned_strategy(files, scheme, **options)

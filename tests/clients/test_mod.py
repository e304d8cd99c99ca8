"""What leaves a site, and what it refuses."""

import numpy as np
import pytest
from flwr.app import ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.server import strategy as legacy_api
from flwr.serverapp.strategy import FedAvg

from flower_secure.clients import SecureMod, secure_mod
from flower_secure.errors import RoundError, SettingError
from flower_secure.strategies import SecretShareStrategy, SiteNoise, legacy
from tests.grid import (
    LocalGrid,
    Models,
    StepClient,
    assert_close,
    exact_mean,
    first_model,
    message_app,
    numpy_app,
    record,
    run_legacy,
    tensors,
)

PATIENT = "Ada Patient"


def under_message_api(grid):
    strategy = SecretShareStrategy()
    return strategy.start(grid, record(first_model()), 1).arrays, strategy.reports


def under_legacy_api(grid):
    models = Models()
    strategy = legacy.SecretShareStrategy(legacy_api.FedAvg(evaluate_fn=models))
    run_legacy(strategy, grid)
    return models[1], strategy.reports


either_api = pytest.mark.parametrize("run", [under_message_api, under_legacy_api])


def reached_the_coordinator(text, grid):
    return text.encode() in b"".join(grid.received)


def ask(grid, message_type, content=()):
    return grid.deliver(Message(RecordDict(dict(content)), 101, message_type))


def test_extra_records_stay_unless_the_site_allows_them_by_name():
    def add_extras(content, partition):
        content["notes"] = content[""] = ConfigRecord({"worst": PATIENT})
        content["ages"] = MetricRecord({PATIENT: 93})
        content["embedding"] = record({PATIENT: np.ones(3)})
        content["device"] = ConfigRecord({"name": "cpu"})
        content["timing"] = MetricRecord({"seconds": partition})

    grid = LocalGrid(
        message_app([SecureMod(allow=["device"])], add_extras),
        node_config=lambda partition: {"secure-allow": "other, timing"} if partition == 2 else {},
    )
    model, reports = under_message_api(grid)
    assert_close(model, exact_mean(range(5)))
    assert not reached_the_coordinator(PATIENT, grid)
    for report in reports:
        assert list(report.shared[101]) == ["device"]
        assert report.shared[103]["timing"]["seconds"] == 2


def ledgers_in(folder):
    def config(partition):
        ledger = {"dp-ledger": str(folder / f"{partition}.db"), "dp-dataset": "a"}
        return ledger | {"dp-epsilon-cap": 3, "dp-unit": "site"}

    return config


def add_traces(content, partition):
    content["own-name"] = content.pop("metrics")
    content["device"] = ConfigRecord({"name": "trained-here"})


def test_a_site_that_declines_shows_nothing_of_its_apps_reply():
    def spoil(content, partition):
        add_traces(content, partition)
        content["own-name"]["num-examples"] = -1

    grid = LocalGrid(message_app([SecureMod(allow=["device"])], spoil))
    with pytest.raises(RoundError, match="5 × bad-weight"):
        under_message_api(grid)
    assert not reached_the_coordinator("own-name", grid)
    assert not reached_the_coordinator("trained-here", grid)


def test_with_a_ledger_nothing_beside_the_update_shows_that_training_succeeded(tmp_path):
    app = message_app([SecureMod(allow=["device"])], add_traces)
    grid = LocalGrid(app, node_config=ledgers_in(tmp_path))
    noise = SiteNoise(mode="local", epsilon=1, rounds=1, clipping_norm=1)
    strategy = SecretShareStrategy(FedAvg(fraction_evaluate=0), noise=noise)
    strategy.start(grid, record(first_model()), 1)
    assert len(strategy.reports[0].counted) == 5
    assert not reached_the_coordinator("own-name", grid)
    assert not reached_the_coordinator("trained-here", grid)


def test_a_site_with_a_ledger_never_gives_its_parameters(tmp_path):
    grid = LocalGrid(numpy_app(), node_config=ledgers_in(tmp_path))
    reply = ask(grid, "get_parameters", {"getparametersins.config": ConfigRecord()})
    assert reply.error.reason == "flower-secure: not-allowed"


@either_api
def test_a_numpy_clients_text_stays_unless_allowed_and_its_numbers_always_do(run):
    extras = {"worst": PATIENT, "scan": PATIENT.encode(), "device": "cpu", "age": 93.5}

    class Chatty(StepClient):
        def fit(self, parameters, config):
            return *super().fit(parameters, config)[:2], extras

        def evaluate(self, parameters, config):
            return *super().evaluate(parameters, config)[:2], extras

    grid = LocalGrid(numpy_app([SecureMod(allow=["device", "age"])], Chatty))
    _, reports = run(grid)
    assert not reached_the_coordinator(PATIENT, grid)
    assert [report.shared[101] for report in reports] == [{"device": "cpu"}] * 2


def raises(message, context, call_next):
    raise ValueError(PATIENT)


def returns_an_error(message, context, call_next):
    return Message(Error(0, PATIENT), reply_to=message)


@either_api
@pytest.mark.parametrize("failure", [raises, returns_an_error])
def test_an_errors_text_stays_in_the_sites_log(run, failure, caplog):
    grid = LocalGrid([numpy_app()] * 4 + [numpy_app([secure_mod, failure])])
    model, reports = run(grid)
    assert ask(LocalGrid([numpy_app([secure_mod, failure])]), "get_parameters").error.reason == (
        "flower-secure: site-error"
    )
    assert_close(model, exact_mean(range(4)))
    assert [report.left_out for report in reports] == [{105: "site-error"}] * 2
    assert PATIENT in caplog.text
    assert not reached_the_coordinator(PATIENT, grid)


BAD_BIASES = [
    (np.array([0, 0, np.nan, 0, 0], "f4"), "not-finite"),
    (np.array([0, -np.inf, 0, 0, 0], "f4"), "not-finite"),
    (np.zeros((5, 1), "f4"), "wrong-shape"),
    (np.zeros(5, "c8"), "wrong-type"),
]


@pytest.mark.parametrize(("bias", "code"), BAD_BIASES)
def test_a_site_with_a_bad_tensor_is_left_out_and_told_which(bias, code, caplog):
    def spoil(content, partition):
        if partition == 4 and "arrays" in content:
            content["arrays"] = record({**tensors(content["arrays"]), "b": bias})

    grid = LocalGrid(message_app(amend=spoil))
    model, reports = under_message_api(grid)
    assert_close(model, exact_mean(range(4)))
    assert reports[0].left_out == {105: code}
    assert f"({code}): tensor 'b'" in caplog.text
    assert not reached_the_coordinator("tensor", grid)


@pytest.mark.parametrize(("bias", "code"), BAD_BIASES)
def test_under_the_legacy_api_it_is_told_the_position(bias, code, caplog):
    class Spoils(StepClient):
        def fit(self, parameters, config):
            arrays, weight, metrics = super().fit(parameters, config)
            return [arrays[0], bias] if self.partition == 4 else arrays, weight, metrics

    model, reports = under_legacy_api(LocalGrid(numpy_app(client=Spoils)))
    assert_close(model, exact_mean(range(4)))
    assert reports[0].left_out == {105: code}
    assert f"({code}): tensor '1'" in caplog.text


@pytest.mark.parametrize("weight", [{}, {"num-examples": [1, 2]}, {"num-examples": -1}])
def test_a_site_without_a_usable_weight_is_left_out(weight):
    def spoil(content, partition):
        if partition == 4:
            content["metrics"] = MetricRecord(weight)

    _, reports = under_message_api(LocalGrid(message_app(amend=spoil)))
    assert reports[0].left_out == {105: "bad-weight"}


def test_other_message_types_are_answered_only_if_allowed_and_training_never():
    app = message_app([SecureMod(allow=["query.status", "train"])])
    for action in ("status", "rows"):
        app.query(action)(lambda message, context: Message(RecordDict(), reply_to=message))
    grid = LocalGrid(app)
    assert ask(grid, "query.status").has_content()
    assert ask(grid, "query.rows").error.reason == "flower-secure: not-allowed"
    assert "plain-request" in ask(grid, "train", {"arrays": record(first_model())}).error.reason


def first_model_from(model, mod=secure_mod):
    class Given(StepClient):
        def get_parameters(self, config):
            return model

    strategy = legacy.SecretShareStrategy(legacy_api.FedAvg(evaluate_fn=(models := Models())))
    run_legacy(strategy, LocalGrid(numpy_app([mod], Given)), asks_a_site=True)
    return models[0]


@pytest.mark.parametrize("learnt", [[0.37, 0.37], [0.0, 1.0], [np.nan]])
def test_a_first_model_that_could_be_learnt_leaves_only_if_allowed(learnt):
    with pytest.raises(RoundError, match=r"initial_parameters.*allow=.*not-allowed"):
        first_model_from([np.zeros(2), np.array(learnt)])


def test_a_blank_or_allowed_first_model_leaves():
    blank = first_model_from([np.array([-0.0, 0.0], "f4"), np.ones((2, 2), "f8")])
    assert [part.tobytes() for part in blank] == [bytes(8), np.ones(4).tobytes()]
    own = list(first_model().values())
    assert_close(first_model_from(own, SecureMod(allow=["get_parameters"])), own, 0)


@pytest.mark.parametrize(
    ("mod", "config"),
    [(SecureMod(min_sites=4), {"secure-min-sites": 2}), (secure_mod, {"secure-min-sites": 4})],
)
def test_the_higher_of_a_sites_two_floors_holds(mod, config):
    grid = LocalGrid(message_app([mod]), node_config=lambda partition: config)
    with pytest.raises(RoundError, match="5 × too-few-sites"):
        under_message_api(grid)
    assert SecretShareStrategy(min_sites=4).start(grid, record(first_model()), 1).arrays


@pytest.mark.parametrize("settings", [{"allow": "notes"}, {"min_sites": 1}, {"min_sites": "3"}])
def test_bad_settings_are_refused(settings):
    with pytest.raises(SettingError):
        SecureMod(**settings)

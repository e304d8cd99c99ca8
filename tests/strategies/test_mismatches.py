"""Set-ups that cannot work fail in the first round, and name the fix."""

import pytest
from flwr.server import strategy as legacy_api
from flwr.serverapp.strategy import FedAvg

from flower_secure.clients import secure_mod
from flower_secure.errors import MismatchError
from flower_secure.protocol import wire
from flower_secure.strategies import SecretShareStrategy, legacy
from tests.grid import (
    LocalGrid,
    StepClient,
    assert_close,
    exact_mean,
    first_model,
    first_parameters,
    message_app,
    numpy_app,
    record,
    run_legacy,
    tensors,
)


def under_message_api(grid, secure=True):
    (SecretShareStrategy() if secure else FedAvg()).start(grid, record(first_model()), 1)


def under_legacy_api(grid, secure=True):
    strategy = legacy_api.FedAvg(initial_parameters=first_parameters())
    run_legacy(legacy.SecretShareStrategy(strategy) if secure else strategy, grid)


def watched_message_app(mods, trained):
    return message_app(mods, amend=lambda content, partition: trained.append(partition))


def watched_numpy_app(mods, trained):
    class Watched(StepClient):
        def fit(self, parameters, config):
            trained.append(self.partition)
            return super().fit(parameters, config)

    return numpy_app(mods, Watched)


pairings = pytest.mark.parametrize(
    ("run", "app"),
    [
        (under_message_api, watched_message_app),
        (under_message_api, watched_numpy_app),
        (under_legacy_api, watched_numpy_app),
    ],
)


@pairings
def test_a_site_without_the_mod_is_found_before_anyone_trains(run, app):
    trained = []
    grid = LocalGrid([app([secure_mod], trained)] * 4 + [app([], trained)])
    with pytest.raises(MismatchError, match=r"site 105 .*ClientApp\(mods=\[secure_mod\]\)"):
        run(grid)
    assert trained == []


@pairings
def test_a_site_refuses_a_plain_strategy(run, app, caplog):
    trained = []
    grid = LocalGrid(app([secure_mod], trained))
    run(grid, secure=False)
    assert trained == []
    assert len(grid.received) == 10
    assert all(b"SecretShareStrategy(FedAvg())" in reply for reply in grid.received)
    assert "SecretShareStrategy(FedAvg())" in caplog.text


@pairings
def test_different_protocol_versions(run, app):
    def newer_release(message, context, call_next):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(wire, "VERSION", wire.VERSION + 1)
            return call_next(message, context)

    trained = []
    grid = LocalGrid([app([secure_mod], trained)] * 4 + [app([newer_release, secure_mod], trained)])
    with pytest.raises(MismatchError, match="install the same release"):
        run(grid)
    assert trained == []


def test_a_late_joiner_without_the_mod_is_left_out_and_the_run_goes_on():
    grid, models, trained = LocalGrid(message_app()), [], []

    def join(server_round, arrays):
        models.append(tensors(arrays))
        if server_round == 1:
            grid.join(watched_message_app([], trained))

    strategy = SecretShareStrategy(FedAvg(fraction_evaluate=0))
    result = strategy.start(grid, record(first_model()), 2, evaluate_fn=join)
    assert strategy.reports[1].left_out == {106: "no-mod"}
    assert_close(result.arrays, exact_mean(range(5), models[1]))
    assert trained == []

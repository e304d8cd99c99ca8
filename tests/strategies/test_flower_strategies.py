"""Every strategy that Flower exports, in both APIs, against its row in the docs."""

import inspect
import re
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from flwr.client import mod as legacy_mods
from flwr.clientapp import mod as message_mods
from flwr.server import strategy as legacy_api
from flwr.serverapp import strategy as message_api

from flower_secure.clients import secure_mod
from flower_secure.errors import MismatchError, RoundError, SettingError
from flower_secure.strategies import SecretShareStrategy, legacy
from tests.grid import (
    LocalGrid,
    Models,
    assert_close,
    first_model,
    first_parameters,
    message_app,
    numpy_app,
    record,
    run_legacy,
)

CLIENT_SIDE = "DifferentialPrivacyClientSideFixedClipping"
SECURE = {message_api: SecretShareStrategy, legacy_api: legacy.SecretShareStrategy}
DOCS = (Path(__file__).parents[2] / "docs/reference/strategies.md").read_text()
ROWS = re.findall(r"^\| `(\w+)` \| (both|message|legacy) \| (wrapped|refused) \|", DOCS, re.M)
DOCUMENTED = {
    (api, name): verdict
    for name, apis, verdict in ROWS
    for api, word in ((message_api, "message"), (legacy_api, "legacy"))
    if apis in ("both", word)
}
SETTINGS = {
    "FedAvgM": {"server_momentum": 0.9, "server_learning_rate": 0.7},
    "FedProx": {"proximal_mu": 0.1},
    # A τ near 0 turns the last bit of a tiny change into a whole step, with or without us.
    **{name: {"tau": 0.01} for name in ("FedAdam", "FedYogi", "FedAdagrad")},
}


def cases(wanted):
    return [
        pytest.param(api, name, id=f"{api.__name__}.{name}")
        for api, name in DOCUMENTED
        if wanted(name, DOCUMENTED[api, name])
    ]


def is_wrapper(name):
    return name.startswith(("DifferentialPrivacy", "DPFedAvg"))


def wrap(api, name, inner):
    values = {"noise_multiplier": 0.1, "clipping_norm": 0.5, "clip_norm": 0.5}
    values |= {"num_sampled_clients": 5}
    kind = getattr(api, name)
    taken = inspect.signature(kind).parameters
    return kind(inner, **{key: value for key, value in values.items() if key in taken})


def final_model(api, name, secure):
    models, mods = Models(), [secure_mod] if secure else []
    settings = SETTINGS.get(name, {})
    if api is legacy_api:
        settings = {**settings, "initial_parameters": first_parameters(), "evaluate_fn": models}
    if name == CLIENT_SIDE:
        strategy = wrap(api, name, api.FedAvg(**settings))
        mods.append((legacy_mods if api is legacy_api else message_mods).fixedclipping_mod)
    else:
        strategy = getattr(api, name)(**settings)
    strategy = SECURE[api](strategy) if secure else strategy
    np.random.seed(0)
    if api is message_api:
        getattr(strategy, "strategy", strategy).fraction_evaluate = 0
        return strategy.start(LocalGrid(message_app(mods)), record(first_model()), 3).arrays
    run_legacy(strategy, LocalGrid(numpy_app(mods)), 3)
    return models[3]


def test_the_docs_have_a_row_for_each_strategy_that_flower_exports():
    exported = {(api, name) for api in SECURE for name in api.__all__}
    assert set(DOCUMENTED) == {pair for pair in exported if pair[1] not in ("Strategy", "Result")}


@pytest.mark.parametrize(("api", "name"), cases(lambda _, verdict: verdict == "wrapped"))
def test_a_wrapped_strategy_gives_its_plain_model(api, name):
    plain = final_model(api, name, secure=False)
    assert_close(final_model(api, name, secure=True), plain, 1e-5)
    with pytest.raises(AssertionError):
        assert_close(plain, list(first_model().values()), 1e-2)


@pytest.mark.parametrize(("api", "name"), cases(lambda _, verdict: verdict == "refused"))
def test_a_refused_strategy_is_named_also_as_a_base_class_or_inside_a_wrapper(api, name):
    kind = getattr(api, name)
    subclass = object.__new__(type("Mine", (kind,), {}))
    for strategy in (object.__new__(kind), subclass, wrap(api, CLIENT_SIDE, subclass)):
        with pytest.raises(SettingError, match=f"only the weighted mean, and {name} \\w+"):
            SECURE[api](strategy)


def test_an_accountant_is_refused():
    strategy = wrap(message_api, CLIENT_SIDE, message_api.FedAvg())
    strategy.accountant = Mock()
    with pytest.raises(SettingError, match="accountant"):
        SecretShareStrategy(strategy)


@pytest.mark.parametrize(("api", "name"), cases(lambda name, _: is_wrapper(name)))
def test_flowers_wrappers_are_refused_outside_ours_before_any_site_trains(api, name):
    grid = LocalGrid(numpy_app())
    inner = api.FedAvg(initial_parameters=first_parameters()) if api is legacy_api else None
    outer = wrap(api, name, SECURE[api](inner))
    start = (
        (lambda: run_legacy(outer, grid))
        if api is legacy_api
        else (lambda: outer.start(grid, record(first_model())))
    )
    with pytest.raises(MismatchError, match=rf"put it inside, as in SecretShareStrategy\({name}"):
        start()
    assert grid.sent == []


def test_flowers_noise_is_not_added_to_a_mean_of_fewer_sites_than_it_was_sized_for():
    grid = LocalGrid(message_app())
    grid.loses = lambda message: message.metadata.dst_node_id == 105
    strategy = SecretShareStrategy(wrap(message_api, CLIENT_SIDE, message_api.FedAvg()))
    with pytest.raises(RoundError, match="made no new model"):
        strategy.start(grid, record(first_model()), 1)


@pytest.mark.parametrize(
    ("secure", "strategy", "fix"),
    [
        (SecretShareStrategy, legacy_api.FedAvg(), "strategies.legacy wraps"),
        (legacy.SecretShareStrategy, message_api.FedAvg(), "strategies.legacy wraps"),
        (SecretShareStrategy, message_api.FedAvg, "an instance"),
        (SecretShareStrategy, SecretShareStrategy(), "not yet a secure one"),
    ],
)
def test_what_is_no_plain_strategy_of_this_api_is_refused(secure, strategy, fix):
    with pytest.raises(SettingError, match=fix):
        secure(strategy)

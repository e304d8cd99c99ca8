"""Whatever plain FedAvg takes and a sum can give."""

import logging
import math
from contextlib import suppress

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.server import SimpleClientManager
from flwr.server import strategy as legacy_flower
from flwr.serverapp.strategy import FedAvg

from flower_secure.clients import SecureMod, secure_mod
from flower_secure.errors import MismatchError, RoundError, SettingError
from flower_secure.strategies import PaillierStrategy, SecretShareStrategy, SiteNoise, legacy
from tests.grid import (
    LocalGrid,
    Models,
    StepClient,
    assert_close,
    exact_mean,
    first_model,
    first_parameters,
    loss_of,
    mean_of,
    message_app,
    numpy_app,
    record,
    run_legacy,
    tensors,
)

ZERO, MASK = np.zeros(2, "f4"), np.array([0, -np.inf, 1], "f4")


def replying(step, mods):
    app = ClientApp(mods=mods)

    @app.train()
    def train(message, context):
        site = context.node_config["partition-id"]
        arrays = record(step(site, tensors(message.content["arrays"])))
        metrics = MetricRecord({"num-examples": 10 + site})
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    return app


@pytest.mark.parametrize("options", [{}, {"max_norm": 1e5}, {"bits": 40}])
@pytest.mark.parametrize(
    ("first", "step"),
    [
        ({"w": ZERO, "mask": MASK}, lambda site, sent: {n: t + site / 7 for n, t in sent.items()}),
        ({"body": ZERO, "head": ZERO}, lambda site, sent: {"head": sent["head"] + site}),
        ({}, lambda site, sent: {"w": sent.get("w", ZERO) + site}),
        ({"w": ZERO}, lambda site, sent: {"w": np.append(sent["w"], np.float32(site))}),
        ({}, lambda site, sent: {"w": np.full(30_000, site / 3)}),
    ],
    ids=["mask", "part", "empty", "growing", "large"],
)
def test_the_model_is_plain_fedavgs(first, step, options):
    def final(strategy, mods):
        return strategy.start(LocalGrid(replying(step, mods), 3), record(first), 3).arrays

    secure = SecretShareStrategy(FedAvg(fraction_evaluate=0), **options)
    ours, plain = final(secure, [secure_mod]), final(FedAvg(fraction_evaluate=0), [])
    assert list(ours) == list(plain)
    assert_close(ours, plain)
    assert [len(report.counted) for report in secure.reports] == [3] * 3


@pytest.mark.parametrize(
    ("odd", "code"),
    [({"w": ZERO, "mask": ZERO[[0, 0, 0]]}, "not-finite"), ({"w": ZERO}, "wrong-shape")],
)
def test_sites_that_differ_from_the_model_are_left_out_even_if_they_are_most(odd, code):
    app = replying(lambda site, sent: odd if site > 2 else sent, [secure_mod])
    strategy = SecretShareStrategy(FedAvg(fraction_evaluate=0), min_sites=3)
    strategy.start(LocalGrid(app, 4), record({"w": ZERO, "mask": MASK}), 1)
    assert strategy.reports[0].left_out == {104: code}


class Reader(FedAvg):
    def aggregate_train(self, server_round, replies):
        self.trained = replies[0].content
        return super().aggregate_train(server_round, replies)

    def aggregate_evaluate(self, server_round, replies):
        self.evaluated = replies[0].content
        return super().aggregate_evaluate(server_round, replies)


def add_records(content, site):
    content["variates"] = record({"c": np.full((2, 2), site)})
    content["more"] = MetricRecord({"seen": site, "loss": -1.0})


@pytest.mark.parametrize("kind", [SecretShareStrategy, PaillierStrategy])
def test_every_record_is_summed(kind):
    strategy = kind(reader := Reader(), total_metrics=["more.seen"])
    result = strategy.start(LocalGrid(message_app(amend=add_records)), record(first_model()), 2)
    assert result.train_metrics_clientapp[2]["loss"] == pytest.approx(mean_of(loss_of))
    assert strategy.reports[-2].exchanges == 2
    for content in (reader.trained, reader.evaluated):
        assert list(content.array_records["variates"]) == ["c"]
        assert_close(content["variates"], [np.full((2, 2), mean_of(float))])
        assert dict(content["more"]) == pytest.approx({"seen": 10, "loss": -1})


def read_further(variates, sites=4, **options):
    def amend(content, site):
        content["variates"] = record(variates(site))

    grid = LocalGrid(message_app(amend=amend), sites)
    strategy = SecretShareStrategy(Reader(), **options)
    with suppress(RoundError):
        strategy.start(grid, record(first_model()), 1)
    return strategy, grid


def test_a_further_record_keeps_the_order_of_its_list():
    strategy, _ = read_further(lambda site: {str(at): np.full(1, at) for at in range(12)})
    for content in (strategy.trained, strategy.evaluated):
        assert_close(content["variates"], [np.full(1, at) for at in range(12)])


def test_further_arrays_that_differ_among_sites_fail_the_round():
    strategy, _ = read_further(lambda site: {"c": ZERO, "own": np.zeros(1 + site // 3)})
    assert ["wrong-shape: not every site" in each.error for each in strategy.reports] == [True] * 2


def test_a_site_whose_further_array_is_not_finite_is_left_out():
    strategy, _ = read_further(lambda site: {"c": ZERO + (np.nan if site == 3 else 1)})
    assert [report.left_out for report in strategy.reports] == [{104: "not-finite"}] * 2
    assert_close(strategy.trained["variates"], [ZERO + 1])


@pytest.mark.parametrize(
    "options",
    [{"keep": 0.5}, {"noise": SiteNoise(mode="distributed", epsilon=1, rounds=1, clipping_norm=1)}],
)
def test_a_site_declines_if_its_further_arrays_cannot_be_summed(options):
    strategy, _ = read_further(lambda site: {"c": ZERO}, **options)
    assert "4 × wrong-shape" in strategy.reports[0].error


def listing(reorder):
    def step(site, sent):
        return reorder({name: tensor + 1 for name, tensor in sent.items()})

    return LocalGrid(replying(step, [secure_mod]), 3)


def as_list(model):
    return {str(at): tensor for at, tensor in enumerate(model.values())}


def by_number(model):
    return {name: model[name] for name in sorted(model, key=int)}


@pytest.mark.parametrize("reorder", [dict, as_list, by_number])
@pytest.mark.parametrize("alike", [False, True], ids=["shapes tell", "one shape"])
def test_numbered_names_out_of_order_give_the_right_model_or_none(reorder, alike, caplog):
    names = sorted(map(str, range(12)))
    first = {name: np.full(1 if alike else 1 + at, 10.0 * at) for at, name in enumerate(names)}
    strategy = SecretShareStrategy(FedAvg(fraction_evaluate=0))
    if alike and reorder is not dict:
        with pytest.raises(RoundError, match="3 × wrong-shape"):
            strategy.start(listing(reorder), record(first), 2)
        assert "numbers out of order" in caplog.text
    else:
        ours = strategy.start(listing(reorder), record(first), 2).arrays
        assert list(ours) == names
        assert_close(ours, [tensor + 2 for tensor in first.values()])


def test_a_shorter_list_does_not_get_the_type_of_the_tensor_that_it_lacks():
    first = record({"0": np.array(7), "1": ZERO})
    grid = LocalGrid(replying(lambda site, sent: {"0": ZERO + 0.25}, [secure_mod]), 3)
    result = SecretShareStrategy(FedAvg(fraction_evaluate=0)).start(grid, first, 1)
    assert_close(result.arrays, [ZERO + 0.25])


def test_a_query_with_no_weight_gives_totals():
    app = ClientApp(mods=[secure_mod])

    @app.query()
    def query(message, context):
        bins = MetricRecord({"bins": [1, 2**50 + context.node_config["partition-id"]]})
        return Message(RecordDict({"histogram": bins}), reply_to=message)

    totals = SecretShareStrategy().query(LocalGrid(app, 3), ConfigRecord())
    assert totals["bins"] == [3, 3 * 2**50 + 3]


@pytest.mark.parametrize(
    ("scale", "ends"),
    [((0, 1, 0.1), (0.3, 0.8)), ((0.5, 0.6, 0.01), (-math.inf, math.inf)), ((0, 1, 1), (0, 1))],
)
def test_extremes_are_rounded_outwards(scale, ends):
    strategy = SecretShareStrategy(extreme_metrics={"loss": scale, "round": (0, 9, 0.1)})
    app = message_app(
        [SecureMod(allow=["loss", "round"])], lambda c, _: c["metrics"].update(round=0.7)
    )
    metrics = strategy.start(LocalGrid(app), record(first_model()), 1).train_metrics_clientapp[1]
    assert (metrics["loss-min"], metrics["loss-max"]) == ends
    assert (metrics["round-min"], metrics["round-max"]) == (0.7, 0.7)


def test_extremes_need_every_sites_consent(caplog):
    grid = LocalGrid([message_app([SecureMod(allow=["loss"])])] * 4 + [message_app()])
    strategy = SecretShareStrategy(extreme_metrics={"loss": (0, 1, 0.1)})
    metrics = strategy.start(grid, record(first_model()), 1).train_metrics_clientapp[1]
    assert "loss-max" not in metrics
    assert "every site must allow that name" in caplog.text
    with pytest.raises(SettingError, match="extreme_metrics"):
        SecretShareStrategy(extreme_metrics={"loss": (0, 1, 1e-6)})


class Ward(StepClient):
    def fit(self, parameters, config):
        arrays, weight, _ = super().fit(parameters, config)
        return arrays, weight, {"ward": "ab"[self.partition % 2], "late": self.partition > 2}


def test_an_allowed_text_and_a_flags_count_reach_the_apps_function():
    def strategy():
        wrapped = legacy_flower.FedAvg(
            initial_parameters=first_parameters(),
            fit_metrics_aggregation_fn=lambda all: (
                seen.append({m["ward"]: m["late"] for _, m in all}) or {}
            ),
        )
        return legacy.SecretShareStrategy(wrapped, total_metrics=["late"])

    seen = []
    run_legacy(strategy(), LocalGrid(numpy_app([SecureMod(allow=["ward"])], Ward)))
    assert seen == [{"a, b": 2}]
    with pytest.raises(MismatchError, match=r"'ward'.*SecureMod\(allow"):
        run_legacy(strategy(), LocalGrid(numpy_app(client=Ward)))


def test_a_custom_server_gets_no_first_model_where_the_strategy_has_none():
    assert legacy.SecretShareStrategy().initialize_parameters(SimpleClientManager()) is None


def test_a_legacy_run_may_start_from_nothing():
    class Fresh(StepClient):
        def get_parameters(self, config):
            return []

        def fit(self, parameters, config):
            return super().fit(parameters or list(first_model().values()), config)

    wrapped = legacy_flower.FedAvg(evaluate_fn=(models := Models()))
    grid = LocalGrid(numpy_app(client=Fresh))
    run_legacy(legacy.SecretShareStrategy(wrapped), grid, asks_a_site=True)
    assert models[0] == []
    assert_close(models[-1], exact_mean(range(5)))


def test_numpys_numbers_are_settings():
    whole = np.int64
    noise = SiteNoise(
        mode="distributed",
        epsilon=np.float32(1),
        rounds=whole(1),
        clipping_norm=whole(1),
        colluders=whole(1),
    )
    numbers = {"min_sites": whole(3), "threshold": whole(3), "key_bits": whole(2048)}
    strategy = PaillierStrategy(noise=noise, timeout=whole(9), **numbers)
    strategy.start(
        LocalGrid(message_app([SecureMod(min_sites=whole(2))])), record(first_model()), 1
    )
    assert len(strategy.reports[0].counted) == 5


def reading(name):
    def mod(message, context, call_next):
        logging.debug(message.content[name]["server-round" if name == "config" else "w"])
        return call_next(message, context)

    return mod


def test_a_mod_before_ours_may_read_the_config_and_is_named_if_it_reads_the_model():
    grid = LocalGrid(message_app([reading("config"), secure_mod]))
    result = SecretShareStrategy().start(grid, record(first_model()), 1)
    assert_close(result.arrays, exact_mean(range(5)))
    grid = LocalGrid(message_app([reading("arrays"), secure_mod]))
    with pytest.raises(MismatchError, match=r"a mod before it failed .*\(mod-order\)"):
        SecretShareStrategy().start(grid, record(first_model()), 1)

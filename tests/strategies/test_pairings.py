"""The message API's strategies with the apps, mods and subclasses that Flower users have."""

import random

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import arrays_size_mod, fixedclipping_mod, message_size_mod
from flwr.server import strategy as legacy_api
from flwr.serverapp.strategy import FedAvg, FedProx

from flower_secure.clients import secure_mod
from flower_secure.errors import MismatchError, RoundError, SettingError
from flower_secure.strategies import PaillierStrategy, SecretShareStrategy, legacy
from tests.grid import (
    LocalGrid,
    Models,
    StepClient,
    assert_close,
    exact_mean,
    first_model,
    local_step,
    loss_of,
    mean_of,
    message_app,
    numpy_app,
    record,
    run_legacy,
    tensors,
    weight_of,
)


def start(strategy, grid, rounds=1, **options):
    return strategy.start(grid, record(first_model()), rounds, **options)


def test_a_numpy_client_gets_the_config_and_its_arrays_get_their_names_back():
    class Checks(StepClient):
        def fit(self, parameters, config):
            assert config == {"lr": 0.5, "proximal-mu": 0.1, "server-round": 1}
            return super().fit(parameters, config)

    strategy = SecretShareStrategy(FedProx(proximal_mu=0.1, arrayrecord_key="net"))
    grid = LocalGrid(numpy_app(client=Checks))
    result = start(strategy, grid, train_config=ConfigRecord({"lr": 0.5}))
    assert list(result.arrays) == ["w", "b"]
    assert_close(result.arrays, exact_mean(range(5)))
    expected = {"loss": mean_of(loss_of), "accuracy": mean_of(lambda p: p / 8)}
    assert dict(result.evaluate_metrics_clientapp[1]) == pytest.approx(expected)


def test_both_kinds_of_app_share_one_sum():
    result = start(SecretShareStrategy(), LocalGrid([message_app(), numpy_app()] * 2))
    assert_close(result.arrays, exact_mean(range(4)))
    assert result.evaluate_metrics_clientapp[1]["loss"] == pytest.approx(mean_of(loss_of, range(4)))


class Retyped(FedAvg):
    message_type = "train.tune"

    def configure_train(self, *arguments):
        plain = super().configure_train(*arguments)
        return [Message(m.content, m.metadata.dst_node_id, self.message_type) for m in plain]


def test_custom_record_keys_and_actions_and_an_app_that_cannot_evaluate():
    app = ClientApp(mods=[secure_mod])

    @app.train("tune")
    def tune(message, context):
        assert list(message.content) == ["net", "knobs"]
        partition = context.node_config["partition-id"]
        trained = local_step(message.content["net"].to_numpy_ndarrays(), partition)
        stats = MetricRecord({"rows": weight_of(partition)})
        return Message(RecordDict({"out": ArrayRecord(trained), "stats": stats}), reply_to=message)

    class Checks(Retyped):
        def aggregate_train(self, server_round, replies):
            assert set(replies[0].content) == {"out", "stats"}
            return super().aggregate_train(server_round, replies)

    keys = {"arrayrecord_key": "net", "configrecord_key": "knobs", "weighted_by_key": "rows"}
    strategy = SecretShareStrategy(Checks(**keys))
    assert_close(start(strategy, LocalGrid(app)).arrays, exact_mean(range(5)))
    assert set(strategy.reports[1].left_out.values()) == {"no-handler"}


def test_instructions_that_one_sum_cannot_carry_are_refused():
    class AsQuery(Retyped):
        message_type = "query"

    class Twice(FedAvg):
        def configure_train(self, *arguments):
            return 2 * super().configure_train(*arguments)

    class Personal(FedAvg):
        def configure_train(self, *arguments):
            first, *rest = super().configure_train(*arguments)
            first.content = RecordDict({"arrays": record({"w": np.zeros(3)})})
            return [first, *rest]

    grid = LocalGrid(message_app())
    for kind, text in ((AsQuery, "not 'query'"), (Twice, "got two"), (Personal, "same model")):
        with pytest.raises(MismatchError, match=text):
            start(SecretShareStrategy(kind()), grid)
    with pytest.raises(MismatchError, match="initial arrays"):
        SecretShareStrategy(keep=0.5).start(grid, ArrayRecord())
    assert grid.sent == []


def test_a_mod_after_ours_runs_once_a_round_on_the_plain_update():
    calls = []

    def double(message, context, call_next):
        calls.append(list(message.content))
        reply = call_next(message, context)
        trained = tensors(reply.content["arrays"])
        reply.content["arrays"] = record({name: 2 * part for name, part in trained.items()})
        return reply

    strategy = SecretShareStrategy(FedAvg(fraction_evaluate=0))
    result = start(strategy, LocalGrid(message_app([secure_mod, double])))
    assert_close(result.arrays, [2 * part for part in exact_mean(range(5))])
    assert calls == [["arrays", "config"]] * 5


@pytest.mark.parametrize("position", [0, 1])
@pytest.mark.parametrize("mod", [arrays_size_mod, message_size_mod])
def test_flowers_size_mods_work_on_either_side_of_ours(mod, position):
    mods, models = [secure_mod], Models()
    mods.insert(position, mod)
    result = start(SecretShareStrategy(), LocalGrid(message_app(mods)))
    assert_close(result.arrays, exact_mean(range(5)))
    strategy = legacy.SecretShareStrategy(legacy_api.FedAvg(evaluate_fn=models))
    run_legacy(strategy, LocalGrid(numpy_app(mods)))
    assert_close(models[1], exact_mean(range(5)))


def test_a_mod_that_needs_the_update_fails_before_ours():
    with pytest.raises(RoundError, match="5 × mod-order"):
        start(SecretShareStrategy(), LocalGrid(message_app([fixedclipping_mod, secure_mod])))


@pytest.mark.parametrize("secure", [PaillierStrategy, SecretShareStrategy])
def test_sampled_cohorts_and_late_joiners(secure):
    random.seed(0)
    grid, models = LocalGrid(message_app(), sites=5), []

    def join_after_the_first_round(server_round, arrays):
        models.append(tensors(arrays))
        for _ in range(3 * (server_round == 1)):
            grid.join(message_app())

    strategy = secure(FedAvg(fraction_train=0.7, fraction_evaluate=0))
    start(strategy, grid, 3, evaluate_fn=join_after_the_first_round)
    assert [len(report.counted) for report in strategy.reports] == [3, 5, 5]
    assert max(strategy.reports[1].counted + strategy.reports[2].counted) > 105
    for report in strategy.reports:
        expected = exact_mean([node - 101 for node in report.counted], models[report.round - 1])
        assert_close(list(models[report.round].values()), expected)


def test_a_subclass_keeps_its_own_start_and_attributes():
    class OwnLoop(FedAvg):
        def start(self, grid, arrays, num_rounds=2, *, label):
            self.label = label
            for number in range(1, num_rounds + 1):
                messages = self.configure_train(number, arrays, ConfigRecord(), grid)
                arrays, _ = self.aggregate_train(number, grid.send_and_receive(messages))
            return arrays

    plain = OwnLoop().start(LocalGrid(message_app(mods=[])), record(first_model()), label="")
    strategy, grid = SecretShareStrategy(OwnLoop(), timeout=77), LocalGrid(message_app())
    assert_close(strategy.start(grid, record(first_model()), label="mine"), plain)
    assert strategy.label == strategy.strategy.label == "mine"
    assert set(grid.timeouts) == {77}


def test_a_subclass_of_ours_has_its_hooks_called():
    class Keeps(SecretShareStrategy):
        def aggregate_train(self, server_round, replies):
            self.kept, metrics = super().aggregate_train(server_round, replies)
            return self.kept, metrics

    strategy = Keeps()
    start(strategy, LocalGrid(message_app()))
    assert_close(strategy.kept, exact_mean(range(5)))


def test_a_wrapper_of_the_users_own_may_stand_outside():
    class Forwards(FedAvg):
        strategy = SecretShareStrategy()

        def configure_train(self, *arguments):
            return self.strategy.configure_train(*arguments)

        def aggregate_train(self, *arguments):
            return self.strategy.aggregate_train(*arguments)

    result = start(Forwards(fraction_evaluate=0), LocalGrid(message_app()))
    assert_close(result.arrays, exact_mean(range(5)))


def test_the_wait_for_sites_that_never_come_ends(monkeypatch):
    monkeypatch.setattr("flwr.serverapp.strategy.strategy_utils.sleep", lambda seconds: None)
    strategy = SecretShareStrategy(FedAvg(min_available_nodes=6), timeout=1e-9)
    with pytest.raises(RoundError, match="5 sites are online"):
        start(strategy, LocalGrid(message_app()))


def test_the_timeout_of_start_is_checked_and_used():
    grid = LocalGrid(message_app())
    with pytest.raises(SettingError, match="timeout"):
        start(SecretShareStrategy(), grid, timeout=float("inf"))
    start(SecretShareStrategy(), grid, timeout=77)
    assert set(grid.timeouts) == {77}


def test_metrics_are_means_or_totals_and_one_that_a_site_lacks_is_left_out():
    def report(content, partition):
        content["metrics"].update({"errors": partition, "recall": [partition / 4, 1.0]})
        if partition:
            content["metrics"]["rare"] = 1.0

    strategy = SecretShareStrategy(total_metrics=["errors"])
    result = start(strategy, LocalGrid(message_app(amend=report)))
    for metrics in (result.train_metrics_clientapp[1], result.evaluate_metrics_clientapp[1]):
        assert metrics["errors"] == 10
        assert metrics["recall"] == pytest.approx([mean_of(lambda p: p / 4), 1])
        assert "rare" not in metrics
    for name in result.train_metrics_clientapp[1]:
        assert name in ("errors", "recall", "loss") or name.startswith("secure-")


def test_a_numpy_clients_list_keeps_its_order_where_the_names_are_numbers_sorted_as_text():
    class Adds(StepClient):
        def fit(self, parameters, config):
            return [array + 1 for array in parameters], 10, {}

    model = {name: np.full(2, float(name)) for name in sorted(map(str, range(12)))}
    strategy = SecretShareStrategy(FedAvg(fraction_evaluate=0))
    result = strategy.start(LocalGrid(numpy_app(client=Adds), 3), record(model), 1)
    assert_close(result.arrays, [array + 1 for array in model.values()])

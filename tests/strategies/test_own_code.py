"""A user's strategy that needs single replies, or a run with no model, is never a success."""

import random
import socket
import time

import numpy as np
import pytest
from flwr.app import Context, MetricRecord, RecordDict
from flwr.server import (
    LegacyContext,
    Server,
    ServerAppComponents,
    ServerConfig,
    SimpleClientManager,
)
from flwr.server import strategy as legacy_api
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import ServerApp
from flwr.serverapp import strategy as message_api

from flower_secure.errors import MismatchError, RoundError
from flower_secure.strategies import SecretShareStrategy, legacy
from flower_secure.strategies.isolation import run_isolated
from tests.grid import (
    RUN,
    LocalGrid,
    StepClient,
    components_app,
    first_model,
    first_parameters,
    message_app,
    numpy_app,
    record,
    run_legacy,
    workflow_app,
)

ALARM = "on made-up replies"


def add_metrics(content, partition):
    content["metrics"].update({"epsilon": 1.0 + partition, "late": int(partition == 2)})
    content["metrics"]["num-examples"] += partition == 0


def start(wrapped, amend=add_metrics, model=None, rounds=1, **options):
    grid = LocalGrid(message_app(amend=amend), 3)
    return SecretShareStrategy(wrapped, **options).start(
        grid, record(model or first_model()), rounds
    )


class Reports(StepClient):
    def fit(self, parameters, config):
        metrics = {"late": self.partition == 2, "steps": 1 + self.partition}
        return super().fit(parameters, config)[0], 10 + self.partition**2, metrics


def run(wrapped, client=Reports, server_app=components_app, rounds=1, **options):
    strategy = legacy.SecretShareStrategy(wrapped, **options)
    run_legacy(strategy, LocalGrid(numpy_app(client=client), 3), rounds, server_app)


class Flag(legacy_api.FedAvg):
    def aggregate_fit(self, number, results, failures):
        return super().aggregate_fit(number, [r for r in results if not r[1].metrics["late"]], [])


class Reweight(legacy_api.FedAvg):
    def aggregate_fit(self, number, results, failures):
        for _, result in results:
            result.num_examples /= result.metrics["steps"]
        return super().aggregate_fit(number, results, failures)


class Median(message_api.FedAvg):
    def aggregate_train(self, number, replies):
        models = [reply.content["arrays"] for reply in replies]
        return record({n: np.median([m[n].numpy() for m in models], 0) for n in models[0]}), None


class Unweighted(message_api.FedAvg):
    def aggregate_train(self, number, replies):
        for reply in replies:
            reply.content["metrics"]["num-examples"] = 1
        return super().aggregate_train(number, replies)


@pytest.mark.parametrize("kind", [Flag, Reweight])
def test_a_legacy_strategy_that_needs_single_replies_is_named(kind):
    with pytest.raises(MismatchError, match=rf"{kind.__name__}\.aggregate_fit needs each site's"):
        run(kind())


@pytest.mark.parametrize("kind", [Median, Unweighted])
def test_a_message_strategy_that_needs_single_replies_is_named(kind):
    with pytest.raises(MismatchError, match=rf"{kind.__name__}\.aggregate_train needs each"):
        start(kind())
    assert start(kind(), check_strategy=False).arrays


@pytest.mark.parametrize(("weight", "warns"), [(1, False), (50, True)])
def test_a_plain_mean_of_sites_that_may_weigh_the_same_goes_on(weight, warns, caplog):
    start(Unweighted(), lambda content, _: content["metrics"].update({"num-examples": weight}))
    assert ("only if every site has the same weight" in caplog.text) == warns


def test_a_large_model_is_tried_in_small_with_the_strategys_state():
    class Sees(message_api.FedAvgM):
        def aggregate_train(self, number, replies):
            if len(replies) > 1:
                assert replies[0].content["arrays"]["w"].shape == (2, 2)
            return super().aggregate_train(number, replies[:1])

    with pytest.raises(MismatchError, match="Sees"):
        start(Sees(server_momentum=0.9), model={"w": np.ones((400, 400), "f4")})


def test_a_wrong_metric_is_left_out_and_the_right_ones_stay(caplog):
    def worst(replies, key):
        metrics = [reply["metrics"] for reply in replies]
        return MetricRecord(
            {
                "largest": max(each["epsilon"] for each in metrics),
                "all-late": int(all(each["late"] for each in metrics)),
                "replies": len(metrics),
                "patients": sum(each[key] for each in metrics),
                "clock": time.time(),
            }
        )

    result = start(message_api.FedAvg(train_metrics_aggr_fn=worst, evaluate_metrics_aggr_fn=worst))
    for metrics in (result.train_metrics_clientapp[1], result.evaluate_metrics_clientapp[1]):
        assert {n for n in metrics if not n.startswith("secure")} == {
            "replies",
            "patients",
            "clock",
        }
    assert (
        "train_metrics_aggr_fn (worst) needs each site's own reply, so 'all-late', 'l"
        in caplog.text
    )


def test_a_wrong_legacy_metric_is_left_out(caplog):
    class Keeps(legacy.SecretShareStrategy):
        def aggregate_evaluate(self, *arguments):
            self.last = super().aggregate_evaluate(*arguments)
            return self.last

    def best(metrics):
        return {"best": max(each["accuracy"] for _, each in metrics), "replies": len(metrics)}

    strategy = Keeps(legacy_api.FedAvg(evaluate_metrics_aggregation_fn=best))
    run_legacy(strategy, LocalGrid(numpy_app(), 3))
    assert strategy.last == (pytest.approx(0.42, abs=0.01), {"replies": 1})
    assert "evaluate_metrics_aggregation_fn (best)" in caplog.text


@pytest.mark.parametrize("name", ["FedAvgM", "FedAdam", "FedYogi", "FedAdagrad", "noisy"])
def test_subclasses_of_flowers_strategies_raise_no_alarm(name, caplog):
    for api, go in ((message_api, start), (legacy_api, run)):
        settings = {"initial_parameters": first_parameters()} if api is legacy_api else {}
        wrapped = type("Mine", (getattr(api, name, api.FedAvg),), {})(**settings)
        if name == "noisy":
            wrapped = api.DifferentialPrivacyClientSideFixedClipping(wrapped, 1.0, 1.0, 3)
        go(wrapped, total_metrics=["epsilon"])
    assert ALARM not in caplog.text


def test_fresh_noise_raises_no_alarm(caplog):
    class Noisy(message_api.FedAvg):
        def aggregate_train(self, number, replies):
            arrays, metrics = super().aggregate_train(number, replies)
            noise = np.random.default_rng().normal
            return record({name: noise(array.numpy()) for name, array in arrays.items()}), metrics

    assert start(Noisy()).arrays
    assert ALARM not in caplog.text


def test_the_trial_leaves_no_trace_and_sees_through_a_strategy_that_saves(tmp_path):
    calls, (near, far) = [], socket.socketpair()

    class Saves(message_api.FedAvg):
        def aggregate_train(self, number, replies):
            calls.append((random.random(), np.random.random()))
            arrays, metrics = super().aggregate_train(number, replies)
            metrics["largest"] = max(reply.content["metrics"]["epsilon"] for reply in replies)
            print("line", file=log, flush=True)
            (tmp_path / f"{len(replies)}.pt").write_text("model")
            near.send(b"x")
            return arrays, metrics

    np.random.seed(1)
    with near, far, open(tmp_path / "log", "w") as log:
        assert "largest" not in start(Saves()).train_metrics_clientapp[1]
        assert far.recv(9) == b"x"
    assert [drawn for _, drawn in calls] == [np.random.RandomState(1).random()]
    assert {f.name: f.read_text() for f in tmp_path.iterdir()} == {"1.pt": "model", "log": "line\n"}


def test_isolated_code_can_neither_remove_a_file_nor_write_one_from_compiled_code(tmp_path):
    import ctypes

    (kept := tmp_path / "best.pt").write_text("model")
    create = ctypes.CDLL(None).creat
    assert run_isolated(lambda: create(bytes(kept), 0o600)) == -1
    assert run_isolated(lambda: [kept.unlink()]) is None
    assert kept.read_text() == "model"


def test_a_method_of_the_wrapped_strategy_is_not_given_protected_replies():
    class Own(legacy_api.FedAvg):
        def combine(self, results):
            return results

    class Hook(Server):
        def fit_round(self, server_round, timeout):
            tasks = self.strategy.configure_fit(
                server_round, self.parameters, self.client_manager()
            )
            self.strategy.combine([(site, site.fit(task, None, 1)) for site, task in tasks])

    def app(strategy, rounds):
        server = Hook(client_manager=SimpleClientManager(), strategy=strategy)
        parts = ServerAppComponents(server=server, config=ServerConfig(rounds))
        return ServerApp(server_fn=lambda context: parts)

    with pytest.raises(MismatchError, match=r"Own\.combine was given protected replies"):
        run(Own(), server_app=app)


def test_flowers_secure_aggregation_left_in_is_refused():
    wrapped = legacy_api.FedAvg(initial_parameters=first_parameters())
    grid, strategy = LocalGrid(numpy_app(), 3), legacy.SecretShareStrategy(wrapped)
    context = LegacyContext(Context(RUN, 1, {}, RecordDict(), {}), ServerConfig(1), strategy)
    with pytest.raises(MismatchError, match="replaces SecAggPlusWorkflow"):
        DefaultWorkflow(fit_workflow=SecAggPlusWorkflow(3, 2))(grid, context)


@pytest.mark.parametrize("server_app", [components_app, workflow_app])
def test_a_legacy_run_with_no_model_is_no_success(server_app):
    class Fails(StepClient):
        def fit(self, parameters, config):
            raise RuntimeError

    with pytest.raises(RoundError, match=r"every round failed.*site-error"):
        run(legacy_api.FedAvg(), Fails, server_app, rounds=2)
    with pytest.raises(RoundError, match="Flag made no model"):
        run(Flag(), Reports, server_app, check_strategy=False)


def test_a_model_that_never_changes_gets_a_warning_and_evaluation_alone_none(caplog):
    start(message_api.FedAvg(fraction_train=0))
    start(message_api.FedAvg())
    assert "never changed" not in caplog.text
    start(
        message_api.FedAvg(), lambda content, _: content.update({"arrays": record(first_model())})
    )
    assert "The model never changed" in caplog.text

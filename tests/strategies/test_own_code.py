"""A user's strategy that needs single replies, or a run with no model, is never a success."""

import random
import socket
import time
from itertools import count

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
from scipy.stats import trim_mean

from flower_secure.errors import MismatchError, RoundError
from flower_secure.strategies import SecretShareStrategy, legacy
from flower_secure.strategies.trial import run_isolated
from tests.grid import (
    RUN,
    LocalGrid,
    StepClient,
    assert_close,
    components_app,
    first_model,
    first_parameters,
    message_app,
    numpy_app,
    record,
    run_legacy,
    tensors,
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


def weighing(*weights):
    return lambda content, site: content["metrics"].update({"num-examples": weights[site]})


@pytest.mark.parametrize("weights", [(100, 200, 2700), (50, 50, 50), (0.5, 1.0, 1.5)])
def test_a_plain_mean_is_refused_whatever_the_total_weight(weights):
    with pytest.raises(MismatchError, match="have every site report a weight of 1"):
        start(Unweighted(), weighing(*weights))


def test_a_plain_mean_is_right_only_while_every_site_weighs_1():
    ours = start(Unweighted(), weighing(1, 1, 1)).arrays
    plain = LocalGrid(message_app(mods=[]), 3)
    assert_close(ours, Unweighted().start(plain, record(first_model()), 1).arrays)
    replies = count()

    def later(content, site):
        content["metrics"]["num-examples"] = 1 if next(replies) < 3 else 1 + site

    with pytest.raises(MismatchError, match="Unweighted"):
        start(Unweighted(fraction_evaluate=0), later, rounds=2)


class Joining(message_api.FedAvg):
    def __init__(self, join):
        super().__init__(fraction_evaluate=0)
        self.join = join

    def aggregate_train(self, number, replies):
        models = [tensors(reply.content["arrays"]) for reply in replies]
        return record({n: self.join(np.array([m[n] for m in models])) for n in models[0]}), None


@pytest.mark.parametrize(
    ("join", "sites"),
    [(lambda values: values.sum(0) / 3, 3), (lambda values: trim_mean(values, 0.1), 10)],
    ids=["over a constant", "trimmed"],
)
def test_equal_weights_do_not_excuse_a_strategy_that_counts_replies(join, sites):
    grid = LocalGrid(message_app(amend=weighing(*[1] * sites)), sites)
    with pytest.raises(MismatchError, match="Joining"):
        SecretShareStrategy(Joining(join)).start(grid, record(first_model()), 1)


def test_a_strategy_that_cannot_be_tried_is_refused(tmp_path):
    def saved_mean(values):
        np.save(tmp_path / "model.npy", values.mean(0))
        return values.mean(0)

    with pytest.raises(MismatchError, match=r"failed on made-up replies.*check_strategy=False"):
        start(Joining(saved_mean))


def test_a_flag_that_decides_what_a_strategy_remembers_is_refused():
    class Stops(legacy_api.FedAvg):
        def aggregate_fit(self, number, results, failures):
            self.done = all(result.metrics["late"] for _, result in results)
            return super().aggregate_fit(number, results, failures)

    with pytest.raises(MismatchError, match="its attribute done would be wrong"):
        run(Stops())


@pytest.mark.parametrize(("totals", "found"), [((), None), (["epsilon"], 6)])
def test_a_sum_of_a_metric_is_right_or_left_out(totals, found):
    def added(replies, key):
        return MetricRecord({"sum": sum(reply["metrics"]["epsilon"] for reply in replies)})

    def amend(content, site):
        content["metrics"].update({"epsilon": 1 + site, "num-examples": 1})

    result = start(message_api.FedAvg(train_metrics_aggr_fn=added), amend, total_metrics=totals)
    assert result.train_metrics_clientapp[1].get("sum") == found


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
        assert {n for n in metrics if not n.startswith("secure")} == {"patients", "clock"}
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
    assert strategy.last == (pytest.approx(0.42, abs=0.01), {})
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
    with pytest.raises(RoundError, match="Flag made no new model"):
        run(Flag(), Reports, server_app, check_strategy=False)


def test_a_model_may_stay_as_it_was_only_if_the_sites_left_it_so():
    class Waits(message_api.FedAvg):
        def aggregate_train(self, number, replies):
            enough = len(replies) > 1
            return super().aggregate_train(number, replies) if enough else (first, None)

    first = record(first_model())
    start(message_api.FedAvg(fraction_train=0))
    assert_close(start(message_api.FedAvg(), lambda c, _: c.update(arrays=first)).arrays, first, 0)
    with pytest.raises(RoundError, match="Waits made no new model"):
        start(Waits(), check_strategy=False)

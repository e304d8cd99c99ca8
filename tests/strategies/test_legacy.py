import pytest
from flwr.client import NumPyClient
from flwr.server import strategy as flower
from flwr.simulation import run_simulation

from flower_secure.clients import SecureMod
from flower_secure.errors import RoundError
from flower_secure.strategies.legacy import PaillierStrategy, SecretShareStrategy
from tests.grid import (
    LocalGrid,
    Models,
    StepClient,
    assert_close,
    components_app,
    exact_mean,
    first_parameters,
    loss_of,
    mean_of,
    numpy_app,
    run_legacy,
    weight_of,
    workflow_app,
)

GIVES_A_MODEL = SecureMod(allow=["get_parameters"])
either_loop = pytest.mark.parametrize("server_app", [components_app, workflow_app])


class Recording(flower.FedAvg):
    """A user's subclass, which keeps what it is given."""

    def __init__(self, **settings):
        self.models, self.fits, self.scores = Models(), [], []
        super().__init__(evaluate_fn=self.models, **settings)

    def aggregate_fit(self, server_round, results, failures):
        self.fits += [result for _, result in results]
        return super().aggregate_fit(server_round, results, failures)

    def aggregate_evaluate(self, server_round, results, failures):
        self.scores += [result for _, result in results]
        return super().aggregate_evaluate(server_round, results, failures)


@either_loop
@pytest.mark.parametrize("initial", [first_parameters(), None], ids=["given", "from a site"])
def test_each_round_gives_fedavgs_model_and_every_wait_has_a_limit(server_app, initial):
    plain, wrapped = Recording(initial_parameters=initial), Recording(initial_parameters=initial)
    run_legacy(plain, LocalGrid(numpy_app(mods=[])), 2, server_app)
    grid = LocalGrid(numpy_app([GIVES_A_MODEL]))
    run_legacy(SecretShareStrategy(wrapped, timeout=77), grid, 2, server_app, asks_a_site=True)
    assert len(wrapped.models) == 3
    for ours, theirs in zip(wrapped.models, plain.models, strict=True):
        assert_close(ours, theirs)
    assert set(grid.timeouts) == {77}


@pytest.mark.parametrize("secure", [PaillierStrategy, SecretShareStrategy])
def test_the_wrapped_strategy_gets_one_result_with_the_means_and_the_total_weight(secure):
    wrapped = Recording()
    run_legacy(secure(wrapped), LocalGrid(numpy_app()))
    assert_close(wrapped.models[1], exact_mean(range(5)))
    (fit,), (scores,) = wrapped.fits, wrapped.scores
    assert fit.num_examples == scores.num_examples == sum(map(weight_of, range(5)))
    assert fit.metrics == pytest.approx({"loss": mean_of(loss_of)})
    assert scores.loss == pytest.approx(mean_of(loss_of))
    assert scores.metrics == pytest.approx({"accuracy": mean_of(lambda p: p / 8)})


@either_loop
def test_a_silent_site_costs_neither_the_initial_model_nor_the_round(server_app):
    grid, strategy = LocalGrid(numpy_app([GIVES_A_MODEL])), SecretShareStrategy(Recording())

    def loses(message):
        if not silent:
            silent.append(message.metadata.dst_node_id)
        return message.metadata.dst_node_id in silent

    silent, grid.loses = [], loses
    run_legacy(strategy, grid, 1, server_app, asks_a_site=True)
    assert strategy.reports[0].left_out == {silent[0]: "no-reply"}
    assert_close(strategy.models[1], exact_mean([p for p in range(5) if 101 + p not in silent]))


@either_loop
def test_a_run_with_no_model_to_start_from_names_the_fix(server_app):
    grid = LocalGrid(numpy_app(client=lambda partition: 1 / 0))
    with pytest.raises(RoundError, match="give the strategy initial_parameters"):
        run_legacy(SecretShareStrategy(), grid, 1, server_app, asks_a_site=True)


class FailsFrom(StepClient):
    first = 3

    def fit(self, parameters, config):
        if self.partition >= self.first:
            raise RuntimeError
        return super().fit(parameters, config)


@pytest.mark.parametrize(
    ("kind", "settings", "moves"),
    [
        (flower.FedAvg, {"accept_failures": False}, False),
        (flower.FaultTolerantFedAvg, {"min_completion_rate_fit": 0.6}, True),
        (flower.FaultTolerantFedAvg, {"min_completion_rate_fit": 0.7}, False),
    ],
)
def test_rules_about_failures_count_the_real_sites(kind, settings, moves):
    models = Models()
    strategy = SecretShareStrategy(kind(evaluate_fn=models, **settings))
    grid = LocalGrid(numpy_app(client=FailsFrom))
    if moves:
        run_legacy(strategy, grid)
        assert_close(models[1], exact_mean(range(3)))
    else:
        with pytest.raises(RoundError, match="made no new model"):
            run_legacy(strategy, grid)


@either_loop
def test_failed_rounds_keep_the_model_and_the_third_stops_the_run(server_app):
    class MostFail(FailsFrom):
        first = 2

    strategy = SecretShareStrategy(Recording())
    with pytest.raises(RoundError, match=r"3 rounds in a row.*3 × site-error"):
        run_legacy(strategy, LocalGrid(numpy_app(client=MostFail)), 9, server_app)
    assert_close(strategy.models[2], strategy.models[0], 0)


@pytest.mark.parametrize("loss", [float("nan"), float("inf"), 1e300])
def test_a_loss_that_cannot_be_summed_leaves_out_that_site_alone(loss):
    class Diverged(StepClient):
        def evaluate(self, parameters, config):
            return (loss, 9, {}) if self.partition == 4 else super().evaluate(parameters, config)

    strategy = SecretShareStrategy(Recording())
    run_legacy(strategy, LocalGrid(numpy_app(client=Diverged)))
    assert strategy.reports[1].left_out == {105: "not-finite"}
    assert strategy.scores[0].loss == pytest.approx(mean_of(loss_of, range(4)))


def test_sampled_cohorts_each_get_their_own_config():
    class PerSite(Recording):
        def configure_fit(self, *arguments):
            plain = super().configure_fit(*arguments)
            return [(p, type(ins)(ins.parameters, {"node": p.node_id})) for p, ins in plain]

    class Checks(StepClient):
        def fit(self, parameters, config):
            assert config == {"node": 101 + self.partition}
            return super().fit(parameters, config)

    strategy = SecretShareStrategy(PerSite(fraction_fit=0.5, fraction_evaluate=0))
    run_legacy(strategy, LocalGrid(numpy_app(client=Checks), sites=8), 3)
    for report in strategy.reports:
        assert len(report.counted) == 4
        before = dict(enumerate(strategy.models[report.round - 1]))
        expected = exact_mean([node - 101 for node in report.counted], before)
        assert_close(strategy.models[report.round], expected)


@pytest.mark.slow
def test_default_workflow_on_the_ray_engine():
    # Defined here, so that Ray sends it by value: its workers cannot import the tests.
    class Shifts(NumPyClient):
        def __init__(self, partition):
            self.partition = partition

        def get_parameters(self, config):
            return start

        def fit(self, parameters, config):
            return [part + self.partition for part in parameters], 1 + self.partition, {}

        def evaluate(self, parameters, config):
            return float(self.partition), 1 + self.partition, {}

    everyone = Recording(min_available_clients=3, min_fit_clients=3, min_evaluate_clients=3)
    start, strategy = exact_mean([0]), SecretShareStrategy(everyone)
    backend = {"client_resources": {"num_cpus": 1}, "init_args": {"num_cpus": 1}}
    app = numpy_app([GIVES_A_MODEL], Shifts)
    run_simulation(workflow_app(strategy, 2), app, 3, backend_config=backend)
    assert_close(strategy.models[2], [part + 2 * 8 / 6 for part in start])
    assert [scores.loss for scores in strategy.scores] == pytest.approx([8 / 6] * 2)

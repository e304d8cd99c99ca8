"""The coordinators under comparison, each as a function that runs one round."""

import logging
from collections.abc import Callable, Collection

from flwr.app import ArrayRecord, ConfigRecord, Context, RecordDict
from flwr.server import LegacyContext
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import FedAvg as LegacyFedAvg
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD, Key
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Strategy

from flower_secure.protocol.sizing import Risks, graph_size
from flower_secure.strategies import PaillierStrategy, SecretShareStrategy

PLAIN, SECAGG = "plain FedAvg", "SecAgg+"
SECRET_SHARING, LATTICE = "secret sharing", "lattice"
RISKS = Risks(dropout=0.1, corrupt=0.05)

Round = Callable[[int, ArrayRecord], ArrayRecord]


def build_round(name: str, grid: Grid, silent: Collection[int] = ()) -> Round:
    """Set a contender up. Requests for work never reach the sites that are then in `silent`."""
    logging.getLogger("flwr").setLevel(logging.WARNING)
    if name == SECAGG:
        return _secagg_round(grid)
    strategies: dict[str, Callable[[], Strategy]] = {
        PLAIN: FedAvg,
        SECRET_SHARING: lambda: SecretShareStrategy(dropout=RISKS.dropout, corrupt=RISKS.corrupt),
        LATTICE: lambda: PaillierStrategy(scheme="lattice"),
    }
    return strategy_round(strategies[name](), grid, silent)


def strategy_round(strategy: Strategy, grid: Grid, silent: Collection[int] = ()) -> Round:
    """Take the steps that `Strategy.start` takes to train."""

    def run(number: int, model: ArrayRecord) -> ArrayRecord:
        requests = strategy.configure_train(number, model, ConfigRecord(), grid)
        heard = [request for request in requests if request.metadata.dst_node_id not in silent]
        mean, _ = strategy.aggregate_train(number, grid.send_and_receive(heard))
        if mean is None:
            raise RuntimeError(f"round {number} of {type(strategy).__name__} gave no model")
        return mean

    return run


def _secagg_round(grid: Grid) -> Round:
    sites, run_id = list(grid.get_node_ids()), grid.run.run_id
    neighbours, threshold = graph_size(len(sites), RISKS)
    # SecAgg+ counts a site among its own shares.
    workflow = SecAggPlusWorkflow(num_shares=neighbours + 1, reconstruction_threshold=threshold)
    strategy = LegacyFedAvg(fit_metrics_aggregation_fn=lambda metrics: {})
    context = LegacyContext(Context(run_id, 0, {}, RecordDict(), {}), strategy=strategy)
    for site in sites:
        context.client_manager.register(GridClientProxy(site, grid, run_id))

    def run(number: int, model: ArrayRecord) -> ArrayRecord:
        context.state[MAIN_CONFIGS_RECORD] = ConfigRecord({Key.CURRENT_ROUND: number})
        context.state[MAIN_PARAMS_RECORD] = model
        workflow(grid, context)
        if (mean := context.state.array_records[MAIN_PARAMS_RECORD]) is model:
            raise RuntimeError(f"round {number} of SecAgg+ gave no model")
        return mean

    return run

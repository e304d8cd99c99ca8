"""A consortium's real files, behind a Flower grid in this process."""

import json

from flwr.server import strategy as legacy_api
from flwr.serverapp.strategy import FedAvg

from flower_secure import strategies
from flower_secure.strategies import legacy
from tests.consortium_files import COORDINATOR
from tests.grid import RUN, LocalGrid, Models, first_model, first_parameters, record, run_legacy


def grid_of(files, app, run_id=RUN):
    def node_config(partition):
        return {"secure-policy": str(files.policy(files.sites[partition]))}

    return LocalGrid(app, len(files.sites), node_config, run_id)


def log_of(files, name):
    return files.folder / name / "audit.jsonl"


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def pinned_strategy(files, scheme, wrapped=None, api=strategies, **options):
    options = {
        "roster": files.roster,
        "identity": files.keyring(COORDINATOR).identity,
        "passphrase_file": files.passphrase_file,
        "audit_log": log_of(files, COORDINATOR),
        **options,
    }
    if scheme == "secret-share":
        return api.SecretShareStrategy(wrapped, **options)
    return api.PaillierStrategy(wrapped, key=files.key, scheme=scheme, **options)


def under_message_api(files, scheme, grid, rounds=1, **options):
    """Return the last model, and the reports."""
    strategy = pinned_strategy(files, scheme, FedAvg(), **options)
    return strategy.start(grid, record(first_model()), rounds).arrays, strategy.reports


def under_legacy_api(files, scheme, grid, rounds=1, **options):
    models = Models()
    wrapped = legacy_api.FedAvg(evaluate_fn=models, initial_parameters=first_parameters())
    strategy = pinned_strategy(files, scheme, wrapped, legacy, **options)
    run_legacy(strategy, grid, rounds)
    return models[-1], strategy.reports

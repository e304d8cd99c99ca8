"""How Flower carries its legacy API's instructions and results as messages."""

from flwr.compat.common.recorddict_compat import (
    evaluateins_to_recorddict,
    fitins_to_recorddict,
    getparametersres_to_recorddict,
    recorddict_to_evaluateres,
    recorddict_to_fitres,
    recorddict_to_getparametersres,
)
from flwr.server.client_proxy import ClientProxy
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.serverapp import Grid

from flower_secure.errors import MismatchError

__all__ = [
    "evaluateins_to_recorddict",
    "fitins_to_recorddict",
    "getparametersres_to_recorddict",
    "grid_of",
    "recorddict_to_evaluateres",
    "recorddict_to_fitres",
    "recorddict_to_getparametersres",
]


def grid_of(proxy: ClientProxy) -> Grid:
    """Return the grid that a legacy strategy's client is reached through."""
    if not isinstance(proxy, GridClientProxy):
        raise MismatchError("secure strategies run in a ServerApp, not under start_server")
    return proxy.grid

"""Reaches into how Flower calls a strategy, where it offers no hook."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from flwr.server import LegacyContext, Server
from flwr.server.client_proxy import ClientProxy
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from flower_secure.errors import MismatchError


def with_hooks(strategy: Strategy, name: str, hooks: Mapping[str, Callable[..., Any]]) -> Strategy:
    """Return a stand-in that shares a strategy's state, and has these in place of its methods."""
    methods = {method: staticmethod(hook) for method, hook in hooks.items()}
    stand_in: Strategy = object.__new__(type(name, (type(strategy),), methods))
    stand_in.__dict__ = strategy.__dict__
    return stand_in


def callers_in_flower() -> Iterator[tuple[object, str]]:
    """Yield the object and the name of each of Flower's methods on the call stack."""
    frame = inspect.currentframe()
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith("flwr.") and "self" in frame.f_locals:
            yield frame.f_locals["self"], frame.f_code.co_name
        frame = frame.f_back


def legacy_rounds() -> int | None:
    """Return the number of rounds of the legacy loop on the call stack, if it is Flower's kind."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name in ("fit", "__call__"):
            names = frame.f_locals
            if isinstance(names.get("self"), Server) and "num_rounds" in names:
                return int(names["num_rounds"])
            if isinstance(context := names.get("context"), LegacyContext):
                return context.config.num_rounds
        frame = frame.f_back
    return None


def flower_asks_for_first_model() -> bool:
    """Tell whether Flower's legacy loop is at the step in which it would ask a site for a model."""
    steps, frame = (
        ("_get_initial_parameters", "default_init_params_workflow"),
        inspect.currentframe(),
    )
    while frame is not None:
        if frame.f_code.co_name in steps and frame.f_globals["__name__"].startswith("flwr."):
            return True
        frame = frame.f_back
    return False


def grid_of(proxy: ClientProxy) -> Grid:
    """Return the grid that a legacy strategy's client is reached through."""
    if not isinstance(proxy, GridClientProxy):
        raise MismatchError("secure strategies run in a ServerApp, not under start_server")
    return proxy.grid

"""Limits for the waits that Flower's own code leaves open."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from flwr.serverapp import Grid

from flower_secure.errors import RoundError
from flower_secure.strategies.courier import Courier

# Flower's sampling lists the nodes this often when it need not wait.
_LISTINGS_WITHOUT_WAITING = 2


def limit_exchanges(grid: Grid, timeout: float) -> None:
    """Give the grid a default timeout, for loops that pass none and take none from a strategy."""
    Courier.of(grid).timeout = timeout


@contextmanager
def limit_sampling(grid: Grid, timeout: float) -> Iterator[None]:
    """Stop a strategy that keeps polling for sites which do not come."""
    list_nodes = grid.get_node_ids
    times: list[float] = []

    def list_until_timeout() -> Iterable[int]:
        nodes = list(list_nodes())
        times.append(time.monotonic())
        if len(times) > _LISTINGS_WITHOUT_WAITING and times[-1] - times[0] > timeout:
            detail = (
                f"after {timeout:g} s, {len(nodes)} sites are online and the strategy still waits "
                "for more: start them, or lower its min_available_nodes and min_train_nodes"
            )
            raise RoundError("too-few-sites", detail)
        return nodes

    grid.get_node_ids = list_until_timeout  # type: ignore[method-assign]
    try:
        yield
    finally:
        grid.get_node_ids = list_nodes  # type: ignore[method-assign]

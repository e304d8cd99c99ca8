"""A `LocalGrid` of the simulation's own sites."""

from flower_secure.simulations import client_app
from tests.grid import RUN, LocalGrid


def virtual_sites(settings, **own_keys):
    """The node configs that Flower's simulation gives, with these keys added to each."""
    sites = settings.num_sites
    return [{"num-partitions": sites, **own_keys} for _ in range(sites)]


def grid_for(settings, node_configs=None, run_id=RUN, **run_config):
    configs = node_configs or virtual_sites(settings)
    grid = LocalGrid(client_app.app, settings.num_sites, configs.__getitem__, run_id)
    for context in grid.contexts.values():
        context.run_config.update({**settings.to_run_config(), **run_config})
    return grid

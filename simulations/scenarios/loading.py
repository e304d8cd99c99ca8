"""From a run's settings to its problem."""

from functools import lru_cache
from importlib import import_module

from flower_secure.simulations.app.settings import TABLES, Settings
from flower_secure.simulations.models.problem import Problem, Source
from flower_secure.simulations.scenarios.data_files import fingerprint


def load_problem(settings: Settings) -> Problem:
    """Raises FileError for a file of the user's that cannot be used."""
    if settings.scenario == TABLES or settings.data or settings.backbone:
        module = settings.preset.module_for_files
        return _load(str(module), settings, fingerprint(settings.shared_files))
    return _load(settings.preset.module, Source(settings.num_sites, settings.seed), "")


# A Ray worker plays many sites, in every round. The fingerprint notices a file that has changed.
@lru_cache(maxsize=1)
def _load(module: str, source: Source | Settings, _fingerprint: str) -> Problem:
    # By name, so that only a scenario with a network pays for loading torch.
    problem: Problem = import_module(f"{__package__}.{module}").load(source)
    return problem

"""Virtual hospitals: their data, the launchers that run them, and what they are compared with."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from flower_secure.simulations.launch.launcher import RunError, run_flower_app
    from flower_secure.simulations.launch.simulate import run_simulation
    from flower_secure.training.settings import Settings

__all__ = ["RunError", "Settings", "run_flower_app", "run_simulation"]

# Loaded on first use: Flower reads the variables that `offline` gives when it is imported.
_MODULES = {
    "RunError": "simulations.launch.launcher",
    "Settings": "training.settings",
    "run_flower_app": "simulations.launch.launcher",
    "run_simulation": "simulations.launch.simulate",
}


def __getattr__(name: str) -> object:
    if name in _MODULES:
        return getattr(import_module(f"flower_secure.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

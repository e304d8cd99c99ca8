"""The Flower app, its data, and the launcher that runs it on one machine."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from flower_secure.simulations.app.settings import Settings
    from flower_secure.simulations.launch.launcher import RunError, run_flower_app
    from flower_secure.simulations.launch.simulate import run_simulation

__all__ = ["RunError", "Settings", "run_flower_app", "run_simulation"]

# Loaded on first use: Flower reads the variables that `offline` gives when it is imported.
_MODULES = {
    "RunError": "launch.launcher",
    "Settings": "app.settings",
    "run_flower_app": "launch.launcher",
    "run_simulation": "launch.simulate",
}


def __getattr__(name: str) -> object:
    if name in _MODULES:
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""The coordinator's half of the Flower app, under the name that run configurations use."""

from flower_secure.simulations.app.coordinator import app

__all__ = ["app"]

"""The site's half of the Flower app, under the name that run configurations use."""

from flower_secure.simulations.app.site import app

__all__ = ["app"]

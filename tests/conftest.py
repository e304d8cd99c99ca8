"""Keeps Flower and Ray from contacting anything outside the machine, in every test."""

import tempfile
from pathlib import Path

import pytest

from flower_secure.simulations.offline import prepare_offline_home


def pytest_configure(config):
    # Flower reads these variables on import, and collection imports it before any fixture runs.
    home = tempfile.TemporaryDirectory(prefix="flower-secure-tests-")
    environment = pytest.MonkeyPatch()
    for name, value in prepare_offline_home(Path(home.name)).items():
        environment.setenv(name, value)
    config.add_cleanup(home.cleanup)
    config.add_cleanup(environment.undo)

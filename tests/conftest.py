"""Keeps Flower and Ray from contacting anything outside the machine, in every test."""

import itertools
import tempfile
from pathlib import Path

import pytest

from flower_secure.simulations.launch.offline import prepare_offline_home


def pytest_configure(config):
    # Flower reads these variables on import, and collection imports it before any fixture runs.
    home = tempfile.TemporaryDirectory(prefix="flower-secure-tests-")
    environment = pytest.MonkeyPatch()
    for name, value in prepare_offline_home(Path(home.name)).items():
        environment.setenv(name, value)
    config.add_cleanup(home.cleanup)
    config.add_cleanup(environment.undo)


@pytest.fixture(autouse=True)
def _stored_primes(request, monkeypatch):
    """Spare each test that deals a key in this process the search for primes."""
    if "fresh_primes" not in request.keywords:
        lines = Path(__file__).with_name("safe_primes.txt").read_text().splitlines()[1:]
        stored = itertools.cycle(int(line, 16) for line in lines)
        monkeypatch.setattr("flower_secure.crypto.primes.safe_prime", lambda bits: next(stored))

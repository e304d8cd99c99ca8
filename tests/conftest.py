"""Keeps Flower and Ray from contacting anything outside the machine, and the tests quick."""

import gc
import os
import shutil
import tempfile
from functools import cache
from pathlib import Path

import pytest

from flower_secure.simulations.launch.offline import prepare_offline_home

# Tests run side by side, so a library's own threads would only wait for each other.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
MEMORY = "/dev/shm"


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    # Libraries read these variables on import, and collection imports them before any fixture runs.
    home = tempfile.TemporaryDirectory(prefix="flower-secure-tests-")
    environment = pytest.MonkeyPatch()
    for name, value in (prepare_offline_home(Path(home.name)) | ONE_THREAD).items():
        environment.setenv(name, value)
    config.add_cleanup(home.cleanup)
    config.add_cleanup(environment.undo)
    # The quick tests' files are small, and on a disk each ledger and key would wait to be flushed.
    if config.option.markexpr == "not slow" and not config.option.basetemp and _has_room(MEMORY):
        folder = tempfile.TemporaryDirectory(prefix="flower-secure-tests-", dir=MEMORY)
        config.option.basetemp = folder.name
        config.add_cleanup(folder.cleanup)


def _has_room(folder):
    return os.access(folder, os.W_OK) and shutil.disk_usage(folder).free > 2e9


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector from searching the imported libraries again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def _cheap_keys():
    from tests import stored_keys  # Not before `pytest_configure`, since it loads NumPy.

    with pytest.MonkeyPatch.context() as patch:
        stored_keys.use_stored_primes(patch)
        stored_keys.allow_short_keys(patch)
        yield


@pytest.fixture(scope="session", autouse=True)
def _remembered():
    """Build the command line once, and stretch each passphrase with each salt once."""
    import typer.testing

    from flower_secure.trust import identity

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(typer.testing, "_get_command", cache(typer.testing._get_command))
        patch.setattr(identity, "_stretch", cache(identity._stretch))
        yield


@pytest.fixture(autouse=True)
def _primes(request, monkeypatch):
    """Give a test the same primes whichever tests ran before it."""
    from tests import stored_keys

    if "fresh_primes" in request.keywords:
        stored_keys.search_in_earnest(monkeypatch)
    else:
        stored_keys.use_stored_primes(monkeypatch)


@pytest.fixture
def noiseless(monkeypatch):
    """Release totals as they are, and list those that local noise would have been added to."""
    totals = []

    def add_noise(total, deviation):
        totals.append(total.copy())
        return total

    monkeypatch.setattr("flower_secure.privacy.noise.add_noise", add_noise)
    monkeypatch.setattr("flower_secure.privacy.noise.gaussian", lambda count: 0.0)
    return totals

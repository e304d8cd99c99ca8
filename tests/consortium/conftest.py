import logging
import os
from functools import partial

import pytest

from flower_secure.clients import clock
from flower_secure.trust import identity
from tests.clients.test_clock import Clock
from tests.consortium.parties import Parties
from tests.consortium_files import PASSPHRASE


@pytest.fixture(autouse=True)
def _passphrase(monkeypatch):
    monkeypatch.setitem(os.environ, identity.PASSPHRASE_VARIABLE, PASSPHRASE)
    monkeypatch.setattr(identity, "MEMORY_KIB", 32)
    logger = logging.getLogger("flwr")
    restore = partial(logger.setLevel, logger.level)
    yield
    restore()


@pytest.fixture(autouse=True)
def now(monkeypatch):
    """A site in this process waits out its padding on a clock that only the tests move."""
    monkeypatch.setattr(clock, "time", own := Clock())
    # As a real one does, it oversleeps.
    own.sleep = lambda seconds: Clock.sleep(own, seconds + 1e-6)
    return own


@pytest.fixture
def parties(tmp_path):
    return Parties.form(tmp_path)

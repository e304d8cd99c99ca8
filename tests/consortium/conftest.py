import logging
import os
from functools import partial

import pytest

from flower_secure.trust import passphrase
from tests.consortium.parties import Parties
from tests.consortium_files import PASSPHRASE


@pytest.fixture(autouse=True)
def _passphrase(monkeypatch):
    monkeypatch.setitem(os.environ, passphrase.VARIABLE, PASSPHRASE)
    monkeypatch.setattr(passphrase, "MEMORY_KIB", 32)
    logger = logging.getLogger("flwr")
    restore = partial(logger.setLevel, logger.level)
    yield
    restore()


@pytest.fixture
def parties(tmp_path):
    return Parties.form(tmp_path)

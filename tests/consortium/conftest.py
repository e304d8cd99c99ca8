import logging
import os
import shutil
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


@pytest.fixture(scope="session")
def _formed(tmp_path_factory):
    folder, home = tmp_path_factory.mktemp("formed"), tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(identity.PASSPHRASE_VARIABLE, PASSPHRASE)
        patch.setenv("FLWR_HOME", str(home))
        patch.setattr(identity, "MEMORY_KIB", 32)
        level = (logger := logging.getLogger("flwr")).level
        Parties.form(folder)
        logger.setLevel(level)
    return folder, home


@pytest.fixture
def parties(tmp_path, tmp_path_factory, _formed):
    """A copy of one consortium, with witnesses of its own."""
    places = dict(zip(_formed, (tmp_path, tmp_path_factory.mktemp("home")), strict=True))
    for old, new in places.items():
        shutil.copytree(old, new, dirs_exist_ok=True)
    for file in (*tmp_path.glob("*/policy.toml"), tmp_path / "hub" / "witness-path"):
        text = file.read_text()
        for old, new in places.items():
            text = text.replace(f"{old}/", f"{new}/")
        file.write_text(text)
    return Parties(tmp_path)

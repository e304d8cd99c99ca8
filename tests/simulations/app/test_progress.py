"""What the launcher shows of Flower's log."""

import subprocess
import sys

import pytest
from typer import unstyle

from flower_secure.simulations.app.progress import ProgressFilter

COORDINATOR = """
import logging
import flwr, opacus
from flower_secure.simulations.app.progress import announce

log = logging.getLogger("flwr")
log.warning("A default will change")
announce("Round 1/1")
log.info("[ROUND 1/1]")
log.warning("A site left")
"""


@pytest.mark.slow
def test_each_line_is_shown_once_though_opacus_logs_it_again():
    done = subprocess.run([sys.executable, "-c", COORDINATOR], capture_output=True, check=True)
    log = unstyle(done.stderr.decode())
    assert log.count("Round 1/1") == 2
    shown = filter(None, map(ProgressFilter().pick, log.splitlines()))
    assert list(shown) == ["Round 1/1", "Warning: A site left"]

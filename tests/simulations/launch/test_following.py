import os
import sys

from flower_secure.simulations.launch.launcher import follow

WAITS_FOR_A_POLL = """
import pathlib, sys, time
asked, answered = map(pathlib.Path, sys.argv[1:])
asked.touch()
deadline = time.monotonic() + 60
while not answered.exists() and time.monotonic() < deadline:
    time.sleep(0.01)
print(answered.exists())
sys.exit(3)
"""


def test_a_silent_command_does_not_hold_up_the_polls(tmp_path):
    asked, answered, lines = tmp_path / "asked", tmp_path / "answered", []
    command = [sys.executable, "-c", WAITS_FOR_A_POLL, str(asked), str(answered)]
    status = follow(
        command, dict(os.environ), lines.append, lambda: asked.exists() and answered.touch()
    )
    assert (status, lines) == (3, ["True\n"])

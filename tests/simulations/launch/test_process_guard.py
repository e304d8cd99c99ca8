import subprocess
import sys

import psutil

# Starts a new session, as Flower does, and leaves an orphan in it, as Ray does.
FAMILY = """
import subprocess, time
script = "(sleep 600 & echo $!); echo $$; exec sleep 600"
subprocess.Popen(script, shell=True, start_new_session=True)
time.sleep(600)
"""


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_the_guard_ends_orphans_in_other_sessions_and_spares_bystanders():
    command = [sys.executable, "-m", "flower_secure.simulations.launch.process_guard"]
    command += [sys.executable, "-c", FAMILY]
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as guard,
    ):
        family = [int(guard.stdout.readline()) for _ in range(2)]
        assert all(map(is_alive, family))
        guard.stdin.close()
        assert guard.wait() == 0
        assert not any(map(is_alive, family))
        assert bystander.poll() is None

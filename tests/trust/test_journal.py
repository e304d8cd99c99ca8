import subprocess
import sys

import pytest

from flower_secure.errors import Refusal
from flower_secure.trust.documents import read
from flower_secure.trust.policy import load_policy
from flower_secure.trust.roster import KeyFile


def advance(files, name, position):
    """Each call reads the policy anew, as a restarted node does."""
    return load_policy(files.policy("a")).pin(b"").advance(name, position)


def test_each_name_moves_forward_only_also_across_a_rotation(files):
    steps = [("x", 0), ("x", 0), ("x", 5), ("x", 4), ("y", 4), ("x", 2**64)]
    assert [advance(files, *step) for step in steps] == [True, False, True, False, True, True]
    files.rotate()
    assert not advance(files, "y", 4)


def test_of_several_processes_one_gets_each_claim(files):
    script = (
        "import sys, pathlib; from flower_secure.trust.journal import advance;"
        "print(flush=True); input();"
        "print(*(n for n in range(30) if advance(pathlib.Path(sys.argv[1]), str(n), 1)))"
    )
    command = [sys.executable, "-c", script, files.keyring("a").journal]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    racers = [subprocess.Popen(command, **pipes) for _ in range(3)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        print(file=racer.stdin, flush=True)
    won = [int(claim) for racer in racers for claim in racer.communicate()[0].split()]
    assert [racer.returncode for racer in racers] == [0, 0, 0]
    assert sorted(won) == list(range(30))


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:5000]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"77777", b"17777")),
    ],
    ids=["deleted", "empty", "cut", "altered"],
)
def test_a_damaged_journal_allows_nothing(files, refused, damage):
    assert advance(files, "x", 77777)
    damage(files.keyring("a").journal)
    with pytest.raises(Refusal, match="journal-unusable"):
        advance(files, "x", 77777)
    assert "journal-unusable" in refused("check a/policy.toml")


def test_a_lost_journal_starts_again_only_with_a_new_key(files, keys, refused):
    files.keyring("tiny").journal.unlink()
    keys(f"install epoch-1 --dir tiny --fingerprint {read(files.key, KeyFile).fingerprint}")
    assert "journal-unusable" in refused("check tiny/policy.toml")
    files.rotate()
    keys("check tiny/policy.toml")

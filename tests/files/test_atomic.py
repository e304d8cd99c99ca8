import fcntl
import os
import signal
import stat
from pathlib import Path

import pytest

from flower_secure.files import write_atomically, write_output
from flower_secure.files.writing import RECORD_FILE, drafted
from flower_secure.privacy import ledger_file
from flower_secure.trust.audit.writing import data_fingerprint
from flower_secure.trust.journal import start_journal


def start_ledger(path):
    with ledger_file.writing(path, create=True):
        pass


WRITERS = {
    "file": lambda path: write_atomically(path, b"content"),
    "result": lambda path: write_output(path, b"content"),
    "ledger": start_ledger,
    "journal": start_journal,
    "fingerprint key": lambda path: data_fingerprint(path, []),
}
each_writer = pytest.mark.parametrize("write", WRITERS.values(), ids=list(WRITERS))


def kill_during(write, path, step, after):
    """Run a writer in a process that gets SIGKILL just before or after its first such call."""
    if not (child := os.fork()):
        real = getattr(os, step)

        def die(*arguments):
            if after:
                real(*arguments)
            os.kill(os.getpid(), signal.SIGKILL)

        try:
            setattr(os, step, die)
            write(path)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("writer", "step", "after"),
    [
        *((name, "fsync", False) for name in WRITERS),
        ("ledger", "link", True),
        ("fingerprint key", "link", True),
    ],
)
def test_the_next_write_clears_what_a_killed_one_left(tmp_path, writer, step, after):
    kill_during(WRITERS[writer], tmp_path / "file", step, after)
    assert list(tmp_path.glob(".*.draft"))
    assert (tmp_path / "file").exists() == after
    WRITERS[writer](tmp_path / "file")
    assert set(os.listdir(tmp_path)) - {RECORD_FILE} == {"file"}


@each_writer
def test_a_draft_in_use_is_left_alone(tmp_path, write):
    with drafted(tmp_path, b"still needed", 0o600) as draft:
        write(tmp_path / "file")
        assert draft.read_bytes() == b"still needed"


def test_a_lock_that_is_cleared_before_it_is_held_is_made_anew(tmp_path, monkeypatch):
    real = fcntl.flock

    def after_another_writer(*arguments):
        monkeypatch.setattr(fcntl, "flock", real)
        write_atomically(tmp_path / "other", b"")
        real(*arguments)

    monkeypatch.setattr(fcntl, "flock", after_another_writer)
    with drafted(tmp_path, b"", 0o600) as draft:
        assert draft.with_suffix(".lock").exists()


@pytest.fixture
def synced(monkeypatch):
    """The names that each folder had when it was last synced, by its inode."""
    names, real = {}, os.fsync

    def fsync(descriptor):
        if stat.S_ISDIR((status := os.fstat(descriptor)).st_mode):
            names[status.st_ino] = os.listdir(descriptor)
        real(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    return names


@each_writer
def test_the_folder_is_synced_once_it_has_the_file(tmp_path, synced, write):
    write(tmp_path / "file")
    assert "file" in synced[tmp_path.stat().st_ino]


def test_new_folders_are_synced_too(tmp_path, synced):
    write_atomically(path := tmp_path / "a" / "b" / "file", b"")
    for each in (path, path.parent, path.parent.parent):
        assert each.name in synced[each.parent.stat().st_ino]


@pytest.mark.parametrize("write", [WRITERS["file"], WRITERS["result"]])
def test_the_longest_name_can_be_written(tmp_path, write):
    write(path := Path(tmp_path, "x" * os.pathconf(tmp_path, "PC_NAME_MAX")))
    assert path.read_bytes() == b"content"

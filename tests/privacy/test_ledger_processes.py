"""Real processes that die or race. Each writes a byte to a file for each result it releases."""

import itertools
import multiprocessing
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import pytest

from flower_secure.errors import Refusal
from flower_secure.privacy import ledger_file
from flower_secure.privacy.accounting import GaussianEvent, spent_epsilon
from flower_secure.privacy.ledger import Ledger

SPEND = GaussianEvent(50.0)
FORMAT_1 = Path(__file__).parents[1] / "formats" / "1" / "ledger.db"
FORK = multiprocessing.get_context("fork")


class Site:
    def __init__(self, folder, cap=100.0):
        folder.mkdir(exist_ok=True)
        self.ledger, self.outbox = Ledger(folder / "ledger.db", "ward", cap), folder / "outbox"
        self.outbox.touch()

    def release(self, run_id=1):
        self.ledger.charge(run_id, [SPEND], unit="patient", mode="local")
        with self.outbox.open("ab") as file:
            file.write(b".")

    def charged_and_released(self):
        return len(self.ledger.events()), self.outbox.stat().st_size


def run_all(*jobs):
    processes = [FORK.Process(target=job, daemon=True) for job in jobs]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
    return [process.exitcode for process in processes]


def killed_at(point, job, only=()):
    """Send SIGKILL at one of the calls, lines and returns of the code that handles the file."""
    seen = set()

    def trace(frame, event, _argument):
        if frame.f_globals is not vars(ledger_file) or (only and frame.f_code.co_name not in only):
            return None
        seen.add((frame.f_code, frame.f_lineno, event))
        if len(seen) > point:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace

    def run():
        sys.settrace(trace)
        job()

    return run


def with_files_up_to(size, on_excess, job):
    def run():
        signal.signal(signal.SIGXFSZ, on_excess)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
        job()

    return run


def test_kill_9_at_every_line_from_creation_to_commit(tmp_path):
    outcomes = set()
    for point in itertools.count():
        site = Site(tmp_path / str(point))
        (code,) = run_all(killed_at(point, site.release))
        outcomes.add((code, *site.charged_and_released()))
        site.release()
        if code != -signal.SIGKILL:
            break
    assert outcomes == {(-signal.SIGKILL, 0, 0), (-signal.SIGKILL, 1, 0), (0, 1, 1)}


def test_death_in_the_middle_of_a_commit_is_undone(tmp_path):
    site, torn = Site(tmp_path), 0
    site.release()

    def answer():
        # A kept value changes the file's last page, so that every limit below is passed.
        with site.ledger.transaction() as account:
            account.charge(1, [SPEND], unit="patient", mode="local")
            account.keep("step", b"noised")

    # The system ends the process in the first write that passes the limit.
    for size in range(1024, site.ledger.path.stat().st_size, 4096):
        before = site.ledger.path.read_bytes()
        assert run_all(with_files_up_to(size, signal.SIG_DFL, answer)) == [-signal.SIGXFSZ]
        torn += site.ledger.path.read_bytes() != before
        assert site.charged_and_released() == (1, 1)
    assert torn
    site.release()


def test_a_kill_in_a_migration_leaves_format_1_as_it_was(tmp_path):
    for point in itertools.count():
        site = Site(tmp_path / str(point))
        shutil.copyfile(FORMAT_1, site.ledger.path)
        if run_all(killed_at(point, site.release, ("migrate", "content_digest", "now"))) == [0]:
            break
        assert site.charged_and_released() == (1, 0)
        assert site.ledger.path.read_bytes() == FORMAT_1.read_bytes()
    assert point > 10
    assert site.charged_and_released() == (2, 1)


def test_death_in_the_middle_of_a_migrations_commit_is_undone(tmp_path):
    site, before = Site(tmp_path), FORMAT_1.read_bytes()
    site.ledger.path.write_bytes(before)
    # The old pages are overwritten by the time that the first new one passes the limit.
    assert run_all(with_files_up_to(len(before), signal.SIG_DFL, site.release)) == [-signal.SIGXFSZ]
    assert site.ledger.path.read_bytes() != before
    assert site.charged_and_released() == (1, 0)
    assert site.ledger.path.read_bytes() == before


def test_a_full_disk_releases_nothing(tmp_path):
    site = Site(tmp_path)
    site.release()

    def refused():
        with pytest.raises(Refusal, match="ledger-unwritable"):
            site.release()

    assert run_all(with_files_up_to(1024, signal.SIG_IGN, refused)) == [0]
    assert site.charged_and_released() == (1, 1)


def test_runs_at_once_share_one_new_ledger_and_one_cap(tmp_path):
    site, start = Site(tmp_path, cap=spent_epsilon([SPEND] * 30, 1e-5)), FORK.Barrier(4)

    def spend_all():
        start.wait(60)
        with pytest.raises(Refusal, match="budget-spent"):  # noqa: PT012
            for _ in range(31):
                site.release(os.getpid())

    assert run_all(*[spend_all] * 4) == [0] * 4
    assert site.charged_and_released() == (30, 30)

"""What a run must write is tried before any site works."""

import resource

import numpy as np
import pytest

from flower_secure.errors import FileError, RoundError
from flower_secure.strategies import SecretShareStrategy
from flower_secure.sums.site import Site
from tests.consortium_files import make_consortium
from tests.grid import LocalGrid, first_model, message_app, record
from tests.pinned_grid import pinned_strategy


@pytest.mark.parametrize("option", ["checkpoint", "transcripts"])
def test_an_unwritable_place_is_refused_at_once(tmp_path, option):
    files = make_consortium(tmp_path)
    with pytest.raises(FileError, match="cannot be written: Not a directory"):
        pinned_strategy(files, "packed", **{option: files.roster / "below"})


@pytest.mark.parametrize("option", ["checkpoint", "audit_log"])
def test_an_output_may_not_name_an_input(tmp_path, option):
    files = make_consortium(tmp_path)
    (link := tmp_path / "link").symlink_to(files.roster)
    with pytest.raises(FileError, match="is also an input"):
        pinned_strategy(files, "packed", **{option: link})


def test_a_checkpoint_may_not_replace_the_audit_log(tmp_path):
    with pytest.raises(FileError, match="is also an input"):
        SecretShareStrategy(checkpoint=tmp_path / "run", audit_log=tmp_path / "run")


def test_no_site_is_asked_without_room_for_the_model(tmp_path):
    grid, model = LocalGrid(message_app()), record({"weight": np.zeros(1 << 19, np.float32)})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(FileError, match="File too large"):
            SecretShareStrategy(checkpoint=tmp_path / "run").start(grid, model, 1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not grid.sent


def test_a_site_that_cannot_log_does_no_work(tmp_path, monkeypatch):
    (log := tmp_path / "log").write_text("half a line")
    worked = []
    monkeypatch.setattr(Site, "respond", lambda *arguments: worked.append(arguments))
    grid = LocalGrid(message_app(), 3, lambda _site: {"secure-audit-log": str(log)})
    strategy = SecretShareStrategy()
    with pytest.raises(RoundError):
        strategy.start(grid, record(first_model()), 3)
    assert set(strategy.reports[0].left_out.values()) == {"site-files"}
    assert not worked

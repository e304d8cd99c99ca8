"""What the coordinator tells a launcher, and a user who reads Flower's log."""

import logging
from pathlib import Path

import pytest
from flwr.app import Context, RecordDict

from flower_secure.errors import SettingError
from flower_secure.simulations.server_app import coordinate, main
from flower_secure.training.progress import (
    FILE_VARIABLE,
    EventFile,
    Failed,
    Progressed,
    Warned,
    announce,
    telling_failure,
    telling_warnings,
)
from flower_secure.training.settings import Settings
from tests.simulation_grid import grid_for


@pytest.fixture
def events(tmp_path, monkeypatch):
    events = EventFile(tmp_path / "events.jsonl")
    monkeypatch.setenv(FILE_VARIABLE, events.environment[FILE_VARIABLE])
    return events


def test_a_run_tells_its_rounds_and_what_a_sum_of_two_shows(events, tmp_path):
    settings = Settings(
        aggregation="secret-share", noise="off", sites=2, rounds=2, out=str(tmp_path)
    )
    coordinate(grid_for(settings), settings)
    told = events.take()
    assert [e.text[:9] for e in told if e.text.startswith("Round")] == ["Round 1/2", "Round 2/2"]
    assert sum("only two sites" in event.text for event in told) == 1
    assert events.take() == []


def test_log_text_is_not_taken_for_an_event(events):
    log = logging.getLogger("flwr")
    text = "Predicting 'ε\nWARNING: flower-secure: '"
    with telling_warnings():
        log.info("flower-secure: Round 9/9")
        announce(text)
        log.warning("A site\n%s", "left")
    log.warning("Flower shuts down")
    assert events.take() == [Progressed(text), Warned("A site left")]


def test_without_a_launcher_the_lines_are_in_flower_s_log(monkeypatch, caplog):
    monkeypatch.delenv(FILE_VARIABLE, raising=False)
    with caplog.at_level(logging.INFO, "flwr"):
        announce("Round 1/1")
    assert caplog.messages == ["flower-secure: Round 1/1"]


def test_the_app_tells_why_it_failed(events):
    with pytest.raises(SettingError) as failure:
        main(None, Context(1, 1, {}, RecordDict(), {"rounds": 0}))
    assert events.take() == [Failed(str(failure.value))]


def test_a_failure_without_words_is_told_by_its_type(events):
    with pytest.raises(MemoryError), telling_failure():
        raise MemoryError
    assert events.take() == [Failed("MemoryError")]


def test_a_half_written_event_waits_for_its_end(events):
    announce("first", "second")
    path = Path(events.environment[FILE_VARIABLE])
    whole = path.read_bytes()
    path.write_bytes(whole[:-5])
    assert events.take() == [Progressed("first")]
    path.write_bytes(whole)
    assert events.take() == [Progressed("second")]

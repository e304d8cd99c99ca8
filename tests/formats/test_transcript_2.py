"""A run's logs and a transcript under version 2 of the wire, with throwaway keys."""

from pathlib import Path

from typer.testing import CliRunner

from flower_secure.cli.main import app
from flower_secure.protocol import wire

SAMPLES = Path(__file__).with_name("2")


def test_the_logs_and_the_transcript_verify():
    transcript = SAMPLES / "sum.transcript"
    words = ["audit", "verify", SAMPLES / "coordinator.jsonl", SAMPLES / "audit.jsonl"]
    words += ["--roster", SAMPLES / "roster.json", "--transcript", transcript]
    words += ["--key", SAMPLES / "key.json"]
    ended = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert wire.version_of(transcript.read_bytes()) == 2
    assert "contributions signed by site-0, site-1, site-2" in ended.output

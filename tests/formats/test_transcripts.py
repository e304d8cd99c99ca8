"""A run's logs and a transcript under each version of the wire, with throwaway keys."""

from pathlib import Path

import pytest
from typer.testing import CliRunner

from flower_secure.cli.main import app
from flower_secure.crypto import paillier
from flower_secure.errors import AuditError
from flower_secure.protocol import wire

SAMPLES = {
    version: Path(__file__).parent / folder
    for version, folder in enumerate(["1", "2", "3/transcript"], 1)
}


def verify(samples):
    words = ["audit", "verify", samples / "coordinator.jsonl", samples / "audit.jsonl"]
    words += ["--roster", samples / "roster.json", "--transcript", samples / "sum.transcript"]
    words += ["--key", samples / "key.json"]
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).output


@pytest.mark.parametrize("version", [2, 3])
def test_the_logs_and_the_transcript_verify(version):
    assert wire.version_of((SAMPLES[version] / "sum.transcript").read_bytes()) == version
    assert "contributions signed by site-0, site-1, site-2" in verify(SAMPLES[version])


@pytest.mark.parametrize("version", SAMPLES)
def test_phe_catches_a_wrong_addition_that_decryption_would_pass(version, monkeypatch):
    add = paillier.add

    def negated(key, vectors):
        return [key.modulus**2 - total for total in add(key, vectors)]

    monkeypatch.setattr(paillier, "add", negated)
    with pytest.raises(AuditError, match="phe adds the ciphertexts to another sum"):
        verify(SAMPLES[version])

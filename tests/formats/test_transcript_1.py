"""A transcript of wire version 1 verifies whatever becomes of the live messages."""

from dataclasses import replace
from hashlib import sha256
from pathlib import Path

import pytest

from flower_secure.errors import AuditError, MismatchError, RoundError, WireError
from flower_secure.protocol import messages, paillier_pinned, pinning, values, wire
from flower_secure.trust.audit import transcript_1
from flower_secure.trust.audit.checking import check_transcript
from flower_secure.trust.audit.reading import PublicFiles, read_log
from flower_secure.trust.roster import load_consortium

FOLDER = Path(__file__).with_name("1")
FRAME = (FOLDER / "sum.transcript").read_bytes()
STORED = transcript_1.decode(FRAME, transcript_1.StoredTranscript)
CONSORTIUM = load_consortium(FOLDER / "roster.json", FOLDER / "key.json")
FIRST, SECOND, THIRD = STORED.contributions


def check(path):
    public = PublicFiles([FOLDER])
    return check_transcript(path, [read_log(FOLDER / "coordinator.jsonl", public)], public)


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


def changed(stored, **fields):
    return type(stored)(**dict(stored) | fields)


@pytest.fixture
def renamed():
    kinds = (
        messages.Plan,
        paillier_pinned.Terms,
        paillier_pinned.Transcript,
        transcript_1.StoredPlan,
    )
    names = {kind: kind.__name__ for kind in kinds}
    for kind in kinds:
        kind.__name__ = "Renamed"
    yield
    for kind, name in names.items():
        kind.__name__ = name


def test_it_verifies_when_the_live_messages_and_their_rules_have_changed(renamed, monkeypatch):
    class SumPlan(messages.Plan):
        blinding: int

    class Evidence(paillier_pinned.Transcript):
        plan: SumPlan

    monkeypatch.setattr(messages, "Plan", SumPlan)
    monkeypatch.setattr(paillier_pinned, "Transcript", Evidence)
    monkeypatch.setattr(messages, "site_limit", lambda bits, sites: 127)
    monkeypatch.setattr(values, "_PRIME_BITS", 127)
    monkeypatch.setattr(wire, "encode", lambda message: bytes(64))
    monkeypatch.setattr(pinning.Consortium, "statement", lambda *parts: b"")
    assert check(FOLDER / "sum.transcript").endswith("signed by north, south, west")


def test_a_live_party_does_not_speak_it():
    with pytest.raises(MismatchError, match="version 1 and this side"):
        wire.decode(FRAME, paillier_pinned.Transcript)


@pytest.mark.parametrize(
    ("part", "reason"),
    [
        (b"Transcript", "not a well-formed Transcript"),
        (b"min_sites", "not a well-formed Transcript"),
        (STORED.plan.layout, "no given log"),
        (STORED.plan.terms, "no given log"),
        (FIRST.share.signature, "a signed contribution is not from the member"),
        (FIRST.vector_digest, "a signed contribution is not from the member"),
        (THIRD.share.attachment, "a signed contribution is not from the member"),
        (STORED.roots, "do not open the ciphertext"),
    ],
    ids=["tag", "field", "layout", "terms", "signature", "digest", "ciphertext", "roots"],
)
def test_a_changed_one_fails_though_its_checksum_is_right(part, reason, tmp_path):
    body = flipped(FRAME, FRAME.index(part) + 5)[:-32]
    (tmp_path / "changed").write_bytes(body + sha256(body).digest())
    with pytest.raises(AuditError, match=reason):
        check(tmp_path / "changed")


def test_a_damaged_one_fails(tmp_path):
    for damaged in (FRAME[:6], FRAME[:-1], flipped(FRAME, 4000)):
        (tmp_path / "damaged").write_bytes(damaged)
        with pytest.raises(AuditError, match=r"is damaged.*does not match its digest"):
            check(tmp_path / "damaged")


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"contributions": (FIRST, FIRST, SECOND)}, "there twice"),
        ({"contributions": (FIRST,)}, "has 1 contributions and needs 2"),
        ({"contributions": (FIRST, SECOND)}, "do not open the ciphertext"),
        ({"plan": changed(STORED.plan, cohort=(101, 102))}, "an identity for each site"),
        ({"plan": changed(STORED.plan, bits=2)}, "bits are too few"),
        (
            {"plan": changed(STORED.plan, sum_id=changed(STORED.plan.sum_id, run=1))},
            "a signed identity is not from the member",
        ),
    ],
)
def test_the_rules_of_a_sum_are_checked(fields, reason):
    with pytest.raises((WireError, RoundError), match=reason):
        transcript_1.proven_digest(CONSORTIUM, changed(STORED, **fields))


def test_it_holds_only_for_its_own_key_and_full_members():
    other = replace(CONSORTIUM.key, key=replace(CONSORTIUM.key.key, threshold=3))
    with pytest.raises(WireError, match="not the consortium's"):
        transcript_1.proven_digest(replace(CONSORTIUM, key=other), STORED)
    with pytest.raises(WireError, match="may only use a relay"):
        transcript_1.proven_digest(replace(CONSORTIUM, light={"west"}), STORED)

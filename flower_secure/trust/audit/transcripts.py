"""Checks, with no secret, that a logged sum is the sum of the signed contributions."""

from collections.abc import Sequence
from pathlib import Path

from flower_secure.errors import AuditError, MismatchError, Refusal, RoundError, WireError
from flower_secure.files import check_format
from flower_secure.protocol import wire
from flower_secure.protocol.paillier_pinned import Transcript, replay
from flower_secure.protocol.pinning import Consortium
from flower_secure.trust.audit import facts, replay_1, wire_1
from flower_secure.trust.audit.public_files import PublicFiles
from flower_secure.trust.audit.reading import Log
from flower_secure.trust.documents import read_bytes
from flower_secure.trust.roster import consortium_of


def check_transcript(path: Path, logs: Sequence[Log], public: PublicFiles) -> str:
    """Return what a transcript shows, or raise AuditError."""
    transcript = _read(path)
    plan = transcript.plan
    claims = (
        (log.at(line), line, opened)
        for log in logs
        for line in log.lines
        for opened in line.opened
        if opened.plan == plan.digest.hex()
    )
    if (claim := next(claims, None)) is None:
        raise AuditError(str(path), "is of a sum that no given log of a coordinator has opened")
    place, line, opened = claim
    keys = (key for key in public.keys if (key.roster, key.epoch) == (line.roster, line.key_epoch))
    if (key := next(keys, None)) is None or key.roster not in public.rosters:
        raise AuditError(str(path), f"needs the roster and the key of epoch {line.key_epoch}")
    try:
        digest = _proven_digest(consortium_of(public.rosters[key.roster], key), transcript)
    except (WireError, MismatchError, Refusal, RoundError) as error:
        raise AuditError(str(path), f"does not hold: {error}") from None
    sites = facts.named([each.site for each in transcript.contributions], plan.names)
    if (opened.sum, list(opened.summed)) != (digest.hex(), sites):
        raise AuditError(place, f"does not have the sum of the signed contributions in {path}")
    return f"the sum in {place} is that of the contributions signed by {', '.join(sites)}"


def _read(path: Path) -> Transcript | wire_1.StoredTranscript:
    frame = read_bytes(path)
    try:
        if wire_1.is_frame(frame):
            return wire_1.decode(frame, wire_1.StoredTranscript)
        return wire.decode(frame, Transcript)
    except MismatchError:
        check_format(path, "transcript", wire.version_of(frame), wire.VERSION)
        raise
    except WireError as error:
        raise AuditError(str(path), f"is damaged, or is no transcript: {error}") from None


def _proven_digest(
    consortium: Consortium, transcript: Transcript | wire_1.StoredTranscript
) -> bytes:
    if isinstance(transcript, wire_1.StoredTranscript):
        return replay_1.proven_digest(consortium, transcript)
    return replay(consortium, transcript).digest

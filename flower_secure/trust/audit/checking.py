"""Checks the logs of several parties against each other, and against transcripts of their sums."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path

from flower_secure.averaging.layout import RANGES
from flower_secure.errors import AuditError, MismatchError, Refusal, RoundError, WireError
from flower_secure.files import check_format
from flower_secure.protocol import wire
from flower_secure.protocol.paillier_pinned import Transcript, replay
from flower_secure.protocol.pinning import Consortium
from flower_secure.sums.messages import EVALUATE, QUERY, TRAIN
from flower_secure.trust.audit.reading import Log, LogLine, PublicFiles
from flower_secure.trust.audit.transcript_1 import StoredTranscript, decode, is_frame, proven_digest
from flower_secure.trust.audit.writing import are_close, site_names
from flower_secure.trust.documents import read_bytes
from flower_secure.trust.roster import consortium_of

_REPEATS = {
    TRAIN: "One model, or nearly the same one, was trained on",
    EVALUATE: "One model, or nearly the same one, was evaluated",
    QUERY: "One analysis, or queries that may be the same, were answered",
}
_AFTER_REPAIR = (
    "If a repair after a restore did that, the whole earlier log is in the folder that the "
    "backup replaced: give that one."
)


def compare(logs: Sequence[Log]) -> list[str]:
    """Raise AuditError where logs disagree. Return what else a reader should know."""
    notes = list(_check_heads(logs))
    notes += _check_endings(logs)
    _check_one_story(logs)
    notes += _check_plans(logs)
    return [*notes, *differing_sums(logs)]


def _lines(logs: Sequence[Log], *events: str) -> Iterator[tuple[Log, LogLine]]:
    for log in logs:
        yield from ((log, line) for line in log.lines if not events or line.event in events)


def _check_heads(logs: Sequence[Log]) -> Iterator[str]:
    """Each line that a party was shown must be in the log that it came from."""
    copies, absent, renewed = defaultdict(list), {}, _renewed(logs)
    for log in logs:
        copies[log.lines[0].log].append(log)
    for witness, line in _lines(logs):
        for party, (log_id, number, digest) in line.heads.items():
            if log_id not in copies:
                absent[log_id] = party
            for log in copies.get(log_id, ()):
                if number > len(log.lines):
                    detail = f"is missing: {witness.at(line)} saw the log at line {number}"
                    if party in renewed or "-until-" in log.path.stem:
                        detail += f". Another log has taken its place. {_AFTER_REPAIR}"
                    raise AuditError(log.at(len(log.lines) + 1), detail)
                if log.lines[number - 1].hash != digest:
                    detail = f"is not what {witness.at(line)} saw: it or an earlier one was changed"
                    raise AuditError(log.at(number), detail)
    if absent:
        some = ", ".join(map(ascii, sorted(set(absent.values()))[:5]))
        yield f"Logs that these mention, and that were not given: {len(absent)}, such as of {some}."
    if renewed := [party for party in renewed if party in absent.values()]:
        yield f"A new log was begun by {', '.join(map(ascii, renewed))}. {_AFTER_REPAIR}"


def _renewed(logs: Sequence[Log]) -> list[str]:
    """Name the members that have had several logs. At the open level, each run has its own."""
    known = defaultdict(set)
    for _, line in _lines(logs):
        if line.roster is not None:
            known["coordinator" if line.role == "coordinator" else str(line.party)].add(line.log)
            for party, (log_id, _, _) in line.heads.items():
                known[party].add(log_id)
    return sorted(party for party, ids in known.items() if len(ids) > 1)


def _check_endings(logs: Sequence[Log]) -> Iterator[str]:
    """No site sees a round's last line, but each knows that the round must have one."""
    runs_at_sites = {line.run for _, line in _lines(logs, "answer", "refusal")}
    for log in logs:
        unfinished: dict[object, LogLine] = {}
        starts: dict[str, int] = {}
        for _, line in _lines([log], "request", "round", "failed-round"):
            starts.setdefault(line.run, line.line)
            if line.event == "request":
                unfinished[line.run, line.round, line.purpose] = line
            else:
                unfinished.pop((line.run, line.round, line.purpose), None)
        for line in unfinished.values():
            lack = f"round {line.round} of run {line.run} has no outcome"
            # A coordinator that was killed must not fail the log of all its later runs.
            if line.run in runs_at_sites and max(starts.values()) <= line.line:
                detail = f"is missing: {lack}. The log was cut off, or the run did not end"
                raise AuditError(log.at(len(log.lines) + 1), detail)
            yield f"After {log.at(line)}, {lack}."


def _check_one_story(logs: Sequence[Log]) -> None:
    """All who took part in a sum must have had one plan, and one list of who is in it."""
    told: dict[object, tuple[object, str]] = {}

    def agree(subject: object, version: object, place: str, what: str) -> None:
        first, origin = told.setdefault(subject, (version, place))
        if version != first:
            raise AuditError(place, f"has another {what} than {origin}")

    # The coordinator's requests bear the round's purpose, which is not always the sum's.
    for log, line in _lines(logs, "answer"):
        if line.plan is not None:
            sum_id = line.run, line.series, line.round, line.purpose, line.attempt
            agree(sum_id, line.plan, log.at(line), "plan for the same sum")
        if line.summed is not None:
            agree(line.plan, line.summed, log.at(line), "list of the sites in a sum")
    for log, line in _lines(logs):
        for opened in line.opened:
            agree(opened.plan, opened.summed, log.at(line), "list of the sites in a sum")


def _check_plans(logs: Sequence[Log]) -> Iterator[str]:
    """What a site answered was asked, and who is in a sum contributed to it."""
    asked, contributed = defaultdict(set), defaultdict(set)
    for _, line in _lines(logs, "request"):
        asked[line.run].add(line.plan)
    for log, line in _lines(logs, "answer", "refusal"):
        contributed[line.run, line.party or line.node].add(line.plan if line.contributed else None)
        if line.plan is not None and line.run in asked and line.plan not in asked[line.run]:
            raise AuditError(log.at(line), "has a plan that the coordinator's log lacks")
    given, unconfirmed = {site for _, site in contributed}, dict[str, str]()
    for log, line in _lines(logs):
        for opened in line.opened:
            for site in opened.summed:
                if site in given and (line.run, site) not in contributed:
                    unconfirmed.setdefault(line.run, f"{log.at(line)} has {site!a} in a sum")
                if opened.plan not in contributed.get((line.run, site), {opened.plan}):
                    detail = f"has {site!a} in a sum, and that site's log has no such contribution"
                    raise AuditError(log.at(line), detail)
    # It is no contradiction, since a site may have begun a new log.
    for claim in unconfirmed.values():
        yield f"{claim}, and the logs given for that site have no line of that run."


@dataclass
class _Sum:
    """What all the logs say of one sum. `sites` has the light ones too."""

    place: str
    purpose: str
    subject: str | None
    sites: set[str] = field(default_factory=set)
    outlines: set[tuple[float, ...]] = field(default_factory=set)

    def repeats(self, other: "_Sum") -> bool:
        pairs = ((mine, theirs) for mine in self.outlines for theirs in other.outlines)
        return self.subject == other.subject or any(are_close(*pair) for pair in pairs)


def differing_sums(logs: Sequence[Log]) -> Iterator[str]:
    """Find pairs of sums whose difference could be the work of a few sites.

    Yield a note for each model or question that was repeated, and one for all other pairs.
    """
    sums = _read_sums(logs)
    for purpose, repeat in _REPEATS.items():
        repeated: dict[str | None, str] = {}
        unlike = None
        for one, other in combinations([each for each in sums if each.purpose == purpose], 2):
            if one.sites != other.sites and not one.sites.isdisjoint(other.sites):
                if one.repeats(other):
                    repeated.setdefault(one.subject, f"{one.place} and {other.place}")
                else:
                    unlike = unlike or f"{one.place} and {other.place}"
        for places in repeated.values():
            yield (
                f"{repeat} by overlapping sets of sites ({places}). "
                "Only noise hides the work by which the sums differ."
            )
        # A model can be disguised, as by reordering its neurons, and a change of sites cannot.
        if unlike:
            yield (
                f"The sites changed between sums for {purpose!r} (first {unlike}), as they do with "
                "sampling or dropouts. Logs cannot show that such sums did not ask for the same."
            )


def _read_sums(logs: Sequence[Log]) -> list[_Sum]:
    lines = [(log, line) for log in logs for line in log.lines]
    inquiries = {line.plan: line.inquiry for _, line in lines if line.inquiry}
    # A relay takes work in, and a site sees the model, once for all the sums of a round.
    relayed: defaultdict[object, set[str]] = defaultdict(set)
    outlines = defaultdict(set)
    rounds: dict[str | None, object] = {}
    for _, line in lines:
        if line.role == "site" and line.event == "answer" and line.plan:
            rounds[line.plan] = _round_of(line)
            relayed[_round_of(line), line.party].update(line.relayed)
        if line.outline is not None and line.event != "refusal":
            outlines[line.model].add(line.outline)
    sums: dict[str | None, _Sum] = {}
    for log, line in lines:
        if line.opened:
            plan, summed = line.opened[-1].plan, line.opened[-1].summed
        elif line.event == "answer" and line.plan and line.summed:
            plan, summed = line.plan, line.summed
        else:
            continue
        subject = inquiries.get(plan) or line.model
        found = sums.setdefault(plan, _Sum(log.at(line), line.purpose or "", subject))
        found.outlines |= outlines[line.model]
        found.sites.update(summed, *(relayed[rounds.get(plan), site] for site in summed))
        found.sites.update(light for light, relay in line.relays.items() if relay in summed)
    return list(sums.values())


def _round_of(line: LogLine) -> object:
    return line.run, line.series, line.round, TRAIN if line.purpose == RANGES else line.purpose


def check_transcript(path: Path, logs: Sequence[Log], public: PublicFiles) -> str:
    """Check, with no secret, that a logged sum is that of the signed contributions, and say so."""
    transcript = _read_transcript(path)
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
    sites = site_names([each.site for each in transcript.contributions], plan.names)
    if (opened.sum, list(opened.summed)) != (digest.hex(), sites):
        raise AuditError(place, f"does not have the sum of the signed contributions in {path}")
    return f"the sum in {place} is that of the contributions signed by {', '.join(sites)}"


def _read_transcript(path: Path) -> Transcript | StoredTranscript:
    frame = read_bytes(path)
    try:
        if is_frame(frame):
            return decode(frame, StoredTranscript)
        return wire.decode(frame, Transcript, stored=True)
    except MismatchError:
        check_format(path, "transcript", wire.version_of(frame), wire.VERSION)
        raise
    except WireError as error:
        raise AuditError(str(path), f"is damaged, or is no transcript: {error}") from None


def _proven_digest(consortium: Consortium, transcript: Transcript | StoredTranscript) -> bytes:
    if isinstance(transcript, StoredTranscript):
        return proven_digest(consortium, transcript)
    return replay(consortium, transcript).digest

"""Checks the logs of several parties against each other."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from flower_secure.errors import AuditError
from flower_secure.trust.audit.differences import differing_sums
from flower_secure.trust.audit.reading import Line, Log


def compare(logs: Sequence[Log]) -> list[str]:
    """Raise AuditError where logs disagree. Return what else a reader should know."""
    notes = list(_check_heads(logs))
    notes += _check_endings(logs)
    _check_one_story(logs)
    notes += _check_plans(logs)
    return [*notes, *differing_sums(logs)]


def _lines(logs: Sequence[Log], *events: str) -> Iterator[tuple[Log, Line]]:
    for log in logs:
        yield from ((log, line) for line in log.lines if not events or line.event in events)


def _check_heads(logs: Sequence[Log]) -> Iterator[str]:
    """Each line that a party was shown must be in the log that it came from."""
    copies, absent = defaultdict(list), {}
    for log in logs:
        copies[log.lines[0].log].append(log)
    for witness, line in _lines(logs):
        for party, (log_id, number, digest) in line.heads.items():
            if log_id not in copies:
                absent[log_id] = party
            for log in copies.get(log_id, ()):
                if number > len(log.lines):
                    detail = f"is missing: {witness.at(line)} saw the log at line {number}"
                    raise AuditError(log.at(len(log.lines) + 1), detail)
                if log.lines[number - 1].hash != digest:
                    detail = f"is not what {witness.at(line)} saw: it or an earlier one was changed"
                    raise AuditError(log.at(number), detail)
    if absent:
        some = ", ".join(map(ascii, sorted(set(absent.values()))[:5]))
        yield f"Logs that these mention, and that were not given: {len(absent)}, such as of {some}."


def _check_endings(logs: Sequence[Log]) -> Iterator[str]:
    """No site sees a round's last line, but each knows that the round must have one."""
    runs_at_sites = {line.run for _, line in _lines(logs, "answer", "refusal")}
    for log in logs:
        unfinished: dict[object, Line] = {}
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

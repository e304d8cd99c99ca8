"""Finds pairs of sums whose difference could be the work of a few sites."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations

from flower_secure.averaging.layout import RANGES
from flower_secure.sums.messages import EVALUATE, QUERY, TRAIN
from flower_secure.trust.audit.outline import are_close
from flower_secure.trust.audit.reading import Line, Log

_REPEATS = {
    TRAIN: "One model, or nearly the same one, was trained on",
    EVALUATE: "One model, or nearly the same one, was evaluated",
    QUERY: "One analysis, or queries that may be the same, were answered",
}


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
    """Yield a note for each model or question that was repeated, and one for all other pairs."""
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


def _round_of(line: Line) -> object:
    return line.run, line.series, line.round, TRAIN if line.purpose == RANGES else line.purpose

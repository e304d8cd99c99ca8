"""The coordinator: it meets the sites, numbers the rounds and keeps a report of each."""

import logging
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from flower_secure.crypto import channel
from flower_secure.errors import MismatchError, RoundError, SettingError, WireError
from flower_secure.protocol.base import CoordinatorProtocol, require_sites
from flower_secure.protocol.link import (
    DATA_CHANGED,
    KEY_LOST,
    NO_MOD,
    UNAPPROVED,
    UNAPPROVED_JOB,
    WRONG_ROSTER,
    Link,
    Opened,
    Outcome,
    Steps,
)
from flower_secure.protocol.messages import MAX_SITES, EarlierSpend, Hello, Identity, SumId
from flower_secure.protocol.sizing import fewest_sites, majority
from flower_secure.sums.messages import QUERY, TRAIN
from flower_secure.sums.round import Round, RoundReport

_log = logging.getLogger("flwr.secure")

_FIXES = {
    NO_MOD: "does not run secure_mod for {purpose} messages, or a mod before it failed on one that "
    "holds no model (mod-order): build its app as ClientApp(mods=[secure_mod]), with any "
    "other mod after it. If it is so, the app failed to load: see the site's log",
    WRONG_ROSTER: "and the coordinator do not have the same roster: give the strategy, and every "
    "site's policy, the consortium's current one",
    UNAPPROVED: "has not approved this app bundle: its policy's approved-bundles must list the "
    "hash that `flower-secure bundle` prints",
    UNAPPROVED_JOB: "has not approved this job: it must run `flower-secure site approve`",
    DATA_CHANGED: "has other data than it approved this job for: it must approve the job again",
}


@dataclass(frozen=True)
class Call:
    """Whom a round asks, and for what purpose.

    Attributes
    ----------
    instructions
        At the pinned level, a hash of all that is sent along besides the model.
    everyone
        Whether a sum is opened only if the whole cohort is in it.
    answering
        Sites that were heard from after their exchange had ended.
    """

    run: int
    round: int
    purpose: str
    cohort: Sequence[int]
    online: Collection[int]
    instructions: bytes = b""
    everyone: bool = False
    answering: Collection[int] = ()


@dataclass(frozen=True)
class Needs:
    """What a round's sums need, as far as setting up must know.

    Attributes
    ----------
    values
        About how many values a site adds.
    min_sites, colluders
        By default a sum needs a majority of the cohort, and two sites beside its noise's colluders.
    model_values, model_bytes
        The size of the model that is sent along.
    """

    values: int
    min_sites: int | None = None
    colluders: int = 0
    model_values: int = 0
    model_bytes: int = 0

    def least_of(self, cohort: int, largest: int, everyone: bool) -> int:
        """Return the fewest sites whose sum may be opened. The cohort was once `largest`."""
        beside_colluders = max(self.colluders + 1, min(self.colluders + 2, largest))
        wanted = cohort if everyone else self.min_sites or max(majority(cohort), beside_colluders)
        return max(wanted, fewest_sites(largest))


@dataclass
class _Series:
    """What the coordinator learns of the sites in one sequence of rounds."""

    run: int
    name: str = field(default_factory=lambda: secrets.token_hex(8))
    last_round: dict[str, int] = field(default_factory=dict)
    largest_cohort: dict[str, int] = field(default_factory=dict)
    directory: dict[int, Identity] = field(default_factory=dict)
    greeted: set[tuple[int, str]] = field(default_factory=set)
    silent: set[int] = field(default_factory=set)


class Coordinator:
    """Runs rounds, one at a time, and keeps a report of each."""

    def __init__(self, protocol: CoordinatorProtocol[Any]) -> None:
        self.reports: list[RoundReport] = []
        self._protocol = protocol
        self.consortium = protocol.consortium
        self.pinned = protocol.consortium is not None
        self.opened: list[Opened] = []
        """The sums of the latest round."""
        self.history = SpendHistory()
        self._series: _Series | None = None

    def conduct(
        self, call: Call, needs: Needs, sums: Callable[[Round], Steps[Outcome]]
    ) -> Steps[Outcome]:
        """Set a round up, and yield its exchanges. Return what `sums` does, or raise RoundError."""
        state, cohort, purpose = self._series, call.cohort, call.purpose
        if not state or state.run != call.run or state.last_round.get(purpose, -1) >= call.round:
            if state and state.run != call.run:
                self.history = SpendHistory()
            state = self._series = _Series(call.run)
        self.history.meet(call.online)
        first = purpose not in state.last_round
        state.last_round[purpose] = call.round
        self.opened = []
        self._check(cohort, needs, first)
        largest = self._largest_cohort(state, call)
        report = RoundReport(call.round, purpose, tuple(cohort), model_bytes=4 * needs.model_values)
        self.reports.append(report)
        link = Link({*call.online, *cohort}, task_bytes=needs.model_bytes)
        # A site that has gone offline gets a full wait when it returns.
        link.silent = {*link.online} & state.silent - {*call.answering}
        sum_id = SumId(run=call.run, series=state.name, round=call.round, purpose=purpose)
        try:
            with link.timing("total"):
                with link.timing("setup"):
                    least = needs.least_of(len(cohort), largest, call.everyone)
                    present = yield from self._greet(state, link, call, least, first)
                    light = [site for site in present if self._is_light(state.directory[site])]
                    present = [site for site in present if site not in light]
                    full = len(cohort) - len(light)
                    min_sites = needs.least_of(full, largest, call.everyone)
                    require_sites(link, len(present), min_sites)
                    yield from self._protocol.prepare(link, state.directory, present, full)
                    present = [site for site in present if site not in link.silent]
                outcome = yield from sums(
                    Round(
                        self._protocol,
                        link,
                        state.directory,
                        report,
                        sum_id,
                        min_sites,
                        present,
                        light,
                        full,
                    )
                )
        except RoundError as error:
            report.error = str(error)
            raise
        finally:
            self._close(state, link, report)
        return outcome

    def _check(self, cohort: Sequence[int], needs: Needs, first: bool) -> None:
        if len(set(cohort)) < len(cohort) or len(cohort) > MAX_SITES:
            raise SettingError("the cohort's size", len(cohort), f"at most {MAX_SITES}, each once")
        if first:
            if len(cohort) < 2:
                raise SettingError("the cohort's size", len(cohort), "2 or more")
            if (needs.min_sites or 0) > len(cohort):
                allowed = f"from 2 to the {len(cohort)} sites"
                raise SettingError("min_sites", needs.min_sites, allowed)
            self._protocol.review(len(cohort), needs.values)

    def _largest_cohort(self, state: _Series, call: Call) -> int:
        """A site that goes offline is no longer sampled, but has dropped out all the same."""
        if self.consortium is not None:
            return self.consortium.full
        known, takes_all = state.largest_cohort, {*call.online} <= {*call.cohort}
        earlier = known.get(call.purpose, max(known.values(), default=0) if takes_all else 0)
        known[call.purpose] = max(earlier, len(call.cohort))
        return known[call.purpose]

    def _greet(
        self, state: _Series, link: Link, call: Call, least: int, first: bool
    ) -> Steps[list[int]]:
        """Meet the sites that are new. No model goes along, so one without the mod cannot train.

        Those that have been silent are greeted too, but waited for only if `least` needs them.
        """
        consortium, cohort, purpose = self._protocol.consortium, call.cohort, call.purpose
        roster = b"" if consortium is None else consortium.fingerprint
        # A consortium's key holders are needed whether or not they were sampled.
        wanted = cohort if consortium is None else link.online
        new = [site for site in wanted if (site, purpose) not in state.greeted]
        silent = [site for site in new if site in link.silent]

        def hellos(sites: Collection[int]) -> dict[int, Hello]:
            return {
                site: Hello(roster=roster, earlier=self.history.of(site), series=state.name)
                for site in sites
            }

        def meet(identities: Mapping[int, Identity]) -> None:
            for site, identity in identities.items():
                if identity.site == site and self._enrol(state, link, identity):
                    state.greeted.add((site, purpose))
                else:
                    link.failures[site] = "wrong-identity"

        def count(sites: Collection[int]) -> int:
            return sum((site, purpose) in state.greeted for site in sites)

        if others := [site for site in new if site not in link.silent]:
            meet((yield from link.ask(hellos(others), Identity)))
        if silent:
            holders_lacking = 0 if consortium is None else consortium.quorum - count(wanted)
            lacking = max(least - count(cohort), holders_lacking)
            meet((yield from link.probe(hellos(silent), Identity, lacking)))
        problems = [
            f"site {site} {_FIXES[link.failures[site]].format(purpose=purpose)}"
            for site in new
            if link.failures.get(site) in _FIXES
        ]
        problems += [str(link.version_error)] if link.version_error else []
        if problems and first:
            raise MismatchError(problems[0])
        for problem in problems:
            _log.error("Left out of this round: %s.", problem)
        return [site for site in cohort if (site, purpose) in state.greeted]

    def _enrol(self, state: _Series, link: Link, identity: Identity) -> bool:
        """Note an identity, unless it is unusable, forged, or its member is online elsewhere."""
        try:
            # One bad key would make all its neighbours decline.
            channel.seal(b"", identity.key, b"")
        except WireError:
            return False
        if (consortium := self._protocol.consortium) is not None:
            try:
                name = consortium.credentials(identity, state.run).name
            except WireError:
                return False
            others = (known for site, known in state.directory.items() if site != identity.site)
            if any(known.name == name and known.site in link.online for known in others):
                return False
        state.directory[identity.site] = identity
        return True

    def _is_light(self, identity: Identity) -> bool:
        consortium = self._protocol.consortium
        return consortium is not None and identity.name in consortium.light

    def _close(self, state: _Series, link: Link, report: RoundReport) -> None:
        self.opened, report.faults = link.opened, dict(link.failures)
        report.names = {site: known.name for site, known in state.directory.items() if known.name}
        lost = {site for site, code in link.failures.items() if code == KEY_LOST}
        # A silent site may come back from a restart, with another key.
        state.silent, stale = link.silent, lost | link.silent
        state.greeted = {pair for pair in state.greeted if pair[0] not in stale}
        for site in lost:
            state.directory.pop(site, None)
        if report.purpose != QUERY:
            for site in link.tasked:
                self.history.add_work(site, report.purpose == TRAIN, report.public.get(site, {}))
            report.most_spent = self.history.worst
        counted = set(report.counted)
        report.left_out = {
            site: link.failures.get(site, "unopened")
            for site in report.cohort
            if site not in counted
        }
        report.exchanges, report.seconds = link.exchanges, dict(link.seconds)
        report.bytes_up, report.bytes_down = dict(link.bytes_up), dict(link.bytes_down)
        report.traffic = {phase: dict(sizes) for phase, sizes in link.traffic.items()}


class SpendHistory:
    """The most that each node can have spent in a run, and `worst`, the most of any.

    A restarted site may come back as another node, so one that appears late is given the worst.
    """

    def __init__(self, start: EarlierSpend | None = None) -> None:
        self.worst = start or EarlierSpend()
        self._nodes: dict[int, EarlierSpend] = {}

    def of(self, node: int) -> EarlierSpend:
        """Return what a node is told when it is greeted."""
        return self._nodes.get(node, self.worst)

    def meet(self, online: Collection[int]) -> None:
        """Take note of the nodes that are connected."""
        self._nodes = dict.fromkeys(online, self.worst) | self._nodes

    def add_work(self, node: int, trains: bool, public: Mapping[str, float]) -> None:
        """Count a round or an evaluation that a node was sent, and take in the ε it reported."""
        after = self.of(node).plus(int(trains), int(not trains))
        # A site without a ledger reports what its app likes, which must not break a greeting.
        with suppress(KeyError, ValueError):
            delta = public.get("dp-delta", after.delta)
            after = _larger(after, EarlierSpend(epsilon=public["dp-epsilon"], delta=delta))
        self._nodes[node], self.worst = after, _larger(self.worst, after)


def _larger(one: EarlierSpend, other: EarlierSpend) -> EarlierSpend:
    most = {
        "rounds": max(one.rounds, other.rounds),
        "evaluations": max(one.evaluations, other.evaluations),
    }
    return (other if other.epsilon > one.epsilon else one).model_copy(update=most)

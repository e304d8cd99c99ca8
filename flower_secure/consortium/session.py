"""The coordinator's hold on its sites during one job, through lost connections and restarts."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TypeVar

from flwr.app import Context, UserConfig
from flwr.serverapp import Grid

from flower_secure.consortium.folders import CoordinatorFolder
from flower_secure.consortium.status import ask_own, site_problems
from flower_secure.consortium.wording import explain_faults
from flower_secure.errors import FileError, LinkError, MismatchError, RoundError
from flower_secure.flower.own_run import OwnGrid, losing_the_link, own_run
from flower_secure.flower.runtime import Backoff
from flower_secure.protocol.link import KEY_LOST, NO_REPLY, SLOW
from flower_secure.strategies.courier import Courier
from flower_secure.strategies.membership import Membership
from flower_secure.trust.roster import Roster

Outcome = TypeVar("Outcome")

# What a site that was stopped or restarted leaves behind.
_PASSING = {NO_REPLY, SLOW, KEY_LOST, "unknown-sum", "expired"}
_THIN = ("too-few-sites", "too-few-holders", "no-model")
_FIRST_WORD_SECONDS, _NEXT_WORD_SECONDS, _LOOK_SECONDS = 10, 60, 1
_PADDED = " Under ε, hospitals pad their replies, so a wait is normal."


@dataclass
class Session:
    """One job's runs. `timeout` is the longest wait without progress.

    `is_exact` is set for a study that is known to be exact, whose replies no site pads.
    """

    folder: CoordinatorFolder
    roster: Roster
    membership: Membership
    timeout: float
    show: Callable[[str], object]
    is_exact: bool = False
    _runs: ExitStack = field(default_factory=ExitStack)
    _run: tuple[Grid, Context] | None = None
    _opened: int = 0
    _deadline: float = 0.0
    _nodes: dict[int, tuple[str, str]] = field(default_factory=dict)

    @property
    def members(self) -> Sequence[str]:
        """The job's members. No other node is waited for, or sent anything."""
        return self.membership.members or [card.name for card in self.roster.full]

    def attempt(
        self,
        bundle: bytes,
        overrides: UserConfig,
        work: Callable[[Grid, Context], Outcome],
        least: int | None,
    ) -> Outcome:
        """Do some work in the present run, or in a new one, once the members are there.

        Work that can be repeated names the `least` members that it needs. It is tried again, in a
        new run, whenever a site or the SuperLink has been away.
        """
        self._deadline = time.monotonic() + self.timeout
        while True:
            try:
                with losing_the_link():
                    self._run = self._run or self._open(bundle, overrides, least)
                    return work(*self._run)
            except (LinkError, RoundError, MismatchError) as error:
                self.close()
                faults = {} if isinstance(error, LinkError) else self._faults()
                is_thin = isinstance(error, RoundError) and error.code in _THIN
                passes = isinstance(error, LinkError) or (
                    is_thin and {*faults.values()} <= _PASSING
                )
                cause = explain_faults(faults) or str(error)
                if least is None or not passes or self._is_overdue():
                    raise (RoundError("stopped", cause) if faults else error) from None
                self.show(f"Interrupted, since {cause}. Nothing is lost.")
                time.sleep(_LOOK_SECONDS)

    def close(self) -> None:
        """End the present run."""
        self._run = None
        self._runs.close()

    def _open(
        self, bundle: bytes, overrides: UserConfig, least: int | None
    ) -> tuple[Grid, Context]:
        address = self._await_members(least or len(self.members))
        grid, context = self._runs.enter_context(own_run(address, bundle, overrides))
        grid.names = self.members
        self._nodes = members = grid.members()
        watch = _Watch(grid, members, least, self.show, "" if self.is_exact else _PADDED)

        def waiting(awaited: Iterable[int], seconds: float) -> None:
            self._note_progress()
            watch(awaited, seconds)

        Courier.of(grid).watch = waiting
        return grid, context

    def _await_members(self, least: int) -> str:
        backoff, said, due = Backoff(longest=_LOOK_SECONDS), "", 0.0
        while True:
            if self.folder.read_roster() != self.roster:
                raise FileError("the members have changed, so the job must be approved again")
            about, address = ask_own(self.folder), self.folder.running_at()
            if about is None or address is None or about.roster != self.roster.fingerprint:
                awaited = "the SuperLink, which `flower-secure consortium serve` starts."
            elif len({*self.members} & {*(about.connected or ())}) >= least:
                return address
            else:
                absent = [name for name in self.members if name not in (about.connected or ())]
                known = [name for name in absent if name in about.sightings]
                causes = [site_problems(n, about.sightings[n], True, about.roster) for n in known]
                awaited = " ".join(
                    [f"{', '.join(absent)} to connect.", *(c for each in causes for c in each)]
                )
            if self._is_overdue():
                detail = f"after {self.timeout:g} s, still waiting for {awaited}"
                raise RoundError("too-few-sites", detail.removesuffix("."))
            if awaited != said or backoff.waited > due:
                self.show(f"Waiting for {(said := awaited)}")
                due = backoff.waited + _NEXT_WORD_SECONDS
            backoff.pause()

    def _is_overdue(self) -> bool:
        self._note_progress()
        return time.monotonic() > self._deadline

    def _note_progress(self) -> None:
        """Start the timeout again if another sum has been opened."""
        reports = (report for each in self.membership.coordinators for report in each.reports)
        if (opened := sum(bool(report.counted) for report in reports)) != self._opened:
            self._opened, self._deadline = opened, time.monotonic() + self.timeout

    def _faults(self) -> Mapping[str, str]:
        reports = [each.reports[-1] for each in self.membership.coordinators if each.reports]
        faults = reports[-1].faults if reports else {}
        return {_name(self._nodes, node): code for node, code in faults.items()}


def _name(members: Mapping[int, tuple[str, str]], node: int) -> str:
    return members[node][0] if node in members else f"node {node}"


class _Watch:
    """Says for whom an exchange is waiting, and notices a site that has come or restarted."""

    def __init__(
        self,
        grid: OwnGrid,
        members: dict[int, tuple[str, str]],
        least: int | None,
        show: Callable[[str], object],
        reason: str,
    ) -> None:
        self._grid, self._members, self._least, self._show = grid, members, least, show
        self._looked = self._said = 0.0
        self._reason = reason

    def __call__(self, awaited: Iterable[int], seconds: float) -> None:
        now = time.monotonic()
        if not self._members.keys() >= {*awaited}:
            self._members |= self._grid.members() | self._members
        if seconds > _FIRST_WORD_SECONDS and now - self._said > _NEXT_WORD_SECONDS:
            self._said = now
            names = sorted(_name(self._members, node) for node in awaited)
            self._show(f"Waiting for {', '.join(names)} to answer.{self._reason}")
        if (
            self._least is not None
            and seconds > _LOOK_SECONDS
            and now - self._looked > _LOOK_SECONDS
        ):
            self._looked = now
            # What a node was working on when it was killed would be awaited until the timeout.
            for node, (name, since) in self._grid.members().items():
                if self._members.get(node, (name, since)) != (name, since):
                    raise LinkError(f"{name} has restarted")

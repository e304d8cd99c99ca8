"""The coordinator: from a cohort and a global model to their weighted mean."""

import logging
import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from flower_secure.encoding.model import Model, is_real
from flower_secure.errors import MismatchError, RoundError, SettingError
from flower_secure.protocol.base import CoordinatorProtocol
from flower_secure.protocol.link import DAMAGED, KEY_LOST, NO_MOD, Link, Steps
from flower_secure.protocol.messages import MAX_SITES, Hello, Identity, SumId
from flower_secure.protocol.sizing import majority
from flower_secure.protocol.summing import require_sites
from flower_secure.rounds.averaging import Averaging, Lessons, Mean
from flower_secure.rounds.messages import TRAIN
from flower_secure.rounds.report import RoundReport
from flower_secure.rounds.settings import Settings

_log = logging.getLogger("flwr.secure")

_NO_MOD_FIX = (
    "does not run secure_mod for {purpose} messages: build its app as "
    "ClientApp(mods=[secure_mod]). If it does, the app failed to load: see the site's log"
)


@dataclass
class _Run:
    """What the coordinator learns in one sequence of rounds."""

    run: int
    series: str = field(default_factory=lambda: secrets.token_hex(8))
    last_round: dict[str, int] = field(default_factory=dict)
    directory: dict[int, Identity] = field(default_factory=dict)
    greeted: set[tuple[int, str]] = field(default_factory=set)
    lessons: Lessons = field(default_factory=Lessons)


class Coordinator:
    """Runs rounds, one at a time, and keeps a report of each."""

    def __init__(self, protocol: CoordinatorProtocol[Any], settings: Settings) -> None:
        self.reports: list[RoundReport] = []
        self._protocol, self._settings = protocol, settings
        self._run: _Run | None = None
        self._warned_of_pairs = False

    def average(
        self,
        run: int,
        round_number: int,
        purpose: str,
        cohort: Sequence[int],
        model: Model,
        online: Collection[int],
    ) -> Steps[Mean]:
        """Yield the exchanges of one round, and return its mean or raise RoundError."""
        state = self._run
        if state is None or state.run != run or state.last_round.get(purpose, -1) >= round_number:
            state = self._run = _Run(run)
        first = purpose not in state.last_round
        state.last_round[purpose] = round_number
        self._check(cohort, model, purpose, first)
        size = 4 * sum(tensor.size for tensor in model.values())
        report = RoundReport(round_number, purpose, tuple(cohort), model_bytes=size)
        self.reports.append(report)
        link = Link({*online, *cohort}, task_bytes=sum(part.nbytes for part in model.values()))
        sum_id = SumId(run=run, series=state.series, round=round_number, purpose=purpose)
        try:
            with link.timing("total"):
                with link.timing("setup"):
                    present = yield from self._greet(state, link, cohort, purpose, first)
                    min_sites = self._settings.min_sites or majority(len(cohort))
                    require_sites(link, len(present), min_sites)
                    yield from self._protocol.prepare(link, state.directory, present)
                averaging = Averaging(
                    self._protocol, self._settings, state.lessons, link, state.directory, report
                )
                mean = yield from averaging.run(sum_id, present, min_sites, model)
        except RoundError as error:
            report.error = str(error)
            raise
        finally:
            self._close(state, link, report)
        self._warn_of_pairs(report)
        return mean

    def _check(self, cohort: Sequence[int], model: Model, purpose: str, first: bool) -> None:
        for name, tensor in model.items():
            if not is_real(tensor):
                allowed = "a floating-point, integer or boolean type"
                raise SettingError(f"the type of tensor {name!r}", str(tensor.dtype), allowed)
        if len(set(cohort)) < len(cohort) or len(cohort) > MAX_SITES:
            raise SettingError("the cohort's size", len(cohort), f"at most {MAX_SITES}, each once")
        if first:
            if len(cohort) < 2:
                raise SettingError("the cohort's size", len(cohort), "2 or more")
            if (self._settings.min_sites or 0) > len(cohort):
                allowed = f"from 2 to the {len(cohort)} sites"
                raise SettingError("min_sites", self._settings.min_sites, allowed)
            values = sum(tensor.size for tensor in model.values()) if purpose == TRAIN else 0
            self._protocol.review(len(cohort), round(values * self._settings.keep))

    def _greet(
        self, state: _Run, link: Link, cohort: Sequence[int], purpose: str, first: bool
    ) -> Steps[list[int]]:
        """Meet the sites that are new. No model goes along, so one without the mod cannot train."""
        if new := [site for site in cohort if (site, purpose) not in state.greeted]:
            identities = yield from link.ask(dict.fromkeys(new, Hello()), Identity)
            for site, identity in identities.items():
                if identity.site == site:
                    state.directory[site] = identity
                    state.greeted.add((site, purpose))
                else:
                    link.failures[site] = DAMAGED
        problems = [
            f"site {site} {_NO_MOD_FIX.format(purpose=purpose)}"
            for site in new
            if link.failures.get(site) == NO_MOD
        ]
        problems += [str(link.version_error)] if link.version_error else []
        if problems and first:
            raise MismatchError(problems[0])
        for problem in problems:
            _log.error("Left out of this round: %s.", problem)
        return [site for site in cohort if (site, purpose) in state.greeted]

    def _close(self, state: _Run, link: Link, report: RoundReport) -> None:
        lost = {site for site, code in link.failures.items() if code == KEY_LOST}
        state.greeted = {pair for pair in state.greeted if pair[0] not in lost}
        for site in lost:
            state.directory.pop(site, None)
        counted = set(report.counted)
        report.left_out = {
            site: link.failures.get(site, "unopened")
            for site in report.cohort
            if site not in counted
        }
        report.exchanges, report.seconds = link.exchanges, dict(link.seconds)
        report.bytes_up, report.bytes_down = dict(link.bytes_up), dict(link.bytes_down)

    def _warn_of_pairs(self, report: RoundReport) -> None:
        if len(report.counted) == 2 and not self._warned_of_pairs:
            self._warned_of_pairs = True
            _log.warning(
                "A sum of only two sites was opened: each can subtract its own update and see "
                "the other's. Use three or more sites, with min_sites of 3 or more."
            )

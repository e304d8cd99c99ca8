"""A survival analysis's keys, and the follow-up that they read from a site's rows."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal
from weakref import WeakKeyDictionary

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, field_validator

from flower_secure.analyses.analysis import Role, StudyOptions
from flower_secure.analyses.conditions import Condition, Event, Values
from flower_secure.analyses.covariates import Covariate, Per, included_codes, roles_of
from flower_secure.analyses.overlap import Basis
from flower_secure.analyses.regression.model import Weights
from flower_secure.analyses.variants import Subgroups
from flower_secure.errors import AnalysisError, SettingError
from flower_secure.models.design import Floats, Indices, Marks, Sample
from flower_secure.models.time_grid import bins_of, tied
from flower_secure.report.findings import show_count
from flower_secure.setting_checks import require_within
from flower_secure.tables.outcomes import further_causes
from flower_secure.tables.schema import Column
from flower_secure.tables.table import Table

EVERYONE = "all"
_SECONDS_A_DAY = 86_400
FAULTS = 4
# A false alarm would waste the budget: at this many deviations, 3 counts in a million give one.
_SURELY = 4.5
_NO_OTHER = "values that are not the event, censoring or unknown"
MOST_CHOSEN_TIMES, _MOST_STRATA = 8, 100
Time = Annotated[float, Field(ge=1e-6, le=1e12, strict=True)]


class Dates(BaseModel):
    """The two columns of dates between which a patient was followed."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    start: Annotated[str, Field(alias="from")]
    end: Annotated[str, Field(alias="to")]


class SurvivalOptions(StudyOptions):
    """The keys of a survival analysis, which docs/reference/survival.md explains."""

    time: str | Dates
    event: str
    positive: Values = ()
    horizon: Time
    by: str | None = None
    covariates: tuple[Covariate, ...] = ()
    reference: dict[str, str] = Field(default_factory=dict)
    strata: Literal["none", "site"] | Annotated[tuple[str, ...], Field(min_length=1)] = "none"
    censored: Values = ()
    rows: Literal["one", "first"] = "one"
    entry: str | None = None
    competing: Values = ()
    at: Annotated[tuple[Time, ...], Field(max_length=MOST_CHOSEN_TIMES)] = ()
    per: Per = Field(default_factory=dict)
    subgroups: Subgroups | None = None
    weights: Weights | None = None

    def roles(self) -> Mapping[str, Role]:
        roles = roles_of(self.covariates) | (self.weights.roles() if self.weights else {})
        roles[self.event] = "any"
        categories = [*self.reference, *self.strata_columns, *filter(None, [self.by])]
        categories += self.subgroups.by if self.subgroups else ()
        roles |= dict.fromkeys(categories, "category")
        return roles | dict.fromkeys(filter(None, [*self.time_columns, self.entry]), self.time_role)

    def follow_up(self) -> Sequence[str]:
        return (*self.time_columns, self.event)

    @property
    def strata_columns(self) -> tuple[str, ...]:
        """The categories whose levels each have a baseline hazard."""
        return () if isinstance(self.strata, str) else self.strata

    @property
    def time_columns(self) -> tuple[str, ...]:
        """The duration's column, or those of the two dates."""
        return (self.time,) if isinstance(self.time, str) else (self.time.start, self.time.end)

    @property
    def time_role(self) -> Role:
        """What those columns hold."""
        return "number" if isinstance(self.time, str) else "date"

    @field_validator("time", mode="before")
    @classmethod
    def _check_time(cls, given: object) -> object:
        if isinstance(given, str) or (
            isinstance(given, dict)
            and given.keys() == {"from", "to"}
            and all(isinstance(name, str) for name in given.values())
        ):
            return given
        raise ValueError('it must be a column, or two dates as { from = "admitted", to = "seen" }')

    @field_validator("strata", mode="before")
    @classmethod
    def _check_strata(cls, given: object) -> object:
        is_list = isinstance(given, list | tuple) and given and all(map(_is_text, given))
        if is_list or given in ("none", "site"):
            return given
        raise ValueError('it must be "none", "site", or a list of columns such as ["stage"]')


def _is_text(given: object) -> bool:
    return isinstance(given, str)


@dataclass(frozen=True, eq=False, repr=False)
class Spells(Sample):
    """A case for each span of follow-up that can be analysed, ended at the horizon.

    It is at risk after its entry, if that is above 0. `rivals` marks a competing event at its end,
    and `strata` is -1 where the stratum is missing.
    """

    times: Floats
    entries: Floats
    rivals: Marks
    groups: Indices
    strata: Indices

    @property
    def events(self) -> Marks:
        """Mark those whose follow-up ended in the event."""
        return np.asarray(self.outcome == 1)

    def binned(self, starts: Floats) -> tuple["Spells", Indices]:
        """Give each case's last bin. A late entry adds a censored case of the opposite weight."""
        bins, late = bins_of(starts, self.times), np.flatnonzero(self.entries > 0)
        if not len(late):
            return self, bins
        last = bins[late] - (self.events | self.rivals)[late]
        both = self.take(np.append(np.arange(len(self)), late))
        both.outcome[len(self) :] = both.rivals[len(self) :] = False
        both.weights[len(self) :] *= -1
        return both, np.append(bins, np.minimum(bins_of(starts, self.entries[late]), last).clip(0))

    def tally(self, marked: Marks) -> list[int]:
        """Count the patients with a marked case: those without the event in one, and those with."""
        ended = self.count_patients(marked & self.events)
        return [self.count_patients(marked) - ended, ended]


class FollowUp:
    """The columns that an analysis reads, and how. A patient's spell rests on their rows alone."""

    def __init__(self, options: SurvivalOptions, use: Callable[[str, str, Role], Column]) -> None:
        self.options, self.use = options, use
        self.horizon, self.min_cell = float(tied(np.array(options.horizon))), options.min_cell
        self.takes_first_row = options.rows == "first"
        self.time = [use("time", name, options.time_role) for name in options.time_columns]
        if len(set(self.time)) < len(self.time):
            raise SettingError("time", self.time[0].name, "two different columns of dates")
        event = use("event", options.event, "any")
        if event in self.time:
            raise SettingError("event", event.name, "another column than the time")
        self.event = Event(event, options.positive, has_censoring=True)
        self.censored = Condition("censored", event, options.censored) if options.censored else None
        self.competing = None
        if options.competing:
            self.competing = Condition("competing", event, options.competing)
        self.other_causes = self._other_causes(options)
        self.by = None if options.by is None else use("by", options.by, "category")
        self.entry = use("entry", options.entry, options.time_role) if options.entry else None
        self.strata = [use("strata", name, "category") for name in options.strata_columns]
        self.require_known_at_start("strata", self.strata)
        for key, column in {"entry": self.entry, "by": self.by}.items():
            self.require_known_at_start(key, [column] if column else [])
        self.at = np.unique(tied(np.array(options.at, float)))
        if self.at.max(initial=0) > self.horizon:
            raise SettingError("at", list(options.at), "times up to the horizon")
        self._codes = {c: included_codes(c, options.include) for c in [self.by, *self.strata] if c}
        self.groups = [self.by.levels[at] for at in self._codes[self.by]] if self.by else [EVERYONE]
        if empty := [column for column, codes in self._codes.items() if not codes]:
            key = "by" if empty[0] == self.by else "strata"
            raise SettingError(key, empty[0].name, "a column of which include leaves some value")
        self.strata_count = math.prod(len(self._codes[column]) for column in self.strata)
        require_within("strata", self.strata_count, _MOST_STRATA, "merge their levels")
        self._spells: WeakKeyDictionary[Table, tuple[Spells, Indices]] = WeakKeyDictionary()

    def require_known_at_start(self, key: str, columns: Sequence[Column]) -> None:
        """Refuse the time and the event as the columns of a key."""
        if late := [column for column in columns if column in (self.event.column, *self.time)]:
            raise SettingError(key, late[0].name, "another column than the time and the event")

    @property
    def has_dates(self) -> bool:
        """Whether durations are the days between two dates."""
        return len(self.time) == 2

    def require_no_faults(self, counts: Floats, deviation: float = 0.0) -> None:
        """Stop unless the patients with each fault, but for a missing value, are none or noise."""
        first, last = self.time[0].name, self.time[-1].name
        cause = f"{last!r} is before {first!r}" if self.has_dates else f"{first!r} is below 0"
        cause += f", or {last!r} is before {self.entry.name!r}" if self.entry else ""
        faults = [
            f"a negative duration ({cause}): correct those rows, or mark the value as missing",
            "spells that overlap, or that follow an event: correct those rows"
            if self.entry
            else "several rows: if those are spells of one follow-up, join them or set entry. To "
            'use only each patient\'s first, set rows = "first"',
            f"a value of {self.event.column.name!r} that is not the event, and may be another "
            "cause: list it under positive, competing or censored",
        ]
        for count, fault in zip(counts[1:], faults, strict=True):
            if count > max(_SURELY * deviation, 0.5):
                shown = show_count(count, self.min_cell, deviation)
                raise AnalysisError(f"{shown} patients have {fault}")

    def basis(self) -> Basis:
        """Name the patients of the curves, by group and by event."""
        groups = [self.by] if self.by else []
        return Basis(lambda table: self.read(table)[0].rows, self.curves, groups, self.events, True)

    def events(self, table: Table) -> Marks:
        """Mark the rows with the event, up to the horizon."""
        return np.asarray((self.event.of(table) == 1) & (self.durations(table) <= self.horizon))

    @property
    def curves(self) -> str:
        """The `figures` of the curves' basis."""
        return f"curves over {self.time[-1].name}"

    def durations(self, table: Table, until: Column | None = None) -> Floats:
        """Give each row's time from the start to its end, or `until` another. No range clips it."""
        end = table.numbers((until or self.time[-1]).name)
        if not self.has_dates:
            return tied(end)
        # Equal durations must stay tied, whatever the time of day.
        seconds = np.rint((end - table.numbers(self.time[0].name)) * _SECONDS_A_DAY)
        return tied(seconds / _SECONDS_A_DAY)

    def is_negative(self, table: Table) -> Marks:
        """Mark the rows that end before they begin."""
        entries = self.durations(table, self.entry) if self.entry else 0
        return np.asarray(self.durations(table) < np.fmax(entries, 0))

    def read(self, table: Table) -> tuple[Spells, Indices]:
        """Give the curves' spells, which have no terms, and each row's fault.

        A fault is marked on one row of its patient: 0 for a missing value, and 1 to 3 for those of
        `require_no_faults`. Other rows have -1.
        """
        if table not in self._spells:
            self._spells[table] = self._read(table)
        return self._spells[table]

    def _other_causes(self, options: SurvivalOptions) -> list[str]:
        """List the further causes that the plan censors, and refuse any that it does not."""
        column = self.event.column
        named = [*options.positive, *options.censored]
        if {*map(column.key, options.competing)} & {*map(column.key, named)}:
            raise SettingError("competing", list(options.competing), _NO_OTHER)
        if column.type == "number":
            return [text for text in options.censored if column.key(text) != "0"]
        is_event, codes = self.event.of_levels(), included_codes(column, options.include)
        is_censored, is_rival = (
            each.of_levels() if each else np.zeros_like(is_event)
            for each in (self.censored, self.competing)
        )
        if (is_event & is_censored).any():
            raise SettingError("censored", list(options.censored), "values that are not the event")
        if (is_rival & (is_event | is_censored | ~self.event.is_known)).any():
            raise SettingError("competing", list(options.competing), _NO_OTHER)
        others = [column.levels[at] for at in codes if self.event.is_known[at] and not is_event[at]]
        causes = [c for c in further_causes(column, others) if not is_rival[column.levels.index(c)]]
        if unsaid := [text for text in causes if not is_censored[column.levels.index(text)]]:
            allowed = (
                f"a list with {', '.join(map(repr, unsaid))}, unless positive or competing has "
                f"them, since {column.name!r} has further causes. A curve that censors a cause, "
                "such as death, overstates how many have the event"
            )
            raise SettingError("censored", list(options.censored) or None, allowed)
        return causes

    def _read(self, table: Table) -> tuple[Spells, Indices]:
        """A patient's first row is the earliest by entry or date, or else the first in the file."""
        times, events, zeros = self.durations(table), self.event.of(table), np.zeros(len(table))
        entries = self.durations(table, self.entry) if self.entry else zeros
        first = self.entry or (self.time[0] if self.has_dates else None)
        order = np.argsort(table.numbers(first.name) if first else zeros, kind="stable")
        order = order[np.argsort(table.patients[order], kind="stable")]
        _, firsts, owners = np.unique(table.patients[order], return_index=True, return_inverse=True)
        rivals = (self.competing.of(table) if self.competing else zeros) * (1 - events) == 1
        groups = self._places(table, [self.by] if self.by else [])
        is_used = np.isfinite(times + events + entries) & (groups >= 0)
        is_repeated, is_unexplained = np.zeros((2, len(table)), bool)
        earlier, later = (each[np.diff(owners) == 0] for each in (order[:-1], order[1:]))
        if self.entry:
            is_used &= (times > entries) & (entries < self.horizon)
        # No schema lists a number's values.
        if self.event.column.type == "number":
            is_unexplained = (events == 0) & (table.numbers(self.event.column.name) != 0) & ~rivals
            is_unexplained &= self.censored.of(table) == 0 if self.censored else True
        if self.entry and not self.takes_first_row:
            has_ended = (events == 1) | rivals
            is_repeated[later] = (entries[later] < times[earlier]) | has_ended[earlier]
        else:
            is_repeated[later] = not self.takes_first_row
            is_used[later] = is_unexplained[later] = False
        marks = [is_used, self.is_negative(table), is_repeated, is_unexplained]
        has = np.array([np.bincount(owners, each[order], len(firsts)) > 0 for each in marks])
        has[0], faults = ~has[0], np.full(len(table), -1)
        for fault, has_it in enumerate(has):
            faults[order[firsts[has_it]]] = fault
        is_used[order] &= ~has[:, owners].any(axis=0)
        is_within = times <= self.horizon
        spells = Spells.of(
            np.zeros((len(table), 0)),
            zeros + ((events == 1) & is_within),
            table.patients,
            times=times.clip(max=self.horizon),
            entries=entries,
            rivals=rivals & is_within,
            groups=groups,
            strata=self._places(table, self.strata),
        )
        return spells.take(order[is_used[order]]), faults

    def _places(self, table: Table, columns: Sequence[Column]) -> Indices:
        """Number each row's combination of included levels, with -1 where one is missing."""
        places = np.zeros(len(table), np.intp)
        for column in columns:
            # The last place is that of a missing value's code, -1.
            codes, of_code = self._codes[column], np.full(len(column.levels) + 1, -1)
            of_code[codes] = range(len(codes))
            own = of_code[table.codes(column.name)]
            places = np.where((places < 0) | (own < 0), -1, places * len(codes) + own)
        return places

"""A survival analysis's keys, the follow-up that they read from a site's rows, and its figures."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal
from weakref import WeakKeyDictionary

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, field_validator

from flower_secure.analyses.analysis import Role, StudyOptions
from flower_secure.analyses.conditions import Event, Values
from flower_secure.analyses.covariates import Covariates, included_codes
from flower_secure.analyses.estimates import Estimate
from flower_secure.errors import SettingError
from flower_secure.models.design import Floats, Indices, Marks, Sample
from flower_secure.models.survival import Curve
from flower_secure.tables.schema import Column
from flower_secure.tables.table import Table

EVERYONE = "all"
_SECONDS_A_DAY = 86_400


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
    horizon: Annotated[float, Field(ge=1e-6, le=1e12, strict=True)]
    by: str | None = None
    covariates: tuple[str, ...] = ()
    reference: dict[str, str] = Field(default_factory=dict)
    strata: Literal["none", "site"] = "none"

    def roles(self) -> Mapping[str, Role]:
        roles: dict[str, Role] = dict.fromkeys([*self.covariates, self.event], "any")
        roles |= dict.fromkeys([*self.reference, *filter(None, [self.by])], "category")
        return roles | dict.fromkeys(self.time_columns, self.time_role)

    def follow_up(self) -> Sequence[str]:
        return (*self.time_columns, self.event)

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


@dataclass(frozen=True, eq=False, repr=False)
class Spells(Sample):
    """A case for each patient who can be analysed, with follow-up ended at the horizon."""

    times: Floats
    groups: Indices

    @property
    def events(self) -> Marks:
        """Mark those whose follow-up ended in the event."""
        return np.asarray(self.outcome == 1)


@dataclass(frozen=True, eq=False, repr=False)
class Faults:
    """A row for each patient who has a negative duration, a missing value, or further rows."""

    negative: Indices
    incomplete: Indices
    repeated: Indices


@dataclass(frozen=True)
class Figures:
    """What the exact and the noised method both find.

    Attributes
    ----------
    incomplete, negative, repeated
        Patients with a missing value, with a negative duration, and with further rows.
    deviation
        The noise in one cell of the histogram, or 0.
    """

    curves: Mapping[str, Curve]
    log_rank_p: float | None
    estimates: Sequence[Estimate]
    patients: float
    events: float
    incomplete: float
    negative: float
    repeated: float
    deviation: float = 0.0
    warnings: Sequence[str] = ()


class FollowUp:
    """The columns that an analysis reads, and how. A patient's spell rests on their rows alone."""

    def __init__(self, options: SurvivalOptions, use: Callable[[str, str, Role], Column]) -> None:
        self.horizon, self.min_cell = options.horizon, options.min_cell
        self.time = [use("time", name, options.time_role) for name in options.time_columns]
        if len(set(self.time)) < len(self.time):
            raise SettingError("time", self.time[0].name, "two different columns of dates")
        event = use("event", options.event, "any")
        if event in self.time:
            raise SettingError("event", event.name, "another column than the time")
        self.event = Event(event, options.positive, has_censoring=True)
        self.by = None if options.by is None else use("by", options.by, "category")
        covariates = [use("covariates", name, "any") for name in options.covariates]
        for key, column in [("by", self.by), *(("covariates", each) for each in covariates)]:
            if column is not None and column in (event, *self.time):
                raise SettingError(key, column.name, "another column than the time and the event")
        self.covariates = Covariates(covariates, options.reference, options.include)
        self.design = self.covariates.design
        self.groups, self._group_of_code = [EVERYONE], np.zeros(1, np.intp)
        if self.by is not None:
            if not (codes := included_codes(self.by, options.include)):
                allowed = "a column of which include leaves some value"
                raise SettingError("by", self.by.name, allowed)
            self.groups = [self.by.levels[code] for code in codes]
            # The last place is that of a missing value's code, -1.
            self._group_of_code = np.full(len(self.by.levels) + 1, -1)
            self._group_of_code[codes] = range(len(codes))
        self._spells: WeakKeyDictionary[Table, tuple[Spells, Faults]] = WeakKeyDictionary()

    @property
    def has_dates(self) -> bool:
        """Whether durations are the days between two dates."""
        return len(self.time) == 2

    @property
    def negative_cause(self) -> str:
        """Say what a negative duration is here, and what to do about it."""
        first, last = self.time[0].name, self.time[-1].name
        cause = f"{last!r} is before {first!r}" if self.has_dates else f"{first!r} is below 0"
        return f"a negative duration ({cause}): correct those rows, or mark the value as missing"

    def durations(self, table: Table) -> Floats:
        """Give each row's duration, which no range clips."""
        if not self.has_dates:
            return table.numbers(self.time[0].name)
        start, end = (table.numbers(column.name) for column in self.time)
        # Equal durations must stay tied, whatever the time of day.
        return np.rint((end - start) * _SECONDS_A_DAY) / _SECONDS_A_DAY

    def read(self, table: Table) -> tuple[Spells, Faults]:
        """Take each patient's first row: the earliest by date, or else the first in the file."""
        if table not in self._spells:
            self._spells[table] = self._read(table)
        return self._spells[table]

    def _read(self, table: Table) -> tuple[Spells, Faults]:
        durations, order = self.durations(table), np.arange(len(table))
        if self.has_dates:
            order = np.argsort(table.numbers(self.time[0].name), kind="stable")
        _, firsts, owners, sizes = np.unique(
            table.patients[order], return_index=True, return_inverse=True, return_counts=True
        )
        rows = order[firsts]
        is_negative = np.bincount(owners, durations[order] < 0, len(rows)) > 0
        times, events = durations[rows], self.event.of(table)[rows]
        codes = np.zeros(len(rows), int) if self.by is None else table.codes(self.by.name)[rows]
        groups, terms = self._group_of_code[codes], self.design.matrix(table)[rows]
        is_complete = np.isfinite(times + events) & (groups >= 0) & np.isfinite(terms).all(axis=1)
        has_event, zeros = (events == 1) & (times <= self.horizon), np.zeros(len(rows))
        spells = Spells(
            terms,
            zeros + has_event,
            zeros,
            zeros + 1,
            table.patients[rows],
            rows,
            times.clip(max=self.horizon),
            groups,
        )
        faults = Faults(rows[is_negative], rows[~is_complete & ~is_negative], rows[sizes > 1])
        return spells.take(is_complete & ~is_negative), faults

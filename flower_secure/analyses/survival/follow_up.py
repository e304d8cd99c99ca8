"""A survival analysis's keys, the follow-up that they read from a site's rows, and its figures."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal
from weakref import WeakKeyDictionary

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, field_validator

from flower_secure.analyses.analysis import Role, StudyOptions
from flower_secure.analyses.conditions import Condition, Event, Values
from flower_secure.analyses.covariates import Covariates, included_codes
from flower_secure.analyses.disclosure import ESTIMATES, Basis, Disclosure, coarse_p, to_step
from flower_secure.analyses.estimates import Estimate
from flower_secure.errors import AnalysisError, SettingError
from flower_secure.models.design import Floats, Indices, Marks, Sample
from flower_secure.models.survival import Curve
from flower_secure.models.time_grid import tied
from flower_secure.report.findings import show_count
from flower_secure.tables.outcomes import further_causes
from flower_secure.tables.schema import Column
from flower_secure.tables.table import Table

EVERYONE = "all"
_SECONDS_A_DAY = 86_400
FAULTS = 4
# A false alarm would waste the budget: at this many deviations, 3 counts in a million give one.
_SURELY = 4.5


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
    censored: Values = ()
    rows: Literal["one", "first"] = "one"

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


@dataclass(frozen=True)
class Figures:
    """What the exact and the noised method both find.

    Attributes
    ----------
    compared_at
        The last time at which every curve has a figure, or 0.
    horizon
        Where follow-up was ended.
    incomplete, unmodelled
        Patients who lack the time, the event or the group, and those who lack only a covariate.
    deviation, unmodelled_deviation
        The noise in one cell of the histogram, and in `unmodelled`, or 0.
    """

    curves: Mapping[str, Curve]
    log_rank_p: float | None
    estimates: Sequence[Estimate]
    patients: float
    events: float
    incomplete: float
    unmodelled: float
    compared_at: float
    horizon: float
    deviation: float = 0.0
    warnings: Sequence[str] = ()
    unmodelled_deviation: float = 0.0


class FollowUp:
    """The columns that an analysis reads, and how. A patient's spell rests on their rows alone."""

    def __init__(
        self, options: SurvivalOptions, use: Callable[[str, str, Role], Column], is_exact: bool
    ) -> None:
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
        self.other_causes = self._other_causes(options)
        self.by = None if options.by is None else use("by", options.by, "category")
        self.covariates = Covariates(
            options.covariates, use, options.reference, options.include, not is_exact
        )
        self.covariates.check(options.reference, {})
        covariates = self.covariates.columns
        for key, column in [("by", self.by), *(("covariates", each) for each in covariates)]:
            if column is not None and column in (event, *self.time):
                raise SettingError(key, column.name, "another column than the time and the event")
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
        self._spells: WeakKeyDictionary[Table, tuple[Spells, Spells, Indices]] = WeakKeyDictionary()

    @property
    def has_dates(self) -> bool:
        """Whether durations are the days between two dates."""
        return len(self.time) == 2

    def require_no_faults(self, counts: Floats, deviation: float = 0.0) -> None:
        """Stop unless the patients with each fault, but for a missing value, are none or noise."""
        first, last = self.time[0].name, self.time[-1].name
        cause = f"{last!r} is before {first!r}" if self.has_dates else f"{first!r} is below 0"
        faults = [
            f"a negative duration ({cause}): correct those rows, or mark the value as missing",
            "several rows: if those are pieces of one follow-up, join them. To use only each "
            'patient\'s first, set rows = "first"',
            f"a value of {self.event.column.name!r} that is not the event, and may be another "
            "cause: list it under positive, or under censored",
        ]
        for count, fault in zip(counts[1:], faults, strict=True):
            if count > max(_SURELY * deviation, 0.5):
                shown = show_count(count, self.min_cell, deviation)
                raise AnalysisError(f"{shown} patients have {fault}")

    def bases(self) -> list[Basis]:
        """Name the patients of the curves and of the model, by level and by event."""

        def events(table: Table) -> Marks:
            return np.asarray((self.event.of(table) == 1) & (self.durations(table) <= self.horizon))

        groups = [self.by] if self.by else []
        levels = [column for column in self.covariates.columns if column.type == "category"]
        return [
            Basis(lambda table: self.everyone(table).rows, self._curves, groups, events, True),
            Basis(lambda table: self.read(table)[0].rows, ESTIMATES, levels, events, True),
        ][: 1 + bool(len(self.design))]

    def printed(self, figures: Figures, disclosure: Disclosure) -> Figures:
        """Round what could be set against another analysis's figures."""
        if disclosure.base == 1:
            return figures
        count, curves = np.vectorize(disclosure.count, otypes=[float]), {}
        for group, curve in figures.curves.items():
            sizes = {
                key: count(getattr(curve, key))[()] for key in ("patients", "events", "at_risk")
            }
            curves[group] = replace(curve, **sizes)
        if self._curves in disclosure.gives_way:
            curves = {
                group: _coarse(curve, disclosure, self._curves) for group, curve in curves.items()
            }
            figures = replace(figures, log_rank_p=coarse_p(figures.log_rank_p))
        keys = "patients", "events", "incomplete", "unmodelled"
        sizes = {key: count(getattr(figures, key))[()] for key in keys}
        estimates = disclosure.estimates(figures.estimates)
        return replace(figures, curves=curves, estimates=estimates, **sizes)

    @property
    def _curves(self) -> str:
        return f"curves over {self.time[-1].name}"

    def durations(self, table: Table) -> Floats:
        """Give each row's duration, which no range clips."""
        if not self.has_dates:
            return tied(table.numbers(self.time[0].name))
        start, end = (table.numbers(column.name) for column in self.time)
        # Equal durations must stay tied, whatever the time of day.
        return tied(np.rint((end - start) * _SECONDS_A_DAY) / _SECONDS_A_DAY)

    def read(self, table: Table) -> tuple[Spells, Indices]:
        """Give the model's patients, who have every covariate, and each row's fault.

        A fault is marked on one row of its patient: 0 for a missing value, and 1 to 3 for those of
        `require_no_faults`. Other rows have -1.
        """
        if table not in self._spells:
            self._spells[table] = self._read(table)
        return self._spells[table][1:]

    def everyone(self, table: Table) -> Spells:
        """Give the patients of the curves, whose covariates may be missing."""
        self.read(table)
        return self._spells[table][0]

    def _other_causes(self, options: SurvivalOptions) -> list[str]:
        """List the further causes that the plan censors, and refuse any that it does not."""
        column = self.event.column
        if column.type == "number":
            return [text for text in options.censored if column.key(text) != "0"]
        is_event, codes = self.event.of_levels(), included_codes(column, options.include)
        is_censored = self.censored.of_levels() if self.censored else np.zeros_like(is_event)
        if (is_event & is_censored).any():
            raise SettingError("censored", list(options.censored), "values that are not the event")
        others = [column.levels[at] for at in codes if self.event.is_known[at] and not is_event[at]]
        causes = further_causes(column, others)
        if unsaid := [text for text in causes if not is_censored[column.levels.index(text)]]:
            allowed = (
                f"a list with {', '.join(map(repr, unsaid))}, unless positive has them, since "
                f"{column.name!r} has further causes. A curve that censors a cause, such as "
                "death, overstates how many have the event"
            )
            raise SettingError("censored", list(options.censored) or None, allowed)
        return causes

    def _read(self, table: Table) -> tuple[Spells, Spells, Indices]:
        """A patient's first row is the earliest by date, or else the first in the file."""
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
        is_complete = np.isfinite(times + events) & (groups >= 0)
        is_unexplained = np.zeros(len(rows), bool)
        # No schema lists a number's values.
        if self.event.column.type == "number":
            is_unexplained = (events == 0) & (table.numbers(self.event.column.name)[rows] != 0)
            is_unexplained &= self.censored.of(table)[rows] == 0 if self.censored else True
        is_repeated, faults = (sizes > 1) & (not self.takes_first_row), np.full(len(table), -1)
        for fault, has_it in enumerate([~is_complete, is_negative, is_repeated, is_unexplained]):
            faults[rows[has_it]] = fault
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
        spells = spells.take(faults[rows] < 0)
        has_terms = np.asarray(np.isfinite(spells.matrix).all(axis=1))
        return spells, spells if has_terms.all() else spells.take(has_terms), faults


def _coarse(curve: Curve, disclosure: Disclosure, figures: str) -> Curve:
    """Round each share, and widen its band. The median is one patient's time, so it is withheld."""
    shares, errors = curve.survival, (curve.high - curve.low) / 4
    # As many patients as would give this band without censoring.
    sizes = np.fmin(curve.patients, (shares * (1 - shares) + 1e-12) / (errors**2 + 1e-24))
    steps = np.array([disclosure.step(1, size, figures) for size in sizes])
    rounded = np.vectorize(to_step)
    return replace(
        curve,
        survival=rounded(shares, steps).clip(0, 1),
        low=rounded(curve.low - (errors > 0) * steps / 2, steps).clip(0, 1),
        high=rounded(curve.high + steps / 2, steps).clip(0, 1),
        median=None if curve.median is None else np.nan,
    )

"""A regression's keys, and the sample that they take from a site's table."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated
from weakref import WeakKeyDictionary

import numpy as np
from pydantic import Field, StrictBool, field_validator

from flower_secure.analyses.analysis import Role, StudyOptions
from flower_secure.analyses.conditions import Event, Values
from flower_secure.analyses.covariates import Covariates
from flower_secure.analyses.disclosure import ESTIMATES, Basis
from flower_secure.analyses.estimates import Estimate
from flower_secure.errors import SettingError
from flower_secure.models.design import Floats, Sample, number_scale
from flower_secure.models.families import FAMILIES
from flower_secure.tables.cells import is_number, value_key
from flower_secure.tables.outcomes import answers_of, known_levels
from flower_secure.tables.schema import Column
from flower_secure.tables.table import Table


class RegressionOptions(StudyOptions):
    """The keys of a regression, which docs/reference/regression.md explains."""

    family: str = "logistic"
    outcome: str
    positive: Values = ()
    covariates: Annotated[tuple[str, ...], Field(min_length=1)]
    reference: dict[str, str] = Field(default_factory=dict)
    exposure: str | None = None
    site_effects: StrictBool = False
    robust: StrictBool | None = None

    def roles(self) -> Mapping[str, Role]:
        roles: dict[str, Role] = dict.fromkeys((self.outcome, *self.covariates), "any")
        roles |= dict.fromkeys(self.reference, "category")
        return roles | ({} if self.exposure is None else {self.exposure: "number"})

    def follow_up(self) -> tuple[str, ...]:
        return () if self.exposure is None else (self.exposure,)

    @field_validator("family")
    @classmethod
    def _check_family(cls, name: str) -> str:
        if name not in FAMILIES:
            raise ValueError(f"it must be one of {', '.join(map(repr, FAMILIES))}")
        return name


@dataclass(frozen=True)
class Fit:
    """What the exact and the noised method both find. A count that is hidden is None."""

    estimates: list[Estimate]
    counts: dict[str, int | None]
    cohort: str
    method: str
    excluded: list[tuple[str, str]]
    warnings: list[str]


class Model:
    """The columns of a regression, checked against the schema.

    Attributes
    ----------
    centre, spread, highest
        What the outcome is standardised by under DP, and the most that the schema lets it be.
    """

    def __init__(
        self, options: RegressionOptions, use: Callable[[str, str, Role], Column], is_exact: bool
    ) -> None:
        self.options, self.family = options, FAMILIES[options.family]
        self.outcome = use("outcome", options.outcome, "any")
        columns = [use("covariates", name, "any") for name in options.covariates]
        if self.outcome in columns:
            raise SettingError("covariates", self.outcome.name, "another column than the outcome")
        self.covariates = Covariates(columns, options.reference, options.include, not is_exact)
        self.design = self.covariates.design.with_intercept()
        self.exposure = None
        if options.exposure is not None:
            if not self.family.is_count:
                allowed = 'used with a family of counts, such as "poisson"'
                raise SettingError("exposure", options.exposure, allowed)
            self.exposure = use("exposure", options.exposure, "number")
        self.event = None
        are_numbers = all(map(is_number, answers_of(self.outcome))) and not self.outcome.other
        if self.family.is_binary or options.positive or not are_numbers:
            self.event = Event(self.outcome, options.positive)
            self._values = np.array([0.0, 1.0])
        else:
            levels = zip(self.outcome.levels, known_levels(self.outcome, None), strict=True)
            self._values = np.array([value_key(v) if ok else np.nan for v, ok in levels], float)
        if not np.isnan(self._values).all():
            low, self.highest = np.nanmin(self._values), np.nanmax(self._values)
            scale = (low + self.highest) / 2, (self.highest - low) / 2 or 1.0
        else:
            scale, self.highest = number_scale(self.outcome), self.outcome.bounds[1]
        self.centre: float
        self.spread: float
        self.centre, self.spread = (0.0, 1.0) if self.family.is_ratio or is_exact else scale
        self._samples: WeakKeyDictionary[Table, tuple[Sample, int]] = WeakKeyDictionary()

    def sample(self, table: Table) -> Sample:
        """Give a table's rows that are complete and possible."""
        return self._read(table)[0]

    def basis(self) -> Basis:
        """Name the patients of an exact fit, by level and by event."""
        by = [column for column in self.covariates.columns if column.type == "category"]
        events = self._outcome if self.event or self.family.is_ratio else None
        return Basis(lambda table: self.sample(table).rows, ESTIMATES, by, events, can_coarsen=True)

    def count_impossible(self, table: Table) -> int:
        """Count the rows whose outcome the family cannot have, or whose exposure is not above 0."""
        return self._read(table)[1]

    def _read(self, table: Table) -> tuple[Sample, int]:
        if table not in self._samples:
            matrix, outcome = self.design.matrix(table), self._outcome(table)
            exposure = table.numbers(self.exposure.name) if self.exposure else np.ones(len(table))
            is_complete = ~(np.isnan(matrix).any(axis=1) | np.isnan(outcome) | np.isnan(exposure))
            is_possible = (exposure > 0) & self.family.is_valid(outcome)
            offsets = np.log(np.where(is_possible, exposure, 1))
            rows = Sample.of(matrix, (outcome - self.centre) / self.spread, table.patients, offsets)
            impossible = int(np.count_nonzero(is_complete & ~is_possible))
            self._samples[table] = rows.take(is_complete & is_possible), impossible
        return self._samples[table]

    def _outcome(self, table: Table) -> Floats:
        if self.event:
            return self.event.of(table)
        if self.outcome.type == "number":
            return table.numbers(self.outcome.name)
        return np.append(self._values, np.nan)[table.codes(self.outcome.name)]

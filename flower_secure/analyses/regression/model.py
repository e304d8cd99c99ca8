"""A regression's keys, and the rows that it reads from a site's table."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal
from weakref import WeakKeyDictionary

import numpy as np
from pydantic import Field, StrictBool

from flower_secure.analyses.analysis import Role, StudyOptions
from flower_secure.analyses.conditions import Event, Values
from flower_secure.analyses.design import Design, number_scale
from flower_secure.analyses.regression.families import FAMILIES
from flower_secure.analyses.terms import INTERCEPT, Term
from flower_secure.errors import SettingError
from flower_secure.sums.bounded.rows import Floats, Indices
from flower_secure.tables.cells import is_number, value_key
from flower_secure.tables.outcomes import answers_of, known_levels
from flower_secure.tables.schema import Column
from flower_secure.tables.table import Table


class RegressionOptions(StudyOptions):
    """docs/reference/regression.md explains each key."""

    family: Literal["logistic", "linear", "poisson"] = "logistic"
    outcome: str
    positive: Values = ()
    covariates: Annotated[tuple[str, ...], Field(min_length=1)]
    reference: dict[str, str] = Field(default_factory=dict)
    exposure: str | None = None
    site_effects: StrictBool = False
    robust: StrictBool = False

    def roles(self) -> Mapping[str, Role]:
        roles: dict[str, Role] = dict.fromkeys((self.outcome, *self.covariates), "any")
        roles |= dict.fromkeys(self.reference, "category")
        return roles | ({} if self.exposure is None else {self.exposure: "number"})

    def follow_up(self) -> tuple[str, ...]:
        return () if self.exposure is None else (self.exposure,)


@dataclass(frozen=True, eq=False, repr=False)
class Sample:
    """The rows that a model can use.

    Attributes
    ----------
    rows, impossible
        Their places in the table, and those of rows with a negative count or no exposure.
    matrix
        Their standardised terms, after a column of ones.
    offsets
        The logarithm of each one's exposure.
    """

    rows: Indices
    impossible: Indices
    patients: Indices
    matrix: Floats
    outcome: Floats
    offsets: Floats

    @cached_property
    def owners(self) -> Indices:
        """Each row's patient, numbered from 0."""
        return np.unique(self.patients, return_inverse=True)[1]

    def count_patients(self, marked: np.typing.NDArray[np.bool_]) -> int:
        """Count those who have a marked row."""
        return int(np.count_nonzero(np.bincount(self.owners[marked])))


@dataclass(frozen=True)
class Fit:
    """What either method finds. A count that may not be printed is None."""

    terms: list[Term]
    counts: dict[str, int | None]
    cohort: str
    method: str
    excluded: list[tuple[str, str]]
    warnings: list[str]


class Model:
    """The columns of a regression, checked against the schema."""

    def __init__(self, options: RegressionOptions, use: Callable[[str, str, Role], Column]) -> None:
        self.options, self.family = options, FAMILIES[options.family]
        self.outcome = use("outcome", options.outcome, "any")
        covariates = [use("covariates", name, "any") for name in options.covariates]
        if self.outcome in covariates:
            raise SettingError("covariates", self.outcome.name, "another column than the outcome")
        self.design = Design(covariates, options.reference, options.include)
        self.names = [INTERCEPT, *self.design.terms]
        self.exposure = None
        if options.exposure is not None:
            if options.family != "poisson":
                raise SettingError("exposure", options.exposure, 'used with family = "poisson"')
            self.exposure = use("exposure", options.exposure, "number")
        self.condition = None
        are_numbers = all(map(is_number, answers_of(self.outcome))) and not self.outcome.other
        if options.family == "logistic" or options.positive or not are_numbers:
            self.condition = Event(self.outcome, options.positive)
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
        self.centre, self.spread = scale if options.family == "linear" else (0.0, 1.0)
        self._samples: WeakKeyDictionary[Table, Sample] = WeakKeyDictionary()

    def sample(self, table: Table) -> Sample:
        """Read a table's complete rows, once."""
        if table not in self._samples:
            self._samples[table] = self._read(table)
        return self._samples[table]

    def units(self, shifts: Floats | float = 0.0) -> tuple[Floats, Floats]:
        """Give the matrix and the constant that turn coefficients into the columns' own units.

        `shifts` is what was further taken off the standardised terms.
        """
        change = np.diag([1, *1 / self.design.spreads])
        change[0, 1:] = -self.design.centres / self.design.spreads - shifts
        return self.spread * change, self.centre * np.eye(len(change))[0]

    def _read(self, table: Table) -> Sample:
        terms, outcome = self.design.matrix(table), self._outcome(table)
        exposure = table.numbers(self.exposure.name) if self.exposure else np.ones(len(table))
        complete = ~(np.isnan(terms).any(axis=1) | np.isnan(outcome) | np.isnan(exposure))
        possible = (exposure > 0) & ((outcome >= 0) | (self.options.family != "poisson"))
        rows = np.flatnonzero(complete & possible)
        matrix = np.ones((len(rows), len(self.names)), order="F")
        for place, column in enumerate(terms.T):
            centred = column[rows] - self.design.centres[place]
            matrix[:, place + 1] = centred / self.design.spreads[place]
        outcome = (outcome[rows] - self.centre) / self.spread
        impossible = np.flatnonzero(complete & ~possible)
        offsets = np.log(exposure[rows])
        return Sample(rows, impossible, table.patients[rows], matrix, outcome, offsets)

    def _outcome(self, table: Table) -> Floats:
        if self.condition:
            return self.condition.of(table)
        if self.outcome.type == "number":
            return table.numbers(self.outcome.name)
        return np.append(self._values, np.nan)[table.codes(self.outcome.name)]

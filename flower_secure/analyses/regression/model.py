"""A regression's keys, and the sample that they take from a site's table."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Protocol, Self
from weakref import WeakKeyDictionary

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, StrictBool, field_validator
from scipy.special import stdtrit

from flower_secure.analyses.analysis import Role, StudyOptions
from flower_secure.analyses.conditions import Event, Values
from flower_secure.analyses.covariates import (
    Coefficients,
    Covariate,
    Covariates,
    Level,
    Per,
    included_codes,
    roles_of,
)
from flower_secure.analyses.disclosure import ESTIMATES
from flower_secure.analyses.overlap import Basis
from flower_secure.analyses.query import Parameter
from flower_secure.analyses.variants import Subgroups
from flower_secure.errors import SettingError
from flower_secure.models.design import (
    INTERCEPT,
    Floats,
    Indices,
    Product,
    Sample,
    Spline,
    number_scale,
)
from flower_secure.models.families import FAMILIES
from flower_secure.tables.cells import is_number, value_key
from flower_secure.tables.outcomes import answers_of, known_levels
from flower_secure.tables.schema import Column
from flower_secure.tables.table import Table

Use = Callable[[str, str, Role], Column]
_MOST_LEVELS = 30


class Weights(BaseModel):
    """The `weights` key: a model of who is treated, and whom the effect is to be for."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    treatment: str
    covariates: Annotated[tuple[Covariate, ...], Field(min_length=1)]
    estimand: Literal["ATE", "ATT", "overlap"] = "ATE"

    def roles(self) -> dict[str, Role]:
        """Say what each named column must be."""
        return roles_of(self.covariates) | {self.treatment: "category"}


class RegressionOptions(StudyOptions):
    """The keys of a regression, which docs/reference/regression.md explains."""

    family: str = "logistic"
    outcome: str
    positive: Values = ()
    covariates: Annotated[tuple[Covariate, ...], Field(min_length=1)]
    reference: dict[str, str] = Field(default_factory=dict)
    exposure: str | None = None
    site_effects: Annotated[
        StrictBool | Literal["random"], Field(description='true, false or "random"')
    ] = False
    cluster: Literal["site"] | None = None
    missing: Literal["leave-out", "impute"] = "leave-out"
    imputations: Annotated[int, Field(ge=5, le=200, strict=True)] | None = None
    robust: StrictBool | None = None
    per: Per = Field(default_factory=dict)
    subgroups: Subgroups | None = None
    weights: Weights | None = None

    def roles(self) -> Mapping[str, Role]:
        roles = roles_of(self.covariates) | (self.weights.roles() if self.weights else {})
        roles[self.outcome] = "category" if FAMILIES[self.family].is_ordered else "any"
        roles |= dict.fromkeys(
            [*self.reference, *(self.subgroups.by if self.subgroups else ())], "category"
        )
        return roles | ({} if self.exposure is None else {self.exposure: "number"})

    @property
    def compares_sites(self) -> bool:
        """Whether the model lets the sites differ."""
        return bool(self.site_effects or self.cluster)

    def follow_up(self) -> tuple[str, ...]:
        return () if self.exposure is None else (self.exposure,)

    @field_validator("family")
    @classmethod
    def _check_family(cls, name: str) -> str:
        if name not in FAMILIES:
            raise ValueError(f"it must be one of {', '.join(map(repr, FAMILIES))}")
        return name


@dataclass(frozen=True)
class Spread:
    """The standard deviation of the sites' intercepts, which is `unit` × sinh `angle`."""

    angle: float
    variance: float
    freedom: float
    unit: float

    def ends(self) -> list[float]:
        """Give it with its 95% interval, which is Student's for the angle."""
        half = stdtrit(self.freedom, 0.975) * self.variance**0.5
        angles = np.clip(self.angle + half * np.array([0, -1, 1]), 0, 50)
        return [float(each) for each in self.unit * np.sinh(angles.round(9))]


@dataclass(frozen=True)
class Fit:
    """What the exact and the noised method both find, before anything is rounded or hidden.

    Attributes
    ----------
    coefficients
        The intercept's unless each site has its own, the family's own, and the terms'.
    rows, left_out_rows, left_out, events
        All but the rows count patients. `deviation` is the noise in each.
    levels
        In an exact study: the patients, and those with and without an event, in each of the model's
        `groups`.
    has_small_cell
        In an exact study: whether its `CrossTables` have a count under `min-cell`.
    inverse
        In an exact study: the inverse of the information, in the coefficients' units.
    sites, effects
        The sites that have patients in it, and the totals of their `own_effect`, if it asks.
    """

    coefficients: Coefficients
    method: str
    rows: float
    patients: float
    left_out_rows: float
    left_out: float
    events: float | None
    deviation: float = 0.0
    warnings: Sequence[str] = ()
    likelihood: float | None = None
    levels: Floats = field(default_factory=lambda: np.zeros((0, 3)))
    has_small_cell: bool = False
    inverse: Floats = field(default_factory=lambda: np.zeros((0, 0)))
    noise_ratio: float = 0.0
    sites: int = 0
    spread: Spread | None = None
    effects: Floats | None = None
    imputed: Mapping[str, Any] | None = None


class Stage(Protocol):
    """An earlier part of an analysis, whose released result changes the sample of a later fit."""

    parameters: Mapping[str, Parameter]
    last_step: int

    def apply(self, table: Table, sample: Sample, **given: Any) -> Sample:
        """Change a table's sample, by the values of the `parameters`."""


class Model:
    """The columns of a regression, checked against the schema.

    Attributes
    ----------
    centre, spread, highest
        What the outcome is standardised by under DP, and the most that the schema lets it be.
    name
        What tells its queries from those of the analysis's other models.
    among
        Gives the rows of a table that it may use, if not all.
    """

    def __init__(self, options: RegressionOptions, use: Use, is_exact: bool) -> None:
        self.options, self.family, self._use = options, FAMILIES[options.family], use
        self.name, self.is_exact = "", is_exact
        self.stage: Stage | None = None
        self.among: Callable[[Table], Indices] | None = None
        self.outcome = use("outcome", options.outcome, options.roles()[options.outcome])
        self.exposure = None
        if options.exposure is not None:
            if not self.family.is_count:
                allowed = 'used with a family of counts, such as "poisson"'
                raise SettingError("exposure", options.exposure, allowed)
            self.exposure = use("exposure", options.exposure, "number")
        self.event = None
        self._ordered: list[Level] = []
        are_numbers = all(map(is_number, answers_of(self.outcome))) and not self.outcome.other
        if self.family.is_ordered:
            self._order_levels()
        elif self.family.is_binary or options.positive or not are_numbers:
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
        self._set_covariates(options.covariates)

    def variant(self, name: str, covariates: Sequence[Covariate]) -> Self:
        """Give the model with other covariates, on those of its rows that have them."""
        other = copy(self)
        other.name, other.among = f"{name}: ", self.rows
        other._set_covariates(covariates)
        return other

    @property
    def names(self) -> list[str]:
        """Those of its coefficients."""
        return [INTERCEPT, *self.family.further, *self.covariates.design.names]

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        """What each of its asks has from an earlier stage."""
        return self.stage.parameters if self.stage else {}

    @property
    def first_step(self) -> int:
        """The step of its first sum."""
        return self.stage.last_step + 1 if self.stage else 0

    @property
    def groups(self) -> list[Sequence[Level]]:
        """The levels, and the pairs of them, that each need enough patients."""
        alone = [*self.covariates.levels, *self._ordered]
        return [*([level] for level in alone), *self.covariates.cells]

    @property
    def has_only_categories(self) -> bool:
        """Whether the counts and totals of some cells decide its fit."""
        return all(column.type == "category" for column in self.covariates.columns)

    @property
    def is_solvable(self) -> bool:
        """Whether its fit's digits give the counts of its categories' cells."""
        # A linear fit's covariance is that of its terms' products, whatever the other terms are.
        return self.has_only_categories or bool(self.covariates.levels and not self.family.is_ratio)

    def basis(self, solvable: str) -> Basis:
        """Name the patients of an exact fit, by level and by event."""
        is_imputed = self.options.missing == "impute"
        by = [c for c in self.covariates.columns if c.type == "category" or is_imputed]
        events = self._outcome if self.event or self.family.is_ratio else None
        pairs = dict.fromkeys((a[0], b[0]) for a, b in self.covariates.cells if solvable)
        return Basis(self.rows, ESTIMATES, [*by, *pairs], events, True, solvable)

    def rows(self, table: Table) -> Indices:
        """List a table's rows that are complete and possible."""
        return self._read(table)[0].rows

    def sample(self, table: Table, **given: Any) -> Sample:
        """Give those rows as cases, by the values of the `parameters`."""
        sample = self._read(table)[0]
        return self.stage.apply(table, sample, **given) if self.stage else sample

    def with_gaps(self, table: Table) -> Sample:
        """Give those rows before any stage, with NaN for what is to be imputed."""
        return self._read(table)[0]

    def is_plain(self, name: str) -> bool:
        """Tell whether a covariate is neither a spline nor in a product."""
        term, terms = self.covariates.terms[name], self.covariates.terms.values()
        is_crossed = any(term in (t.first, t.second) for t in terms if isinstance(t, Product))
        return not (is_crossed or isinstance(term, Spline | Product))

    def count_impossible(self, table: Table) -> int:
        """Count the rows whose outcome the family cannot have, or whose exposure is not above 0."""
        return self._read(table)[1]

    def widened(self, change: Floats) -> Floats:
        """Add the family's own parameters, unchanged, to a change of the other coefficients."""
        places = np.delete(range(len(self.names)), range(1, 1 + len(self.family.further)))
        whole = np.eye(len(self.names))
        whole[np.ix_(places, places)] = change
        return whole

    def _set_covariates(self, covariates: Sequence[Covariate]) -> None:
        keys = self.options.reference, self.options.include, not self.is_exact
        self.covariates = Covariates(covariates, self._use, *keys)
        if self.outcome in self.covariates.columns:
            raise SettingError("covariates", self.outcome.name, "another column than the outcome")
        self.design = self.covariates.design.with_intercept()
        self._samples: WeakKeyDictionary[Table, tuple[Sample, int]] = WeakKeyDictionary()

    def _order_levels(self) -> None:
        is_known = known_levels(self.outcome, None)
        codes = [c for c in included_codes(self.outcome, self.options.include) if is_known[c]]
        if self.options.positive or self.outcome.other or not 3 <= len(codes) <= _MOST_LEVELS:
            allowed = (
                f"a category of 3 to {_MOST_LEVELS} levels in order, without positive or other"
            )
            raise SettingError("outcome", self.outcome.name, allowed)
        self._values = np.full(len(self.outcome.levels), np.nan)
        self._values[codes] = range(len(codes))
        self._ordered = [(self.outcome, code) for code in codes]
        self.family = self.family.for_levels([self.outcome.levels[code] for code in codes])

    def _read(self, table: Table) -> tuple[Sample, int]:
        if table not in self._samples:
            matrix, outcome = self.design.matrix(table), self._outcome(table)
            exposure = table.numbers(self.exposure.name) if self.exposure else np.ones(len(table))
            gaps = np.isnan(matrix)
            for name, term in self.covariates.terms.items():
                # Draws from a linear model would flatten a spline's or a product's effect.
                if self.options.missing == "impute" and self.is_plain(name):
                    gaps[:, self.design.places(term)] = False
            is_complete = ~(gaps.any(axis=1) | np.isnan(outcome) | np.isnan(exposure))
            is_possible = (exposure > 0) & self.family.is_valid(outcome)
            impossible = int(np.count_nonzero(is_complete & ~is_possible))
            if self.among:
                is_complete &= np.isin(np.arange(len(table)), self.among(table))
            offsets = np.log(np.where(is_possible, exposure, 1))
            rows = Sample.of(matrix, (outcome - self.centre) / self.spread, table.patients, offsets)
            self._samples[table] = rows.take(is_complete & is_possible), impossible
        return self._samples[table]

    def _outcome(self, table: Table) -> Floats:
        if self.event:
            return self.event.of(table)
        if self.outcome.type == "number":
            return table.numbers(self.outcome.name)
        return np.append(self._values, np.nan)[table.codes(self.outcome.name)]

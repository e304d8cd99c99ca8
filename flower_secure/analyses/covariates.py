"""A plan's covariates as the terms of a model for inference."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Annotated, Any, Self, cast

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from scipy.special import chdtrc, fdtrc

from flower_secure.analyses.analysis import MOST_TERMS, Role
from flower_secure.analyses.conditions import Condition
from flower_secure.analyses.disclosure import ESTIMATES, Disclosure, coarse_p
from flower_secure.analyses.estimates import Estimate
from flower_secure.errors import SettingError
from flower_secure.models.design import (
    INTERCEPT,
    Contrasts,
    Design,
    Floats,
    Number,
    Product,
    Spline,
    Term,
)
from flower_secure.models.survival import Z_95
from flower_secure.report.findings import Curves, Line
from flower_secure.setting_checks import require_within
from flower_secure.tables.cells import name_key
from flower_secure.tables.schema import Column

FEWER_TERMS = "use fewer covariates, or merge the levels of a category"
Level = tuple[Column, int]
"""A category and one of its codes."""
Factor = tuple[Column, int | None]
"""A level, or a number with None."""


class ProductOf(BaseModel):
    """A covariate whose effect depends on another."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    product: tuple[str, str]


class SplineOf(BaseModel):
    """A number whose effect is a curve."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    spline: str
    knots: Annotated[tuple[float, ...], Field(min_length=3, max_length=10)]


def _read_covariate(given: object) -> object:
    if isinstance(given, dict):
        return (SplineOf if "spline" in given else ProductOf).model_validate(given)
    return given


Covariate = Annotated[str | ProductOf | SplineOf, BeforeValidator(_read_covariate)]
Per = dict[str, Annotated[float, Field(gt=0, strict=True)]]
"""By column, how many of its units a printed estimate is for."""


def roles_of(covariates: Sequence[Covariate]) -> dict[str, Role]:
    """Say what each column among the covariates must be. A product's are there by themselves."""
    plain: dict[str, Role] = {each: "any" for each in covariates if isinstance(each, str)}
    return plain | {each.spline: "number" for each in covariates if isinstance(each, SplineOf)}


@dataclass(frozen=True, eq=False)
class Coefficients:
    """A fit in the columns' own units, unrounded. What is withheld has a value of NaN.

    `freedom` is that of Student's distribution, where that replaces the normal one. If the fit can
    be solved for its cells' counts, `cells` has the smallest that each value rests on.
    """

    names: Sequence[str]
    values: Floats
    covariance: Floats
    freedom: float | None = None
    cells: Sequence[float] = ()

    def of(self, names: Sequence[str]) -> Self:
        """Keep some."""
        places = [self.names.index(name) for name in names]
        covariance = self.covariance[np.ix_(places, places)]
        cells = [self.cells[at] for at in places] if self.cells else ()
        return type(self)(names, self.values[places], covariance, self.freedom, cells)

    def combined(self, names: Sequence[str], weights: Floats) -> Self:
        """Give weighted sums of them, a row of `weights` for each."""
        values = np.where(weights != 0, weights * self.values, 0).sum(axis=1)
        cells = np.where(weights != 0, self.cells, np.inf).min(1).tolist() if self.cells else ()
        return type(self)(names, values, weights @ self.covariance @ weights.T, self.freedom, cells)

    def printed(self, disclosure: Disclosure, figures: str = ESTIMATES) -> list[Estimate]:
        """Give the `estimates` as they may be printed among these `figures`."""
        return disclosure.estimates(self.estimates(), self.cells, figures)

    def estimates(self) -> list[Estimate]:
        """Give each one's interval and test."""
        errors = np.sqrt(np.diag(self.covariance))
        return [
            Estimate.withheld(n) if np.isnan(v) else Estimate.wald(n, v, se, self.freedom)
            for n, v, se in zip(self.names, self.values, errors, strict=True)
        ]

    def joint_p(self) -> float | None:
        """Test whether all of them are 0, by Wald's test."""
        if np.isnan(self.values).any() or len(self.names) > (self.freedom or np.inf):
            return None
        size, squares = len(self.names), self.values @ np.linalg.solve(self.covariance, self.values)
        if self.freedom is None:
            return float(chdtrc(size, squares))
        return float(fdtrc(size, self.freedom, squares / size))


class Covariates:
    """A term for each number, spline and product, and for each level but a category's reference.

    An exact fit takes numbers that are not standardised, so that the schema changes no digit of it.

    Attributes
    ----------
    design, terms
        The terms, without an intercept, and by the name of their column or product. A level that
        `include` rules out has none.
    references
        Each category's reference level, by column name. By default it is the first.
    levels, cells
        Every level that is in the model, the references too, and every pair that a product crosses.
    factors
        By name, what each column of the design is a product of. A name is not to be parsed.
    order
        The design's names, with each reference level before the others of its category.
    """

    def __init__(
        self,
        covariates: Sequence[Covariate],
        use: Callable[[str, str, Role], Column],
        reference: Mapping[str, str],
        include: Mapping[str, Sequence[str]],
        is_standardised: bool = True,
    ) -> None:
        roles = roles_of(covariates)
        self.columns = list(dict.fromkeys(use("covariates", *each) for each in roles.items()))
        chosen = {name_key(name): level for name, level in reference.items()}
        knots = {name_key(c.spline): c.knots for c in covariates if isinstance(c, SplineOf)}
        self.references: dict[str, str] = {}
        self.levels: list[Level] = []
        self.cells: list[tuple[Level, Level]] = []
        self.terms: dict[str, Term] = {}
        self.order: list[str] = []
        for column in self.columns:
            name, key = column.name, name_key(column.name)
            if key in knots:
                if (np.diff(knots[key]) <= 0).any():
                    raise SettingError("knots", list(knots[key]), "in rising order")
                self.terms[name] = Spline(column, knots[key])
            elif column.type == "number":
                self.terms[name] = Number(column, is_standardised)
            elif len(codes := included_codes(column, include)) < 2:
                allowed = "a column with two values or more in the study"
                raise SettingError("covariates", name, allowed)
            else:
                base = _code(column, codes, chosen.get(key, column.levels[codes[0]]))
                self.levels += [(column, code) for code in codes]
                self.references[name] = column.levels[base]
                self.terms[name] = Contrasts(column, codes, base)
                self.order.append(f"{name}: {column.levels[base]}")
            self.order += self.terms[name].names
        crossed: set[frozenset[Column]] = set()
        for pair in (each.product for each in covariates if isinstance(each, ProductOf)):
            first, second = (use("product", name, "any") for name in pair)
            if first == second or not {first, second} <= {*self.columns}:
                raise SettingError("product", list(pair), "two of the other covariates")
            if (both := frozenset([first, second])) not in crossed:
                crossed.add(both)
                term = Product(self.terms[first.name], self.terms[second.name])
                _require_distinct([*self.terms, name := f"{first.name} × {second.name}"])
                self.terms[name] = term
                self.order += term.names
            self.cells += [
                (a, b) for a, b in product(self.levels, repeat=2) if (a[0], b[0]) == (first, second)
            ]
        self.design = Design([*self.terms.values()])
        require_within("terms", len(self.design), MOST_TERMS, FEWER_TERMS)
        _require_distinct([INTERCEPT, *self.order])
        listed = (each for term in self.design.terms for each in _factors(term))
        self.factors = dict(zip(self.design.names, listed, strict=True))

    def columns_of(self, name: str) -> set[Column]:
        """Give the columns behind one of the design's names."""
        return {column for column, _ in self.factors[name]}

    def has_only_numbers(self, name: str) -> bool:
        """Tell whether one of the design's names has neither a level nor a spline in it."""
        return all(isinstance(self.terms[column.name], Number) for column in self.columns_of(name))

    def is_reference(self, level: Level) -> bool:
        """Tell whether a level is the one that its category's others are compared with."""
        column, code = level
        return self.references.get(column.name) == column.levels[code]

    def units_by_term(self, per: Per) -> dict[str, float | None]:
        """Give the units that `per` states for each term. Plain numbers without any have None."""
        stated = {name_key(name): size for name, size in per.items()}
        units: dict[str, float | None] = {}
        for name, factors in self.factors.items():
            if given := [stated[k] for c, _ in factors if (k := name_key(c.name)) in stated]:
                units[name] = math.prod(given)
            elif self.has_only_numbers(name):
                units[name] = None
        return units

    def check(self, reference: Mapping[str, str], per: Per) -> None:
        """Refuse keys that name a column which is not one of these."""
        for key, named, kind in (("reference", reference, Contrasts), ("per", per, Number)):
            known = {name_key(name) for name, t in self.terms.items() if isinstance(t, kind)}
            if odd := [name for name in named if name_key(name) not in known]:
                what = "a category" if kind is Contrasts else "a number"
                raise SettingError(key, odd[0], f"{what} among the covariates")

    def data(self, fit: Coefficients, disclosure: Disclosure) -> dict[str, Any]:
        """Give a fit's terms, a test of each column of several, and if it may, its covariance."""
        is_coarse = ESTIMATES in disclosure.gives_way
        several = {name: term for name, term in self.terms.items() if len(term.names) > 1}
        tests = {name: fit.of(term.names).joint_p() for name, term in several.items()}
        is_whole = not (is_coarse or np.isnan(fit.values).any())
        return {
            "reference": self.references,
            "terms": [each.as_data() for each in fit.printed(disclosure)],
            "joint_p": {name: coarse_p(p) if is_coarse else p for name, p in tests.items()},
            "covariance": fit.covariance.tolist() if is_whole else None,
        }

    def curves(
        self, fit: Coefficients, disclosure: Disclosure, measure: str, is_ratio: bool
    ) -> list[Curves]:
        """Draw each spline against its middle knot, with its band."""
        charts = []
        for name, term in self.terms.items():
            if not isinstance(term, Spline) or ESTIMATES in disclosure.gives_way:
                continue
            values, middle = (
                np.linspace(term.knots[0], term.knots[-1], 41),
                term.knots[len(term.knots) // 2],
            )
            rises = term.basis(values) - term.basis(np.array([middle]))
            curve = fit.of(term.names).combined([], rises)
            half = Z_95 * np.sqrt(np.diag(curve.covariance).clip(0))
            heights = curve.values + np.outer([0, -1, 1], half)
            if not np.isnan(heights).any():
                shown = np.exp(heights.clip(-50, 50)) if is_ratio else heights
                line, axis = Line("", values.tolist(), *shown.tolist()), f"{measure} against"
                charts.append(Curves(name, name, f"{axis} {middle:g}", [line], is_ratio=is_ratio))
        return charts

    def __str__(self) -> str:
        return ", ".join(
            f"{name} (a natural cubic spline)" if isinstance(term, Spline) else name
            for name, term in self.terms.items()
        )

    def units(self, figure: str) -> str:
        """Say what each `figure`, such as "ratio", compares."""
        levels = ", ".join(f"{name}: {level}" for name, level in self.references.items())
        has_numbers = any(isinstance(term, Number) for term in self.design.terms)
        sentences = [f"A number's {figure} is per unit, unless more are stated."] * has_numbers
        return " ".join(sentences + [f"The reference levels are {levels}."] * bool(levels))


def included_codes(column: Column, include: Mapping[str, Sequence[str]]) -> list[int]:
    """List the codes of a category's levels that the plan's `include` leaves."""
    allowed = np.ones(len(column.levels), bool)
    for name, rule in include.items():
        if name_key(name) == name_key(column.name):
            allowed &= Condition("include", column, rule).of_levels()
    return [int(code) for code in np.flatnonzero(allowed)]


def _factors(term: Term) -> list[list[Factor]]:
    if isinstance(term, Product):
        return [a + b for a in _factors(term.first) for b in _factors(term.second)]
    if isinstance(term, Contrasts):
        return [
            [(cast(Column, term.column), code)] for code in term.levels if code != term.reference
        ]
    assert isinstance(term, Number | Spline)
    return [[(cast(Column, term.column), None)] for _ in term.names]


def _require_distinct(names: Sequence[str]) -> None:
    """Results go by name, so one term would stand in for the other."""
    if again := [name for name, count in Counter(names).items() if count > 1]:
        raise SettingError(f"the covariate {again[0]!r} is named like another term: rename it")


def _code(column: Column, codes: Sequence[int], level: str) -> int:
    keys = {column.key(column.levels[code]): code for code in codes}
    if column.key(level) not in keys:
        levels = ", ".join(repr(column.levels[code]) for code in codes)
        raise SettingError("reference", level, f"a value of {column.name!r}: {levels}")
    return keys[column.key(level)]

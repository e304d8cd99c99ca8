"""A plan's covariates as the terms of a model for inference."""

from collections.abc import Mapping, Sequence

import numpy as np

from flower_secure.analyses.analysis import MOST_TERMS
from flower_secure.analyses.conditions import Condition
from flower_secure.errors import SettingError
from flower_secure.models.design import Contrasts, Design, Number, Term
from flower_secure.setting_checks import require_within
from flower_secure.tables.cells import name_key
from flower_secure.tables.schema import Column

FEWER_TERMS = "use fewer covariates, or merge the levels of a category"


class Covariates:
    """A term for each number, and for each level of a category but its reference.

    Attributes
    ----------
    design
        The terms, without an intercept. A level that `include` rules out has none. An exact fit
        takes numbers that are not standardised, so that the schema changes no digit of it.
    references
        Each category's reference level, by column name. By default it is the first.
    levels
        Every level that is in the model, the references too: its column and its code.
    """

    def __init__(
        self,
        columns: Sequence[Column],
        reference: Mapping[str, str],
        include: Mapping[str, Sequence[str]],
        is_standardised: bool = True,
    ) -> None:
        self.columns = list(dict.fromkeys(columns))
        chosen = {name_key(name): level for name, level in reference.items()}
        categories = {name_key(c.name) for c in self.columns if c.type == "category"}
        if odd := [name for name in reference if name_key(name) not in categories]:
            raise SettingError("reference", odd[0], "a category among the covariates")
        self.references: dict[str, str] = {}
        self.levels: list[tuple[Column, int]] = []
        terms: list[Term] = []
        for column in self.columns:
            if column.type == "number":
                terms.append(Number(column, is_standardised))
                continue
            if len(codes := included_codes(column, include)) < 2:
                allowed = "a column with two values or more in the study"
                raise SettingError("covariates", column.name, allowed)
            base = _code(column, codes, chosen.get(name_key(column.name), column.levels[codes[0]]))
            self.levels += [(column, code) for code in codes]
            self.references[column.name] = column.levels[base]
            terms.append(Contrasts(column, codes, base))
        self.design = Design(terms)
        require_within("terms", len(self.design), MOST_TERMS, FEWER_TERMS)

    def __str__(self) -> str:
        return ", ".join(column.name for column in self.columns)

    def units(self, figure: str) -> str:
        """Say what each `figure`, such as "ratio", compares."""
        levels = ", ".join(f"{name}: {level}" for name, level in self.references.items())
        has_numbers = any(column.type == "number" for column in self.columns)
        sentences = [f"A number's {figure} is per unit of its column."] * has_numbers
        return " ".join(sentences + [f"The reference levels are {levels}."] * bool(levels))


def included_codes(column: Column, include: Mapping[str, Sequence[str]]) -> list[int]:
    """List the codes of a category's levels that the plan's `include` leaves."""
    allowed = np.ones(len(column.levels), bool)
    for name, rule in include.items():
        if name_key(name) == name_key(column.name):
            allowed &= Condition("include", column, rule).of_levels()
    return [int(code) for code in np.flatnonzero(allowed)]


def _code(column: Column, codes: Sequence[int], level: str) -> int:
    keys = {column.key(column.levels[code]): code for code in codes}
    if column.key(level) not in keys:
        levels = ", ".join(repr(column.levels[code]) for code in codes)
        raise SettingError("reference", level, f"a value of {column.name!r}: {levels}")
    return keys[column.key(level)]

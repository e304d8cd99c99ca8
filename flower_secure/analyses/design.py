"""From covariates to the columns of a model."""

from collections.abc import Mapping, Sequence

import numpy as np

from flower_secure.analyses.analysis import MOST_TERMS
from flower_secure.analyses.conditions import Condition
from flower_secure.errors import SettingError
from flower_secure.setting_checks import require_within
from flower_secure.sums.bounded.rows import Floats
from flower_secure.tables.cells import name_key
from flower_secure.tables.schema import Column
from flower_secure.tables.table import Table

FEWER_TERMS = "use fewer covariates, or merge the levels of a category"


class Design:
    """A term for each number, and for each level of a category but its reference.

    A level that the plan's `include` rules out has no term.

    Attributes
    ----------
    terms, sources
        Each term's name, as in "age" or "arm: B", and its column.
    references
        Each category's reference level, by column name. By default it is the first.
    levels
        Every level that is in the model, the references too: its column and its code.
    centres, spreads
        Each term's usual value and size, from the public schema.
    """

    def __init__(
        self,
        columns: Sequence[Column],
        reference: Mapping[str, str],
        include: Mapping[str, Sequence[str]] | None = None,
        most_terms: int = MOST_TERMS,
    ) -> None:
        self.columns = list(dict.fromkeys(columns))
        chosen = {name_key(name): level for name, level in reference.items()}
        categories = {name_key(c.name) for c in self.columns if c.type == "category"}
        if odd := [name for name in reference if name_key(name) not in categories]:
            raise SettingError("reference", odd[0], "a category among the covariates")
        self.references: dict[str, str] = {}
        self.levels: list[tuple[Column, int]] = []
        rules = {name_key(name): listed for name, listed in (include or {}).items()}
        self._terms: list[tuple[Column, int | None]] = []
        for column in self.columns:
            if column.type == "number":
                self._terms.append((column, None))
                continue
            codes = _included(column, rules.get(name_key(column.name)))
            base = _place(column, codes, chosen.get(name_key(column.name), column.levels[codes[0]]))
            self.levels += [(column, at) for at in codes]
            self.references[column.name] = column.levels[base]
            self._terms += [(column, at) for at in codes if at != base]
        require_within("terms", len(self._terms), most_terms, FEWER_TERMS)
        self.sources = [column for column, _ in self._terms]
        self.terms = [
            c.name if at is None else f"{c.name}: {c.levels[at]}" for c, at in self._terms
        ]
        scales = np.array([_scale(*term) for term in self._terms]).reshape(-1, 2)
        self.centres, self.spreads = scales.T

    def matrix(self, table: Table) -> Floats:
        """Give each row's terms in their own units, with NaN where a value is missing."""
        matrix = np.empty((len(table), len(self._terms)), order="F")
        for place, (column, level) in enumerate(self._terms):
            if level is None:
                matrix[:, place] = table.numbers(column.name)
            else:
                codes = table.codes(column.name)
                matrix[:, place] = np.where(codes < 0, np.nan, codes == level)
        return matrix


def number_scale(column: Column) -> tuple[float, float]:
    """Return a number's public centre and spread."""
    low, high = column.bounds
    centre = (low + high) / 2 if column.centre is None else column.centre
    return centre, column.spread or (high - low) / 4


def _scale(column: Column, level: int | None) -> tuple[float, float]:
    if level is None:
        return number_scale(column)
    share = column.shares[level] if column.shares else 1 / len(column.levels)
    # A share is a round figure, and may be 0.
    share = min(max(share, 0.025), 0.975)
    return share, (share * (1 - share)) ** 0.5


def _included(column: Column, rule: Sequence[str] | None) -> list[int]:
    codes = list(range(len(column.levels)))
    if rule is not None:
        codes = np.flatnonzero(Condition("include", column, rule).of_levels()).tolist()
    if len(codes) < 2:
        raise SettingError(
            "covariates", column.name, "a column with two values or more in the study"
        )
    return codes


def _place(column: Column, codes: Sequence[int], level: str) -> int:
    keys = {column.key(column.levels[at]): at for at in codes}
    if column.key(level) not in keys:
        levels = ", ".join(repr(column.levels[at]) for at in codes)
        raise SettingError("reference", level, f"a value of {column.name!r}: {levels}")
    return keys[column.key(level)]

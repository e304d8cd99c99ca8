"""Which values of a column count: as included, or as the outcome. They are data, never code."""

import operator
import re
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator

from flower_secure.errors import SettingError
from flower_secure.tables.cells import is_number, value_key
from flower_secure.tables.outcomes import YES_NO, answers_of, default_event, known_levels
from flower_secure.tables.schema import Column
from flower_secure.tables.table import Table

_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_COMPARISON = re.compile(r"([<>]=?) *([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)")


def _as_texts(given: object) -> object:
    values = given if isinstance(given, list | tuple) else [given]
    return [str(value) if isinstance(value, int | float) else value for value in values]


Values = Annotated[tuple[str, ...], BeforeValidator(_as_texts)]
"""One value or comparison, or a list of them, as text or as numbers."""


class Condition:
    """Holds for a value that is listed, or that meets all the comparisons, such as ">=18".

    With nothing listed, it holds for the yes of a yes-or-no column.
    """

    def __init__(self, key: str, column: Column, listed: Sequence[str]) -> None:
        self.column, self.is_known = column, np.ones(len(column.levels), bool)
        levels = set(map(column.key, column.levels))
        answers = [*map(column.key, answers_of(column))]
        self.listed = tuple(listed) or _yes_of(key, column, answers)
        self._values, self._comparisons = [], []
        are_numbers = all(map(is_number, map(value_key, answers)))
        for text in self.listed:
            rule, wanted = _COMPARISON.fullmatch(text.strip()), column.key(text)
            # A drafted schema lacks the yes of an event that never happened.
            is_unseen = any(wanted in pair and {*answers} < pair for pair in YES_NO if answers)
            if wanted in levels or is_unseen or (column.type == "number" and is_number(wanted)):
                self._values.append(wanted)
            elif rule and are_numbers:
                self._comparisons.append((_COMPARISONS[rule[1]], float(rule[2])))
            else:
                values = ", ".join(map(repr, column.levels)) or "a comparison such as '>=18'"
                raise SettingError(key, text, f"a value of {column.name!r}: {values}")
        if self._comparisons and column.other:
            allowed = f"a list of values, since {column.name!r} pools its rare ones as other"
            raise SettingError(key, list(self.listed), allowed)

    def __str__(self) -> str:
        joint = " or " if self._values else " and "
        return f"{self.column.name} {'is ' * bool(self._values)}{joint.join(self.listed)}"

    def of(self, table: Table) -> NDArray[np.float64]:
        """Give 1 where it holds, 0 where it does not, and NaN where the value is missing."""
        if self.column.type == "number":
            numbers = table.numbers(self.column.name)
            holds = np.isin(numbers, [float(value) for value in self._values])
            return np.where(np.isnan(numbers), np.nan, holds | self._compares(numbers))
        of_levels = np.where(self.is_known, self.of_levels(), np.nan)
        return np.append(of_levels, np.nan)[table.codes(self.column.name)]

    def of_levels(self) -> NDArray[np.bool_]:
        """Mark the levels of a category for which it holds."""
        keys = list(map(self.column.key, self.column.levels))
        numbers = np.array([float(key) if is_number(key) else np.nan for key in keys])
        return np.isin(keys, self._values) | self._compares(numbers)

    def _compares(self, numbers: NDArray[np.float64]) -> NDArray[np.bool_]:
        met = np.full(numbers.shape, bool(self._comparisons))
        for compare, limit in self._comparisons:
            met &= compare(numbers, limit)
        return met


class Event(Condition):
    """An outcome. Each value is the event, a non-event or missing, and none is so by accident."""

    def __init__(
        self, column: Column, positive: Sequence[str], has_censoring: bool = False
    ) -> None:
        super().__init__("positive", column, positive)
        self.is_known = known_levels(column, self.listed, has_censoring)


def _yes_of(key: str, column: Column, answers: Sequence[str]) -> tuple[str, ...]:
    if key == "positive" and (event := default_event(column.name, answers)):
        return (event,)
    raise SettingError(key, None, f"the values of {column.name!r} that count as yes")

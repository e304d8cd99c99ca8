"""Who is in a study: its `include` rules, and the count of those whom each one leaves out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from flower_secure.analyses.analysis import Analysis, Coordination, Role, StudyOptions, find_column
from flower_secure.analyses.conditions import Condition
from flower_secure.analyses.derive import Derived, lineage
from flower_secure.analyses.disclosure import is_small
from flower_secure.analyses.overlap import Basis
from flower_secure.analyses.query import Query
from flower_secure.errors import SettingError
from flower_secure.models.design import Marks
from flower_secure.report.findings import Findings, show_count
from flower_secure.sums.bounded.inquiry import Protection, Sum
from flower_secure.sums.bounded.rows import Bins, Rows
from flower_secure.tables.schema import Column, Schema
from flower_secure.tables.table import Table

# A noised count is taken for more than nobody beyond so many deviations.
_SEEN = 3


class CohortOptions(StudyOptions):
    """The plan's `include`."""

    def roles(self) -> Mapping[str, Role]:
        return dict.fromkeys(self.include, "any")


class Cohort(Analysis[CohortOptions]):
    """The one analysis that is given all the rows. A missing value meets no rule."""

    options_type, bases = CohortOptions, ()
    releases = "how many patients each rule of include leaves out"

    def __init__(self, options: CohortOptions, schema: Schema, protection: Protection) -> None:
        super().__init__(options, schema, protection)
        self.rules = [
            Condition("include", self.use("include", name), values)
            for name, values in options.include.items()
        ]
        self.queries = [Query("", [0], self._places, len(self.rules) + 1)]

    def included(self, table: Table) -> Table:
        """Keep the rows that meet every rule."""
        return table.take(np.flatnonzero(self._rules_met(table) == len(self.rules)))

    def coordinate(self) -> Coordination[Findings]:
        """Count the patients by the first rule that they fail."""
        (total,) = yield [self.queries[0].ask()]
        counts, least = total.values.copy(), self.options.min_cell
        if self.is_exact:
            # Those left out are in no analysis, so no difference gives their number.
            counts[-1] = self.disclosure.count(counts[-1])
        # No total of the files is printed, so a hidden count cannot be had by subtraction.
        shown = (counts >= least) | (np.rint(counts) == 0) | (not self.is_exact)
        texts = [show_count(count, least, total.deviation) for count in counts]
        numbers = [max(0, round(n)) if ok else None for n, ok in zip(counts, shown, strict=True)]
        reasons = [f"Not: {rule}" for rule in self.rules]
        data = {"included": numbers[-1], "excluded": dict(zip(reasons, numbers, strict=False))}
        methods = f"Patients were included if {', and '.join(map(str, self.rules))}."
        return Findings(data, excluded=list(zip(reasons, texts, strict=False)), methods=methods)

    def _places(self, table: Table) -> Rows:
        """A patient counts where their best row does: as included, if any row is."""
        owners = np.unique(table.patients, return_inverse=True)[1]
        best = np.zeros(len(table), np.intp)
        np.maximum.at(best, owners, self._rules_met(table))
        return Bins(np.where(table.is_first_row(), best[owners], -1)[:, None])

    def _rules_met(self, table: Table) -> NDArray[np.intp]:
        """Count, for each row, the rules that it meets before one that it does not."""
        met = np.array([rule.of(table) == 1 for rule in self.rules])
        return np.asarray(np.logical_and.accumulate(met).sum(axis=0))


class Selection:
    """An analysis's own `include`. The analysis is given these rows, and knows of no others."""

    def __init__(self, schema: Schema, include: Mapping[str, Sequence[str]]) -> None:
        self.rules = [
            Condition("include", find_column(schema, "include", name), values)
            for name, values in include.items()
        ]
        self._taken: WeakKeyDictionary[Table, Table] = WeakKeyDictionary()

    def __str__(self) -> str:
        return ", and ".join(map(str, self.rules))

    def joined(self, wider: Mapping[str, Sequence[str]], schema: Schema) -> dict[str, Any]:
        """Give the plan's `include` with the levels that these rules rule out taken away."""
        joined = {name: list(values) for name, values in wider.items()}
        for rule in (rule for rule in self.rules if rule.column.levels):
            column, is_left = rule.column, rule.of_levels()
            for name in [name for name in joined if schema.column(name) == column]:
                is_left &= Condition("include", column, joined.pop(name)).of_levels()
            if not is_left.any():
                raise SettingError("include", column.name, "left some value by the plan's include")
            joined[column.name] = [column.levels[code] for code in np.flatnonzero(is_left)]
        return joined

    def holds(self, table: Table) -> Marks:
        """Mark the rows that meet every rule."""
        return np.asarray(np.all([rule.of(table) == 1 for rule in self.rules], axis=0))

    def of(self, table: Table) -> Table:
        """Keep those rows, as the same object each time, since analyses cache by it."""
        if self.rules and table not in self._taken:
            self._taken[table] = table.take(np.flatnonzero(self.holds(table)))
        return self._taken.get(table, table)

    def widened(self, basis: Basis) -> Basis:
        """Make one of the analysis's bases take the table of the whole plan."""
        if not self.rules:
            return basis
        crossed = basis.crossed

        def rows(table: Table) -> NDArray[Any]:
            return np.asarray(np.flatnonzero(self.holds(table))[basis.rows(self.of(table))])

        def parts(table: Table) -> NDArray[Any]:
            assert callable(crossed)
            values = np.zeros(len(table))
            values[self.holds(table)] = crossed(self.of(table))
            return values

        return replace(basis, rows=rows, crossed=parts if callable(crossed) else crossed)


class LeftOut:
    """One sum of two kinds of count, among the patients whom the plan includes.

    They are those whom an analysis's own `include` leaves out, and those with a value for which a
    derived column has none.
    """

    def __init__(self, selections: Mapping[str, Selection], columns: Sequence[Column]) -> None:
        self._selections = {name: each for name, each in selections.items() if each.rules}
        self._derived = [c for c in lineage(columns) if isinstance(c, Derived) and c.outside]
        self._marks = [partial(_has_no_row, each) for each in self._selections.values()]
        self._marks += [partial(_has_a_row, column.is_outside) for column in self._derived]
        self.query = Query("", [0], self._places, len(self), len(self) ** 0.5)
        # An analysis counts its missing values among the rows that it is given.
        self.bases = [Basis(each.holds) for each in self._selections.values()]
        self.bases += map(Basis, self._marks)

    def __len__(self) -> int:
        return len(self._marks)

    def noted(self, name: str, analysis: Analysis[Any], found: Findings, total: Sum) -> Findings:
        """Add to an analysis's findings the counts that concern it."""
        least, noise, warnings = analysis.options.min_cell, total.deviation, [*found.warnings]
        counts = [max(0, analysis.disclosure.count(count)) for count in total.values]
        used = {column.name for column in lineage(analysis.columns)}
        for column, count in zip(self._derived, counts[len(self._selections) :], strict=True):
            if column.name in used and count > _SEEN * noise:
                warnings.append(
                    f"{column.name} is missing where {column.outside}, as it is for "
                    f"{show_count(count, least, noise)} of the study's patients."
                )
        if name not in self._selections:
            return replace(found, warnings=warnings)
        rules, count = self._selections[name], counts[list(self._selections).index(name)]
        is_hidden = not noise and is_small(count, least)
        return replace(
            found,
            data={**found.data, "not_included": None if is_hidden else count},
            excluded=[(f"Not: {rules}", show_count(count, least, noise)), *found.excluded],
            methods=f"This analysis included patients only if {rules}. {found.methods}",
            warnings=warnings,
        )

    def _places(self, table: Table) -> Rows:
        marks = np.column_stack([mark(table) for mark in self._marks])
        return Bins(np.where(marks & table.is_first_row()[:, None], np.arange(len(self)), -1))


def _has_a_row(marks: Callable[[Table], Marks], table: Table) -> Marks:
    return np.isin(table.patients, table.patients[marks(table)])


def _has_no_row(selection: Selection, table: Table) -> Marks:
    return ~_has_a_row(selection.holds, table)

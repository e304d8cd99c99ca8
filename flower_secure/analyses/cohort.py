"""Who is in a study: its `include` rules, and the count of those whom each one leaves out."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from flower_secure.analyses.analysis import Analysis, Coordination, Role, StudyOptions
from flower_secure.analyses.conditions import Condition
from flower_secure.analyses.query import Query
from flower_secure.report.findings import Findings, show_count
from flower_secure.sums.bounded.inquiry import Protection
from flower_secure.sums.bounded.rows import Bins, Rows
from flower_secure.tables.schema import Schema
from flower_secure.tables.table import Table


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

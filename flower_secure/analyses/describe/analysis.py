"""The kind `describe`: its keys, and its findings."""

from collections.abc import Mapping, Sequence

from flower_secure.analyses.analysis import (
    MOST_GROUPS,
    Analysis,
    Coordination,
    Role,
    Size,
    StudyOptions,
)
from flower_secure.analyses.describe.cells import Cells
from flower_secure.analyses.describe.exact import ExactMethod
from flower_secure.analyses.describe.forecast import forecast_lines
from flower_secure.analyses.describe.listing import list_table
from flower_secure.analyses.describe.noised import NoisedMethod
from flower_secure.analyses.describe.quantiles import BINS, QUARTILES
from flower_secure.analyses.describe.summary import TableOne
from flower_secure.analyses.design import Design
from flower_secure.analyses.statistics import MOST_CELLS
from flower_secure.errors import SettingError
from flower_secure.report.findings import Findings
from flower_secure.setting_checks import require_within
from flower_secure.sums.bounded.inquiry import Ask, Protection, Shape
from flower_secure.sums.bounded.rows import Rows
from flower_secure.tables.schema import Schema
from flower_secure.tables.table import Table

MOST_MEANS = 1000


class DescribeOptions(StudyOptions):
    """docs/reference/describe.md explains each key."""

    columns: tuple[str, ...] = ()
    by: str | None = None
    reference: str | None = None

    def roles(self) -> Mapping[str, Role]:
        roles: dict[str, Role] = dict.fromkeys(self.columns, "any")
        if self.by is not None:
            roles[self.by] = "category"
        return roles


class Describe(Analysis[DescribeOptions]):
    """Table 1. Each patient counts once, by the first of their included rows."""

    options_type = DescribeOptions
    releases = "for each group, counts of each column's values, and numbers' sums and histograms"

    def __init__(self, options: DescribeOptions, schema: Schema, protection: Protection) -> None:
        super().__init__(options, schema, protection)
        by = None if options.by is None else self.use("by", options.by, "category")
        names = options.columns or [column.name for column in schema.feature_columns]
        columns = [c for c in dict.fromkeys(self.use("columns", name) for name in names) if c != by]
        if not columns:
            raise SettingError("columns", list(names), "one readable column or more, besides by")
        self._cells = cells = Cells(columns, by)
        means, remedy = len(cells.numbers) * len(cells.groups), "describe fewer columns or groups"
        require_within("groups", len(cells.groups) - 1, MOST_GROUPS, "merge the levels of by")
        require_within("counts", cells.length, MOST_CELLS, remedy)
        require_within("means", means, MOST_MEANS, remedy)
        # Each number is asked for its moments, and for a histogram around each quartile.
        self.size = Size(cells.length + means * len(QUARTILES) * BINS, 2 * len(cells.numbers) + 1)
        reference = 0
        if options.reference is not None:
            if by is None:
                raise SettingError("reference", options.reference, "left out, as there is no by")
            reference = by.levels.index(
                Design([by], {by.name: options.reference}, None, MOST_GROUPS).references[by.name]
            )
        self._method = (
            ExactMethod(cells, reference, options.min_cell)
            if self.is_exact
            else NoisedMethod(cells, reference)
        )
        self.most_steps = self._method.most_steps

    def coordinate(self) -> Coordination[Findings]:
        table = yield from self._method.coordinate()
        columns, by = self._cells.columns, self._cells.by
        listing = list_table(table, columns, by, self.options.min_cell if self.is_exact else None)
        data, methods = table.as_data(columns, by), self._methods(table)
        return Findings(data, [listing], methods=methods, warnings=table.warnings)

    def shape(self, ask: Ask) -> Shape:
        return self._method.shape(ask)

    def contribute(self, ask: Ask, table: Table) -> Rows:
        return self._method.contribute(ask, table)

    def forecast(self, exact: Findings, noised: Sequence[Findings]) -> list[str]:
        return forecast_lines(exact.data, [trial.data for trial in noised])

    def _methods(self, table: TableOne) -> str:
        sentences = [
            "Each patient was described once, by their first included row at their hospital."
            if self.schema.patient_column
            else "Each row was taken to be one patient.",
            "Categories are given as counts and percentages, and numbers as means with standard "
            "deviations and medians with interquartile ranges, of the values that were recorded.",
        ]
        if self._cells.by is not None and len(table.groups) > 1:
            sentences.append(
                f"Groups by {self._cells.by.name} were compared with the group "
                f"{table.groups[table.reference].label} by standardised differences, for "
                "categories as Yang and Dalton (2012) define them."
            )
        if self.is_exact:
            sentences.append(
                "Quartiles came from pooled histograms, to within a thousandth of each column's "
                f"range. Counts under {self.options.min_cell} were suppressed, with enough others "
                "that they cannot be had by subtraction."
            )
        else:
            sentences.append(
                "Numbers were clipped to ranges set in the schema, and quartiles came from pooled "
                "histograms. Each figure is given with a 95% margin for the privacy noise, and "
                "those that the noise swamped were withheld."
            )
        return " ".join(sentences)

"""Joint statistics: a question as a study of one Table 1, and that table as a list of figures."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from flower_secure.analyses.describe.analysis import Describe
from flower_secure.analyses.describe.table import MISSING, Cells
from flower_secure.analyses.study.plan import EXACT, FORMAT, StudyPlan
from flower_secure.analyses.study.study import Study, as_findings
from flower_secure.errors import SettingError
from flower_secure.setting_checks import require_count, require_delta, require_positive
from flower_secure.sums.bounded.inquiry import Protection
from flower_secure.sums.bounded.layout import MOST_PATIENTS
from flower_secure.tables.schema import Column, Schema

STATISTICS = "statistics"
EVERYONE = "all"


class Figure(NamedTuple):
    """One statistic. The value is None where it is suppressed."""

    group: str
    column: str
    statistic: str
    value: float | None


@dataclass(frozen=True, kw_only=True)
class Question:
    """The statistics of some columns, over patients: each one's first row counts.

    Parameters
    ----------
    columns
        By default, all that a model would see. The label's incidence is always included.
    by
        A category column whose values are the groups.
    bins
        Equal parts of each number's public range.
    min_cell
        No figure is shown that rests on fewer patients.
    epsilon, delta
        If `epsilon` is given, each site adds Gaussian noise for it, per patient.
    exact
        Asks for figures without noise. A question needs either this or `epsilon`.
    """

    columns: tuple[str, ...] = ()
    by: str | None = None
    bins: int = 5
    min_cell: int = 10
    epsilon: float | None = None
    delta: float = 1e-5
    exact: bool = False

    def __post_init__(self) -> None:
        require_count("bins", self.bins)
        require_count("min-cell", self.min_cell)
        require_delta(self.delta)
        if self.epsilon is not None:
            require_positive("epsilon", self.epsilon)


def of_question(question: Question, schema: Schema) -> Study:
    """Return the study that answers a question, with local noise."""
    if question.exact != (question.epsilon is None):
        allowed = "a number, or else left out with --exact (in Python, exact=True) for no noise"
        raise SettingError("epsilon", question.epsilon, allowed)
    by = None if question.by is None else _feature(schema, "by", question.by).name
    named = [_feature(schema, "column", name) for name in question.columns]
    columns = [*([schema.label_column] if schema.label else []), *(named or schema.feature_columns)]
    table = {"name": STATISTICS, "kind": "describe", "by": by, "columns": [c.name for c in columns]}
    table["rows"] = "first"
    keys = {"format": FORMAT, "title": STATISTICS, "epsilon": EXACT, "analysis": [table]}
    plan = StudyPlan.model_validate(keys | {"min-cell": min(int(question.min_cell), MOST_PATIENTS)})
    protection = Protection(epsilon=question.epsilon, delta=question.delta)
    return Study(plan, schema, protection, STATISTICS, bins=int(question.bins))


def figures_of(study: Study, results: Mapping[str, Any]) -> list[Figure]:
    """List each group's patients, incidence, means, variances and counts, from `Study.run`."""
    data, cells = (
        as_findings(results)[STATISTICS].data,
        cast(Describe, study.analyses[STATISTICS]).cells,
    )
    groups = {EVERYONE: data}
    if cells.by is not None:
        groups = {name: data.get("groups", {}).get(name, {}) for name in cells.groups}
    return [
        Figure(name, *figure)
        for name, group in groups.items()
        for figure in _figures(group, cells, study.given_schema, study.plan.min_cell)
    ]


def _figures(
    group: Mapping[str, Any], cells: Cells, schema: Schema, least: int
) -> Iterator[tuple[str, str, float | None]]:
    def shown(count: float | None) -> float | None:
        return None if count is None or count < least else count

    yield "", "patients", (patients := shown(group.get("n")))
    for column in cells.columns:
        found = group.get("columns", {}).get(column.name, {})
        entries = found.get("levels", {}) | {MISSING: found.get("missing", {})}
        counts = {n: entries.get(n, {}).get("n") for n in (*cells.levels(column), MISSING)}
        if schema.label and column == schema.label_column:
            for name, count in _classes(schema, counts, patients or 0):
                rate = count / patients if patients and count and shown(count) else None
                yield schema.label, f"incidence of {name}", rate
            continue
        if column.type == "number":
            yield column.name, "mean", (mean := found.get("mean") if patients else None)
            sd = None if mean is None else found["sd"]
            yield column.name, "variance", None if sd is None else sd**2
        yield from ((column.name, f"count: {name}", shown(n)) for name, n in counts.items())


def _classes(
    schema: Schema, counts: Mapping[str, Any], patients: float
) -> list[tuple[str, float | None]]:
    """Count the label's classes: of two, only the positive one."""
    label, classes = schema.label_column, schema.classes
    if not schema.positive:
        return [(name, counts[name]) for name in classes[len(classes) == 2 :]]
    keys = set(map(label.key, schema.positive))
    positive, negative = (
        [counts[level] for level in label.levels if (label.key(level) in keys) == side]
        for side in (True, False)
    )
    if None not in positive:
        return [(classes[1], sum(positive))]
    return [(classes[1], None if None in negative else max(0, patients - sum(negative)))]


def _feature(schema: Schema, setting: str, name: str) -> Column:
    if (column := schema.column(name)) not in schema.feature_columns:
        raise SettingError(setting, name, "a number or category, and no identifier or label")
    return column

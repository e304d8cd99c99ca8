"""Table 1: its cells, the figures that may be printed, and how a journal lays them out."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from flower_secure.analyses.disclosure import Disclosure, to_step
from flower_secure.errors import AnalysisError
from flower_secure.report.findings import Listing
from flower_secure.sums.bounded.rows import Bins, Floats
from flower_secure.tables.schema import Column
from flower_secure.tables.table import Table

MISSING = "(missing)"
QUARTILES = {"q1": 0.25, "median": 0.5, "q3": 0.75}
# An em space, which a page does not collapse.
_INDENT = "\u2003"
_HIDDEN, _SWAMPED, _NONE = "†", "‡", "—"


class Cells:
    """A block of counts for each column, with a row for each value and a column for each group.

    The last row counts the missing, and a number has only one other, or else one for each of `bins`
    equal parts of its range. The last group is of those whose `by` is missing.
    """

    def __init__(
        self, columns: Sequence[Column], by: Column | None, bins: int, must_agree: bool
    ) -> None:
        self.columns, self.by, self.bins, self.must_agree = columns, by, bins, must_agree
        self.numbers = [column for column in columns if column.type == "number"]
        self.groups = ("",) if by is None else (*by.levels, MISSING)
        self.heights = [
            1 + (max(1, bins) if c.type == "number" else len(c.levels)) for c in columns
        ]
        self.length = len(self.groups) * sum(self.heights)
        self._known: WeakKeyDictionary[Table, NDArray[np.intp]] = WeakKeyDictionary()

    def levels(self, column: Column) -> Sequence[str]:
        """Name the values whose counts are printed."""
        if column.type == "category":
            return column.levels
        edges = np.linspace(*column.bounds, self.bins + 1)
        return [f"{low:g} to {high:g}" for low, high in pairwise(edges)]

    def group_of(self, table: Table) -> NDArray[np.intp]:
        """Give the group of each patient's first row, and -1 for their other rows."""
        if table not in self._known:
            codes = 0 if self.by is None else table.codes(self.by.name) % len(self.groups)
            self._known[table] = np.where(table.is_first_row(), codes, -1).astype(np.intp)
        return self._known[table]

    def places(self, table: Table) -> Iterator[NDArray[np.intp]]:
        """Give, column by column, each row's place among all the counts, or -1."""
        groups, start = self.group_of(table), 0
        for column, height in zip(self.columns, self.heights, strict=True):
            if column.type == "number":
                (low, high), bins = column.bounds, height - 1
                share = (table.numbers(column.name).clip(low, high) - low) / (high - low)
                values = np.nan_to_num(np.minimum(share * bins, bins - 1), nan=bins).astype(np.intp)
            else:
                values = table.codes(column.name).astype(np.intp) % height
            yield np.where(groups < 0, -1, (start + values) * len(self.groups) + groups)
            start += height

    def conflicts(self, table: Table) -> Bins:
        """Count a patient at the first column, or else `by`, in which their rows differ."""
        _, firsts, owners = np.unique(table.patients, return_index=True, return_inverse=True)
        places = np.full(len(table), -1)
        for at, column in [*enumerate(self.columns), (len(self.columns), self.by)][::-1]:
            if column is None:
                continue
            values = np.array(
                (table.numbers if column.type == "number" else table.codes)(column.name), float
            )
            is_known = values >= 0 if column.type == "category" else ~np.isnan(values)
            places[firsts[owners[is_known & (values != values[firsts[owners]])]]] = at
        return Bins(places[:, None])

    def require_agreement(self, conflicts: NDArray[np.bool_]) -> None:
        """Stop if patients' rows differ in the marked columns, the last of which is `by`."""
        pairs = zip([*self.columns, self.by], conflicts, strict=True)
        if names := [repr(column.name) for column, differs in pairs if column and differs]:
            raise AnalysisError(
                f"some patients' rows differ in {', '.join(names)}: keep one row each with "
                'include, or sort the files and set rows = "first"'
            )

    def blocks(self, counts: Floats) -> list[Floats]:
        """Cut the counts into their blocks."""
        return np.split(counts.reshape(-1, len(self.groups)), np.cumsum(self.heights)[:-1])


class Estimate(NamedTuple):
    """A figure, or NaN if it is not given. Its noise is within ± `margin` 19 times in 20."""

    value: float = math.nan
    margin: float = 0.0

    @property
    def is_known(self) -> bool:
        return math.isfinite(self.value)


class Count(NamedTuple):
    """Patients, and their share of the group. Where noise swamps them, there is only `at_most`."""

    n: Estimate = Estimate()
    percent: Estimate = Estimate()
    at_most: int | None = None


@dataclass
class Summary:
    """One column in one group. `hidden` counts together the values that are hidden one by one.

    An exact number's `size` counts its values, and `digits` are the decimals that it was cut to.
    """

    missing: Count
    levels: Sequence[Count] = ()
    hidden: Count | None = None
    figures: dict[str, Estimate] = field(default_factory=dict)
    size: float = 0.0
    digits: tuple[int, int] | None = None

    def __getitem__(self, name: str) -> Estimate:
        return self.figures.get(name, Estimate())


class Group(NamedTuple):
    """A column of the printed table."""

    label: str
    n: Estimate
    summaries: Sequence[Summary]


@dataclass(frozen=True)
class TableOne:
    """Each group's "smd" figures compare it with the group at `reference`."""

    overall: Group
    groups: Sequence[Group]
    reference: int
    warnings: Sequence[str]

    def cut_digits(self, disclosure: Disclosure) -> None:
        """Keep of each exact figure only what is printed. More could be solved for hidden ones."""
        for at in range(len(self.overall.summaries)):
            if disclosure.base > 1:
                self._forget_hidden_totals(at, disclosure.least)
            digits, finer = _digits(self.overall.summaries[at])
            fewest = min(g.summaries[at].size or math.inf for g in (self.overall, *self.groups))
            for group in (self.overall, *self.groups):
                summary = group.summaries[at]
                spread = max(0.0, summary["sd"].value, self.overall.summaries[at]["sd"].value)
                coarse = disclosure.step(spread, summary.size or 1)
                steps = dict.fromkeys(QUARTILES, max(10.0**-finer, coarse))
                steps |= dict.fromkeys(("mean", "sd"), max(10.0**-digits, coarse))
                steps["smd"] = max(0.01, disclosure.step(1, fewest))
                for name, figure in summary.figures.items():
                    summary.figures[name] = Estimate(to_step(figure.value, steps[name]))
                summary.missing, summary.levels = (
                    _cut(summary.missing),
                    [*map(_cut, summary.levels)],
                )
                summary.hidden, summary.digits = (
                    summary.hidden and _cut(summary.hidden),
                    (digits, finer),
                )

    def _forget_hidden_totals(self, at: int, least: int) -> None:
        """Let a column tell of its hidden values only what the printed counts leave over.

        A model's digits may give one of them, and then the edge of their total's rounding could
        give the other.
        """
        for group in self.groups:
            pair, summary = (group, self.groups[self.reference]), group.summaries[at]
            own = [each.summaries[at] for each in pair]
            if summary["smd"].is_known and any(each.hidden for each in own):
                counts = np.array([[c.n.value for c in (*s.levels, s.missing)] for s in own])
                is_shown = np.isfinite(counts).all(axis=0)
                rest = [each.n.value for each in pair] - counts[:, is_shown].sum(axis=1)
                printed = np.column_stack([counts[:, :-1][:, is_shown[:-1]], rest.clip(least)])
                summary.figures["smd"] = difference_of_shares(printed)
        for group in (self.overall, *self.groups):
            group.summaries[at].hidden = None

    def as_data(self, cells: Cells) -> dict[str, Any]:
        """Return the entry in results.json."""
        groups = {group.label: _group_data(group, cells) for group in self.groups}
        reference = self.groups[self.reference].label if len(self.groups) > 1 else None
        overall = _group_data(self.overall, cells)
        return overall | {
            "by": cells.by and cells.by.name,
            "reference": reference,
            "groups": groups,
        }


def _cut(count: Count) -> Count:
    return count._replace(percent=Estimate(to_step(count.percent.value, 0.1)))


def _group_data(group: Group, cells: Cells) -> dict[str, Any]:
    pairs = zip(cells.columns, group.summaries, strict=True)
    columns = {c.name: _summary_data(c, cells.levels(c), summary) for c, summary in pairs}
    return _entries(n=group.n) | {"columns": columns}


def _summary_data(column: Column, levels: Sequence[str], summary: Summary) -> dict[str, Any]:
    names = ("mean", "sd", *QUARTILES) if column.type == "number" else ()
    data = _entries(**dict.fromkeys(names, Estimate()) | summary.figures)
    if levels:
        data["levels"] = dict(zip(levels, map(_count_data, summary.levels), strict=True))
    if summary.hidden is not None:
        data["hidden"] = _count_data(summary.hidden)
    return data | {"missing": _count_data(summary.missing)}


def _count_data(count: Count) -> dict[str, Any]:
    limit = {} if count.at_most is None else {"at_most": count.at_most}
    return _entries(n=count.n, percent=count.percent) | limit


def _entries(**figures: Estimate) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for name, figure in figures.items():
        entries[name] = figure.value if figure.is_known else None
        if figure.is_known and figure.margin:
            entries[f"{name}_margin"] = figure.margin
    return entries


def difference_of_means(group: Summary, reference: Summary) -> Estimate:
    """Divide the difference of the means by the root of the mean of the two variances."""
    means, sds = zip(*((each["mean"], each["sd"]) for each in (group, reference)), strict=True)
    variance = (sds[0].value ** 2 + sds[1].value ** 2) / 2
    if not variance > 0:
        return Estimate()
    value = (means[0].value - means[1].value) / variance**0.5
    noise = [mean.margin / variance**0.5 for mean in means]
    noise += [value * sd.value * sd.margin / (2 * variance) for sd in sds]
    return Estimate(value, math.hypot(*noise))


def difference_of_shares(counts: Floats, deviation: float = 0.0) -> Estimate:
    """Give the Mahalanobis distance between two rows of counts (Yang and Dalton, 2012).

    With two values it is the usual difference of proportions, without its sign.
    """
    sizes = counts.sum(axis=1, keepdims=True)
    # A count that is lost in the noise must not divide as if it were known to be tiny.
    floored = np.maximum(counts, deviation)
    if sizes.min() <= 0 or not floored.all(axis=0).any():
        return Estimate()
    present = floored.any(axis=0)
    shares, floored = counts[:, present] / sizes, floored[:, present]
    floored = floored / floored.sum(axis=1, keepdims=True)
    covariance = (np.diag(floored.sum(axis=0)) - floored.T @ floored) / 2
    # The last share follows from the others.
    whitening = np.linalg.inv(np.linalg.cholesky(covariance[:-1, :-1]))
    value = float(np.linalg.norm(whitening @ (shares[0] - shares[1])[:-1]))
    if not deviation or len(covariance) == 1:
        return Estimate(value)
    slopes = np.hstack(list((np.eye(len(covariance)) - floored[..., None]) / sizes[..., None]))
    noise = deviation * whitening @ slopes[:-1]
    # The noise moves a distance by no more than its own length, which is rarely more than this.
    margin = float(np.linalg.norm(noise) + np.linalg.norm(noise, 2))
    # Its square goes as one over the patients who are alike, and with none it has no limit.
    alike = counts.min(axis=0)
    if not (alike := alike[alike > 3 * deviation]).size:
        return Estimate()
    return Estimate(value, margin + value * deviation * alike.size**0.5 / float(alike.sum()))


def list_table(
    table: TableOne, columns: Sequence[Column], by: Column | None, least: int | None
) -> Listing:
    """Lay the table out. `least` is the smallest cell of an exact table, and None under DP."""
    groups, mark = [table.overall, *table.groups], _SWAMPED if least is None else _HIDDEN
    compared = [group for at, group in enumerate(table.groups) if at != table.reference]
    names = ["Overall", *(f"{by.name}: {group.label}" for group in table.groups if by)]
    header = [
        "Characteristic",
        *(f"{a} (n = {_show(b.n, 0)})" for a, b in zip(names, groups, strict=True)),
    ]
    header += [f"SMD, {each.label} v {table.groups[table.reference].label}" for each in compared]
    rows = []
    for at, column in enumerate(columns):
        summaries = [group.summaries[at] for group in groups]
        lay_out = _number_rows if column.type == "number" else _category_rows
        first, *rest = lay_out(column, groups, summaries, mark)
        absent = _SWAMPED if least is None else _NONE
        rows.append([*first, *(_show_difference(g.summaries[at], absent) for g in compared)])
        rows += [[*row, *[""] * len(compared)] for row in rest]
    notes = ["Percentages are of all the patients in the group, with or without a value."]
    if compared:
        notes.append(
            "SMD: standardised difference, among those with a value. A category's has no sign."
        )
    if least is None:
        notes.append(
            "± gives each figure's margin, for the privacy noise and for clipping, not for "
            "sampling: about 19 times in 20 the exact figure is within it. Counts need not add up. "
            "≤ is a limit for a figure that cannot be told from 0. "
            f"{_SWAMPED} Swamped by the noise, or by a long tail."
        )
    elif any(_HIDDEN in cell for row in rows for cell in row[1:]):
        notes.append(
            f"{_HIDDEN} Hidden: it rests on fewer than {least} patients, or would give away a "
            "figure that does. In an SMD, hidden values count as one."
        )
    title = "Characteristics of the patients" + (f", by {by.name}" if by and table.groups else "")
    return Listing("", title, header, rows, " ".join(notes))


def _number_rows(
    column: Column, groups: Sequence[Group], summaries: Sequence[Summary], mark: str
) -> Iterator[list[str]]:
    digits, finer = summaries[0].digits or _digits(summaries[0])
    means, medians = [], []
    # Quartiles lose the zeros that all of them end in, as those of whole numbers do.
    quartiles = [s[name].value for s in summaries for name in QUARTILES if s[name].is_known]
    finer = next(
        (at for at in range(finer) if all(round(q, at) == round(q, finer) for q in quartiles)),
        finer,
    )
    for group, summary in zip(groups, summaries, strict=True):
        absent = _NONE if mark == _HIDDEN and summary.missing.n == group.n else mark
        mean, sd = (_show(summary[name], digits, absent) for name in ("mean", "sd"))
        q1, median, q3 = (_show(summary[n], finer, absent) for n in ("q1", "median", "q3"))
        means.append(absent if mean == sd == absent else f"{mean} ({sd})")
        medians.append(absent if q1 == median == q3 == absent else f"{median} ({q1} to {q3})")
    yield [f"{column.name}, mean (SD)", *means]
    yield [f"{_INDENT}median (IQR)", *medians]
    yield from _count_row("missing, n (%)", [summary.missing for summary in summaries], mark)


def _category_rows(
    column: Column, groups: Sequence[Group], summaries: Sequence[Summary], mark: str
) -> Iterator[list[str]]:
    yield [f"{column.name}, n (%)", *[""] * len(groups)]
    for at, level in enumerate(column.levels):
        yield from _count_row(level, [summary.levels[at] for summary in summaries], mark)
    yield from _count_row(MISSING, [summary.missing for summary in summaries], mark)
    joined = [summary.hidden for summary in summaries]
    if any(count and count.percent.value < 100 for count in joined):
        names, *others = {_hidden_names(column, each) for each in summaries if each.hidden}
        label = " or ".join(names) if len(names) == 2 and not others else f"{_HIDDEN} together"
        yield [_INDENT + label, *(_show_count(count, mark) if count else "" for count in joined)]


def _hidden_names(column: Column, summary: Summary) -> tuple[str, ...]:
    pairs = zip([*column.levels, MISSING], [*summary.levels, summary.missing], strict=True)
    return tuple(name for name, count in pairs if not count.n.is_known)


def _show_difference(summary: Summary, absent: str) -> str:
    if (limit := summary["smd_at_most"]).is_known:
        return f"≤ {limit.value:.2f}"
    return _show(summary["smd"], 2, absent)


def _count_row(label: str, counts: Sequence[Count], mark: str) -> Iterator[list[str]]:
    if counts[0].n.value != 0:
        yield [_INDENT + label, *(_show_count(count, mark) for count in counts)]


def _show_count(count: Count, mark: str) -> str:
    if not count.n.is_known:
        return mark if count.at_most is None else f"≤ {count.at_most:,}"
    if count.n.value and count.percent.value < 0.05 and not count.percent.margin:
        return f"{_show(count.n, 0)} (<0.1)"
    return f"{_show(count.n, 0)} ({_show(count.percent, 1)})"


def _digits(overall: Summary) -> tuple[int, int]:
    """Give the decimals of a number's means and quartiles: for two or three digits of its spread.

    Under DP there may be no spread, and then a margin stands in.
    """
    sd, iqr = overall["sd"].value, overall["q3"].value - overall["q1"].value
    others = [figure.margin or abs(figure.value) for figure in overall.figures.values()]

    def decimals(*sizes: float) -> int:
        size = next(each for each in (*sizes, *others, 1) if 1e-100 < each < math.inf)
        power = math.floor(math.log10(size))
        return 1 - power + (power >= 1)

    return decimals(sd, iqr), decimals(iqr, sd) + 1


def _show(figure: Estimate, digits: int, absent: str = "") -> str:
    if not figure.is_known:
        return absent
    # Rounded up, so that no margin reads as none.
    margin = math.ceil(figure.margin * 10**digits - 1e-9) / 10**digits
    texts = [
        f"{round(each, digits):z,.{max(0, digits)}f}"
        for each in (figure.value, margin)[: 1 + bool(figure.margin)]
    ]
    return " ± ".join(texts)

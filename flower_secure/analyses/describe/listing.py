"""Table 1 as a journal prints it."""

import math
from collections.abc import Iterator, Sequence

from flower_secure.analyses.describe.summary import Count, Estimate, Group, Summary, TableOne
from flower_secure.analyses.design import number_scale
from flower_secure.analyses.statistics import MISSING
from flower_secure.report.findings import Listing
from flower_secure.tables.schema import Column

# An em space, which a page does not collapse.
_INDENT = "\u2003"
_HIDDEN, _SWAMPED, _NONE = "†", "‡", "—"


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
            "± is the privacy noise, not sampling error: 19 times in 20 the figure without noise "
            "is within it, and counts need not add up. ≤ is a limit for a figure that cannot be "
            f"told from 0. Numbers are clipped to their ranges. {_SWAMPED} Swamped by the noise."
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
    overall, spread = summaries[0], number_scale(column)[1]
    digits = _digits(overall["sd"].value, spread)
    finer = 1 + _digits(overall["q3"].value - overall["q1"].value, spread)
    means, medians = [], []
    for group, summary in zip(groups, summaries, strict=True):
        absent = _NONE if mark == _HIDDEN and summary.missing.n == group.n else mark
        mean, sd = (_show(summary[name], digits, absent) for name in ("mean", "sd"))
        q1, median, q3 = (_show(summary[n], finer, absent, True) for n in ("q1", "median", "q3"))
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
    if 0 < count.percent.value < 0.05 and not count.percent.margin:
        return f"{_show(count.n, 0)} (<0.1)"
    return f"{_show(count.n, 0)} ({_show(count.percent, 1)})"


def _digits(size: float, otherwise: float) -> int:
    """Return enough decimals for two digits of this spread, and one at least while it is small."""
    size = size if size > 1e-6 * otherwise else otherwise
    return max(int(size < 100), 1 - math.floor(math.log10(size)))


def _show(figure: Estimate, digits: int, absent: str = "", trim: bool = False) -> str:
    if not figure.is_known:
        return absent
    # Rounded up, so that no margin reads as none.
    margin = math.ceil(figure.margin * 10**digits - 1e-9) / 10**digits
    texts = [f"{each:z,.{digits}f}" for each in (figure.value, margin)[: 1 + bool(figure.margin)]]
    return " ± ".join(text.rstrip("0").rstrip(".") if trim else text for text in texts)

"""Find the codes that stand for "missing" among a column's values, such as -1, 999 or UNK.

This looks at all the rows, so it serves a draft and a site's private check, and never a run. The
check stops at a value that the schema leaves open, with the line that would settle it. The
thresholds were set on half of the tables of benchmarks/missing_codes.py, which scores the rest.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from flower_secure.errors import FileError
from flower_secure.models.design import number_scale
from flower_secure.tables.cells import PACKAGE_MARKS, is_number, name_key, numbers_of, value_key
from flower_secure.tables.identifiers import words
from flower_secure.tables.schema import Column, Schema, assignment
from flower_secure.tables.sheet import Sheet

Floats = NDArray[np.float64]
Counts = NDArray[np.intp]

# These mean missing wherever they stand. The short ones are HL7's, which REDCap uses.
_UNKNOWN = (
    r"unkn?|nask|asku|navu?|msk|unknown( ?(/|or) ?(invalid|missing|not[ _]\w+))?|missing|n\.a\.?"
    r"|(do not|don.?t) know|no[ _](data|answer|information)|unavailable|unrecorded|<na>"
    r"|not[ _](known|available|asked|answered|recorded|reported|stated|documented|collected)"
    r"|\[(not \w+|discrepancy|pending)\]"
)
# These do among numbers. Among words they may be categories, as `Declined` often is.
_VAGUE = (
    r"refused?( to answer)?|declined|prefer not to \w+|unspecified|undetermined|indeterminate"
    r"|not[ _](applicable|specified|done|measured|tested|assessed|evalua\w+|obtained|sure)|unsure"
    r"|missing[ _]\w+|inapplicable|no response|pending|invalid|dk|ni|inv|'?-+"
)
UNKNOWN, NO_ANSWER = (
    rf"(?i)(-?\d+ ?[-=:.,] ?)?[\[(]?({each})[\])]?" for each in (_UNKNOWN, f"{_UNKNOWN}|{_VAGUE}")
)
_CODE = re.compile(r"-[1-9]|-?(9+[4-8]?|9+\.9+|8+|7+|66+)")
_NINES = re.compile(r"-?9+\.?9+")
# What is never 0 in a living patient. A pulse or a dose can be.
_NEVER_ZERO = re.compile(
    r"((serum|total|fasting|body|admission) )?(chol(esterol)?|[hl]dl|bmi|height|weight|glucose|ph"
    r"|sodium|potassium|creatinine|ha?emoglobin|ha?ematocrit|t?rest(ing)? ?bps?)( (kg|cm|mg dl))?"
)
# So many rows are a pile, and a large one. With fewer than _ENOUGH, gaps come by chance.
_PILE, _LARGE_PILE, _ENOUGH = 3, 10, 30
# MIMIC-III and others write an age of about 300 for everyone over 89.
_CAPPED_AGES = 250, 400

AGE_CAP = (
    'some ages are about 300, which stands for "over 89" and is not missing. To read them as 90, '
    "write cap = 90"
)
OR_A_CAP = '. If it stands for "so much or more", write that limit as cap'


@dataclass
class Codes:
    """A column's values that clearly mean missing, that may, and that stand for a capped age."""

    clear: list[float] = field(default_factory=list)
    doubtful: list[float] = field(default_factory=list)
    capped: list[float] = field(default_factory=list)

    def among(self, values: Floats) -> NDArray[np.bool_]:
        return np.isin(values, self.clear + self.doubtful + self.capped)


def find_codes(
    name: str,
    values: Floats,
    rows: Counts,
    labels: Mapping[str, str],
    usual: tuple[float, float] | None = None,
) -> Codes:
    """Look for codes among the `values`, each of which is in so many `rows`.

    `labels` are a statistical package's. Where the rows are few, the two ends of the `usual` values
    stand in for the others, with no rows.
    """
    name, is_left = words(name), ~np.isnan(values) & (rows > 0)
    labelled = {float(code): word for code, word in labels.items() if is_number(code)}
    named = [c for c, word in labelled.items() if re.fullmatch(NO_ANSWER, word) and c in values]
    capped = values[:0]
    if re.search(r"\bage\b", name) and 0 < values[values < _CAPPED_AGES[0]].max(initial=0) <= 125:
        capped = np.unique(values[is_left & (values.clip(*_CAPPED_AGES) == values)])
    if named or len(capped):
        is_left &= ~np.isin(values, [*named, *capped])
    values, rows = values[is_left], rows[is_left]
    ends = usual if usual and rows.sum() - rows.max(initial=0) < _ENOUGH else ()
    values, places = np.unique(np.append(values, ends), return_inverse=True)
    rows = np.bincount(places[: len(rows)], rows, len(values)).astype(np.intp)
    found = dict(_suspects(name, values, rows)) if len(values) > 1 else {}
    # A label that does not say "unknown" may say "more than 95".
    clear = [code for code, is_clear in found.items() if is_clear and code not in labelled]
    doubtful = [code for code in found.keys() - clear if not (ends and ends[0] <= code <= ends[1])]
    return Codes(sorted(named + clear), sorted(doubtful), capped.tolist())


def no_number(values: Floats) -> str:
    """Give the pattern of the words that mean missing among these. Before 1, 2, 3, `None` is 0."""
    return NO_ANSWER if np.nanmin(values, initial=np.inf) == 1 else f"{NO_ANSWER}|none"


def _suspects(name: str, values: Floats, rows: Counts) -> Iterable[tuple[float, bool]]:
    """Give each code, and whether it is clear. The values are distinct and in order."""

    def may_be_code(at: int) -> bool:
        return bool(rows[at] and _CODE.fullmatch(show(values[at])))

    # From the values that look like no code, go outwards until one lies apart.
    count = len(values)
    start = len([*takewhile(lambda at: values[at] < 0 and may_be_code(at), range(count - 1))])
    stop = count - len([*takewhile(may_be_code, range(count - 1, start, -1))])
    is_high = is_low = None
    while stop < count and (is_high := _above(values[start:], rows[start:], stop - start)) is None:
        stop += 1
    while start and (is_low := _below(values[:stop], rows[:stop], start - 1)) is None:
        start -= 1
    yield from ((float(code), bool(is_low)) for code in values[:start])
    yield from ((float(code), bool(is_high)) for code in values[stop:])
    values, rows = values[start:stop], rows[start:stop]
    if len(values) > 2 and values[0] == 0 and (is_clear := _zero(name, values, rows)) is not None:
        yield 0.0, is_clear
    # Any large pile is in doubt if it lies very far out, and a usual code's even among the others.
    for at in np.flatnonzero((rows >= _LARGE_PILE) & (values != 0)) if len(values) > 10 else ():
        if at in (0, len(values) - 1):
            rest = np.delete(values, at)
            if np.abs(rest - values[at]).min() > 3 * np.ptp(rest):
                yield float(values[at]), False
        if (values[at] == -1 or _NINES.fullmatch(show(values[at]))) and _stands_out(rows, int(at)):
            yield float(values[at]), False


def _above(values: Floats, rows: Counts, at: int) -> bool | None:
    """Judge a value that looks like a code by those before it: clear, doubtful, or None if real.

    The longer a code, and the more rows it has, the less gap shows that it is no chance.
    """
    gap, span = values[at] - values[at - 1], values[at - 1] - values[0]
    is_pile, size = bool(rows[at:].sum() >= _PILE), abs(values[at])
    if size in range(10):
        # As in 1, 2, 3, 9.
        is_scale = not (values % 1).any() and (at == 2 or (is_pile and at > 2))
        return False if (gap > span if at > 6 else is_scale and gap >= 3) else None
    if at > 1 and _NINES.fullmatch(show(values[-1])) and gap > (3 if size > 100 else 10) * span:
        return bool(size > 100 or is_pile)
    least_gap = span * (1 / 2 if size > 100 else 2) / (4 if is_pile else 1)
    return False if gap > least_gap else None


def _below(values: Floats, rows: Counts, at: int) -> bool | None:
    """Judge a negative value that looks like a code by those after it, as `_above` does."""
    code, rest, pile = values[at], values[at + 1 :], rows[: at + 1].sum()
    if rest[0] < 0:
        return _above(-values[::-1], rows[::-1], len(rest))
    if len(rest) == 1:
        # -1 and 1 are two classes.
        return None if code == -rest[0] else False
    is_far, is_measured = rest[0] - code > np.ptp(rest), len(rest) > 5
    is_usual = {*values[: at + 1]} <= {-1, -7, -8, -9} or code < -9
    if code < -9 or (is_measured and is_far) or (len(rest) > 20 and _stands_out(rows[at:], 0)):
        return bool(is_usual and (is_far or pile >= _PILE))
    # A scale that runs on below 0, or a bell's thin tail.
    is_run = at > 0 and (values[at - 1], code, rest[0]) == (-2, -1, 0)
    is_thin = len(rest) > 20 and rows[at + 1 : at + 4].sum() < rows.sum() / 20
    if is_run or (
        is_thin and rest[0] - code < rest[9] - rest[0] and pile < rows[at + 1 :][:9].sum()
    ):
        return False if _stands_out(rows, at) else None
    if pile < _PILE:
        return False if is_usual or is_far else None
    return bool(is_usual and is_measured and rest[0] > 0)


def _zero(name: str, values: Floats, rows: Counts) -> bool | None:
    """A dose of 0 can lie as far from the others as a code does, so only a name makes it clear."""
    # A cuff's sounds can go on down to 0, which is then the reading.
    if "diastolic" in name:
        return None
    rest, weights = values[1:], np.maximum(rows[1:], 1)
    deviation = np.sqrt(np.cov(rest, fweights=weights, ddof=0))
    # Steps such as 0, 10, 20 are a scale.
    if not rows[0] or rest[0] <= deviation or (rows.all() and rest[0] < 5 * np.diff(rest).min()):
        return None
    if _NEVER_ZERO.fullmatch(name):
        return True
    is_far = rest[0] > deviation * (1 if rows[0] >= _PILE and weights.sum() > 100 else 3)
    return False if is_far and (len(rest) >= 20 or not rows.all()) else None


def _stands_out(rows: Counts, at: int) -> bool:
    """Tell whether a value has a large pile, and several times the rows of any neighbour."""
    beside = np.append(rows[max(0, at - 3) : at], rows[at + 1 : at + 4])
    return bool(rows[at] >= max(_LARGE_PILE, 5 * beside.max()))


def show(value: float) -> str:
    return f"{value:.15g}"


def codes_among(name: str, texts: list[str], rows: Counts) -> tuple[list[str], list[str]]:
    """List a category's values that clearly mean missing, and those that may."""
    keys = list(map(value_key, texts))
    values = np.array([float(key) if is_number(key) else np.nan for key in keys])
    others = [key for key, n in zip(keys, rows, strict=True) if n and not is_number(key)]
    are_numbers = len(others) + 1 < np.count_nonzero(rows) and all(
        re.fullmatch(no_number(values), key) for key in others
    )
    if not are_numbers:
        return [text for text in texts if re.fullmatch(UNKNOWN, text)], []
    codes, listed = find_codes(name, values, rows, {}), np.array(texts)
    is_clear = np.isin(values, codes.clear) | np.isin(keys, others)
    return listed[is_clear].tolist(), listed[np.isin(values, codes.doubtful)].tolist()


def question(doubtful: Collection[str], missing: Collection[str], **if_real: object) -> str:
    """Ask what some values mean, with the lines that answer."""
    lines = " and ".join(assignment(key, value) for key, value in if_real.items())
    return (
        f"{' and '.join(map(repr, doubtful))} may be a code. If it means unknown, write "
        f"{assignment('missing', (*missing, *doubtful))}. If it is real, write {lines}"
    )


def marked_missing(columns: Iterable[Column]) -> list[str]:
    """Say which of the columns' values a draft takes for missing."""
    return [
        f"{column.name!r}: the draft takes {', '.join(map(repr, column.missing))} for missing."
        for column in columns
        if column.missing and column.is_read
    ]


def require_decided(columns: Iterable[Column]) -> None:
    """Stop at the questions that a draft has left open."""
    if asked := [f"column {c.name!r}: {c.undecided}" for c in columns if c.undecided]:
        raise FileError(
            f"the schema is undecided on {'; and on '.join(asked)}. Write that in the schema, "
            "which `flower-secure schema` drafts, in place of the column's line undecided"
        )


def check_column(
    sheet: Sheet, schema: Schema, column: Column, marks: set[str], is_scoring: bool
) -> None:
    """Stop at a code that the schema does not settle.

    A model's schema cannot be edited, so scoring stops only at a clear code, and notes the others.
    """
    if schema.drafted and not is_scoring:
        sheet.notes.extend(f"{sheet.path}, column {line}" for line in marked_missing([column]))
    cells, labels = sheet.column(column.name), sheet.labels.get(name_key(column.name), {})
    valid, or_a_cap = {*map(column.key, column.valid)}, ""
    if column.type == "number":
        values = numbers_of(cells, schema.decimal, column.censored)
        for mark in filter(is_number, marks - PACKAGE_MARKS):
            values[values == float(mark)] = np.nan
        codes = find_codes(column.name, values, cells.counts(), labels, usual := _usual(column))
        if codes.capped and column.cap is None:
            is_capped = np.isin(values, [c for c in codes.capped if show(c) not in valid])
            (sheet.note if is_scoring else sheet.refuse)(
                column.name, is_capped[cells.codes], AGE_CAP
            )
        found = [*codes.clear, *(c for c in codes.doubtful if column.cap is None or c < column.cap)]
        if not (found := [code for code in found if show(code) not in valid]):
            return
        is_code, is_clear = np.isin(values, found), np.isin(values, codes.clear)
        asked = [*map(show, found)]
        or_a_cap = OR_A_CAP * any(code > usual[1] and code not in codes.clear for code in found)
    else:
        keys = cells.value_keys(column.key)
        texts = np.array([labels.get(k, text) for k, text in zip(keys, cells.listed, strict=True)])
        settled = marks | valid | {*map(column.key, column.categories)}
        pairs = zip(keys, texts.tolist(), strict=True)
        is_open = np.array([not settled & {key, column.key(text)} for key, text in pairs])
        if not is_open.any():
            return
        rows = np.where(np.isin(keys, list(marks)), 0, cells.counts())
        clear, doubtful = codes_among(column.name, texts.tolist(), rows)
        is_code, is_clear = is_open & np.isin(texts, clear + doubtful), np.isin(texts, clear)
        asked = sorted({*texts[is_code].tolist()})
    if not asked:
        return
    if is_scoring:
        problem = "code for a missing value, which the model does not know: empty the cell"
        sheet.refuse(column.name, (is_code & is_clear)[cells.codes], f"it is a {problem}")
        return sheet.note(column.name, is_code[cells.codes], f"it may be a {problem} if so")
    key = "categories" if column.type == "category" and not column.other else "valid"
    problem = question(asked, column.missing, **{key: (*getattr(column, key), *asked)})
    sheet.refuse(column.name, is_code[cells.codes], problem + or_a_cap)


def _usual(column: Column) -> tuple[float, float]:
    """Give the part of a number's range that is within two spreads of its centre."""
    (low, high), (centre, spread) = column.bounds, number_scale(column)
    return max(low, centre - 2 * spread), min(high, centre + 2 * spread)

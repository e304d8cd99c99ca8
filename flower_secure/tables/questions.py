"""Stop at a value that a schema leaves open, with the line that would settle it."""

from collections.abc import Collection, Iterable

import numpy as np

from flower_secure.errors import FileError
from flower_secure.tables.cells import PACKAGE_MARKS, is_number, name_key, numbers_of
from flower_secure.tables.missing_codes import codes_among, find_codes, show
from flower_secure.tables.schema import Column, Schema
from flower_secure.tables.schema_file import assignment
from flower_secure.tables.sheet import Sheet

AGE_CAP = (
    'some ages are about 300, which stands for "over 89" and is not missing. To read them as 90, '
    "write cap = 90"
)
OR_A_CAP = '. If it stands for "so much or more", write that limit as cap'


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
        or_a_cap = OR_A_CAP * any(code > usual[1] for code in found)
    else:
        keys = cells.value_keys(column.as_text)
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
    low, high = column.bounds
    centre = (low + high) / 2 if column.centre is None else column.centre
    reach = 2 * (column.spread or (high - low) / 4)
    return max(low, centre - reach), min(high, centre + reach)

"""One column of a sheet, checked against its entry in the schema."""

import re
from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from flower_secure.tables.cells import (
    CENSORED,
    PACKAGE_MARKS,
    clashes,
    in_doubt,
    is_number,
    name_key,
    numbers_of,
    parse,
    thousands_pattern,
    value_key,
)
from flower_secure.tables.missing_codes import UNKNOWN
from flower_secure.tables.outcomes import known_levels
from flower_secure.tables.schema import Column, Schema
from flower_secure.tables.sheet import Sheet

MISSING = -1
# So many values outside a range, if they are also the majority, point to another unit.
_MANY_OUTSIDE = 10
_LEADING_ZEROS = r"(^|\D)0+(\d)", r"\1\2"
# What stands in for an id: a word, a dash, a database's null or a spreadsheet's error.
_NO_ID = rf"{UNKNOWN}|none|-+|\\n|#[a-z]+[!?]"
_ROUNDED_ID = r"\d([.,]\d+)?(E\+\d\d|e\+(1[5-9]|[2-9]\d))"
_STRAY = ".,;:\0"
_RULES = {"half": "half of a lower limit, or as an upper one", "limit": "the limit"}


def refuse_thousands(sheet: Sheet, schema: Schema, column: Column) -> None:
    """Keep a category or a mark such as `1,000` from matching 1, which has the same key.

    A category may still match itself, as it is written.
    """
    if column.as_text or column.similar == "different":
        return
    cells = sheet.column(column.name)
    listed = {*column.categories, *column.missing, *schema.missing}
    marks = {",": ".", ".": ","}.get(schema.decimal or "", ",." if sheet.separator == ";" else ",")
    is_doubtful = re.compile(f"[-+]?{thousands_pattern(marks)}").fullmatch
    # A schema's own figures have a decimal point, whatever the file's have.
    keys = {value_key(text) for text in listed if "," in text and is_doubtful(text)}
    if column.type == "number":
        if not (schema.decimal and (doubted := {*filter(is_doubtful, listed)})):
            return
        # The cell 9,999 is then 9999, which its own spelling among the marks would not blank.
        keys, listed = {*map(value_key, doubted)}, set()
    words, levels = sheet.labels.get(name_key(column.name), {}), {*map(value_key, listed)}

    def is_open(text: str, is_typed: bool) -> bool:
        if value_key(word := words.get(value_key(text), "")) in levels and word:
            text, is_typed = word, False
        is_odd = column.type == "category" and not is_typed and bool(is_doubtful(text))
        return text not in listed and (is_odd or value_key(text) in keys)

    typed = np.broadcast_to(cells.typed, len(cells.texts))
    sheet.refuse(
        column.name,
        np.array([*map(is_open, cells.listed, typed)], bool)[cells.codes],
        "the mark in this value, or in the schema's, may be decimal or thousands. If it is "
        "decimal, give --decimal or put decimal in the schema. If not, take it out, or list a "
        "category as it is written and give its column as_text = true",
    )


def read_numbers(
    sheet: Sheet, column: Column, marks: set[str], decimal: str | None, clip: bool
) -> NDArray[np.float64]:
    """Give each row's number, or NaN."""
    cells = sheet.column(column.name)
    values = numbers_of(cells, decimal, column.censored)
    words, is_limit = sheet.labels.get(name_key(column.name), {}), np.zeros(len(values), bool)
    if recoded := [c for c, word in words.items() if is_number(word) and value_key(word) != c]:
        problem = "it is a code whose value label is another number: export the number itself"
        sheet.refuse(column.name, cells.among(recoded)[cells.codes], problem)
    if column.censored:
        is_limit = cells.matches(f"{CENSORED}.+")
        what = f"beyond what was measured, so taken as {_RULES[column.censored]}"
        sheet.note(column.name, is_limit[cells.codes], what)
    unreadable = np.isnan(values)
    if unreadable.any():
        texts = cells.texts.filter(unreadable).to_pylist()
        unreadable[unreadable] = [value_key(text) not in marks for text in texts]
    if unreadable.any():
        own, other = ("comma", ".") if decimal == "," else ("point", ",")
        sheet.refuse(
            column.name,
            (unreadable & np.isfinite(numbers_of(cells, other, column.censored)))[cells.codes],
            f"the schema's decimal mark is a {own}: write the cell with one, or if the whole file "
            f'is written like this cell, put decimal = "{other}" in the schema',
        )
        advice = "correct it, remove the row if it is no patient, or list the mark under missing"
        if cells.matches(rf"{CENSORED}[-\d.,]+")[unreadable].all():
            advice = 'for values such as <5, give the column censored = "half" or "limit"'
        sheet.refuse(column.name, unreadable[cells.codes], f"not a number: {advice}")
    if decimal is None and (sheet.separator == ";" or cells.plain_numbers is None):
        is_open = in_doubt(cells, ",")
        if sheet.separator == ";":
            # Such files often have points between thousands, unless the range rules that out.
            is_open |= in_doubt(cells, ".") & (
                1000 * abs(values) < 2 * max(map(abs, column.bounds))
            )
        advice = 'put decimal = "." or decimal = "," in the schema'
        sheet.refuse(
            column.name, is_open[cells.codes], f"the mark may be decimal or thousands: {advice}"
        )
    for mark in filter(is_number, marks - PACKAGE_MARKS):
        values[(values == float(mark)) & ~is_limit] = np.nan
    values = (values if column.cap is None else np.minimum(values, column.cap))[cells.codes]
    low, high = column.bounds
    outside = (values < low) | (values > high)
    fault = f"outside the range {low:g} to {high:g}"
    if outside.sum() > max(_MANY_OUTSIDE, np.isfinite(values).sum() / 2):
        sheet.refuse(column.name, outside, f"{fault}: check the unit and the missing-value marks")
    sheet.note(column.name, outside & clip, f"{fault}, so clipped to it")
    _note_if_empty(sheet, column, np.isnan(values))
    return np.clip(values, low, high) if clip else values


def read_codes(sheet: Sheet, column: Column, marks: set[str]) -> NDArray[np.int32]:
    """Give each row's place among the levels. A statistical package's code may go by its label."""
    cells, words = sheet.column(column.name), sheet.labels.get(name_key(column.name), {})
    known = dict.fromkeys(marks, MISSING)
    known |= {column.key(category): code for code, category in enumerate(column.categories)}
    known, other = known | _by_labels(column, words, known), len(column.categories)
    codes = np.array([known.get(key, other) for key in cells.value_keys(column.key)], np.int32)
    unlisted = (codes := codes[cells.codes]) == other
    fault = "not one of the schema's categories"
    if not column.other:
        sheet.refuse(column.name, unlisted, f"{fault}: correct it, list it, or set other = true")
    if unlisted.any():
        stray = cells.matches(f".+[{_STRAY}]")
        texts = cells.texts.filter(stray).to_pylist()
        stray[stray] = [known.get(column.key(t.rstrip(_STRAY)), MISSING) != MISSING for t in texts]
        problem = "it is a category with a stray mark after it: correct it, or list it too"
        sheet.refuse(column.name, unlisted & stray[cells.codes], problem)
    sheet.note(column.name, unlisted, f"{fault}, so counted as other")
    if len(cells.texts) > len(pd.unique(codes)):
        _refuse_merged_codes(sheet, column, (codes != MISSING) & ~unlisted)
    _note_if_empty(sheet, column, codes == MISSING)
    return codes


def _by_labels(
    column: Column, words: Mapping[str, str], known: Mapping[str, int]
) -> dict[str, int]:
    """Give the place of each code that goes by its label.

    With labels such as 0, 1, 2 on the codes 1, 2, 3, a mixture would merge two levels. So the whole
    column goes by its labels, unless the schema lists more of its codes.
    """
    keys = {code: column.key(word) for code, word in words.items()}
    places = {code: known[key] for code, key in keys.items() if key in known}
    listed = {*map(column.key, column.categories)}
    as_codes, as_labels = listed & {*keys}, listed & {*keys.values()}
    if not as_codes & as_labels:
        return places
    if len(as_codes) > len(as_labels):
        return {code: place for code, place in places.items() if place == MISSING}
    return dict.fromkeys(as_codes, len(column.categories)) | places


def find_labelled(sheet: Sheet, schema: Schema, codes: NDArray[np.int32]) -> NDArray[np.bool_]:
    """Mark the rows that have a label."""
    label = schema.label_column
    unlabelled = ~np.append(known_levels(label, schema.positive or None), False)[codes]
    if unlabelled.all():
        sheet.refuse(label.name, unlabelled, "no row has a label")
    sheet.note(label.name, unlabelled, "left out, for want of a label")
    return ~unlabelled


def read_patients(sheet: Sheet, column: Column, marks: Collection[str]) -> NDArray[np.uint64]:
    """Hash the ids, so that they can be compared between files and are not carried along.

    Lots and ledgers rest on these hashes: that of an id must never change unless `similar` does.
    """
    cells = sheet.column(column.name)
    keys = cells.many_keys(column.as_text)
    is_shared_word = cells.matches(r"\D+") & (cells.counts() > 1)
    if is_shared_word.any():
        is_shared_word &= cells.matches(_NO_ID)
    absent = (np.asarray(pc.is_in(keys, pa.array(sorted(marks)))) | is_shared_word)[cells.codes]
    sheet.refuse(column.name, absent, "the patient is missing: fill it in, or remove the row")
    if column.similar == "different":
        keys = cells.texts
    else:
        bare = pc.replace_substring(keys, " ", "")
        alike = bare if column.as_text else pc.replace_substring_regex(bare, *_LEADING_ZEROS)
        is_same = column.similar == "same"
        keys, spellings = (bare, bare) if is_same else (keys, cells.texts)
        if (is_similar := clashes(alike, spellings)).any():
            advice = "write them alike" if is_same else 'give the column similar = "same"'
            sheet.refuse(
                column.name,
                is_similar[cells.codes],
                f"the id differs from another only in case, zeros or spaces. If such ids are one "
                f'patient, {advice}, and if they are not, put similar = "different" in the schema',
            )
    rounded = (cells.matches(_ROUNDED_ID) & ~cells.typed)[cells.codes]
    sheet.refuse(column.name, rounded, "a spreadsheet has rounded the id: export the ids as text")
    if cells.rounded_from < np.inf:
        too_long = (cells.typed & (abs(parse(cells, ".")) >= cells.rounded_from))[cells.codes]
        problem = "the id has more digits than the file keeps of a number: export the ids as text"
        sheet.refuse(column.name, too_long, problem)
    hashes: NDArray[np.uint64] = pd.util.hash_array(np.asarray(keys, object), categorize=False)
    return hashes[cells.codes]


def read_site_names(sheet: Sheet, column: Column, marks: set[str]) -> pd.Categorical:
    """Give each row's site, if it has one, in its first spelling."""
    cells = sheet.column(column.name)
    keys = pd.Series(cells.value_keys(column.key), dtype=object)
    codes, _ = pd.factorize(keys.mask(keys.isin(marks)), sort=True)
    _refuse_merged_codes(sheet, column, codes[cells.codes] != MISSING)
    first_spellings = pd.Series(cells.listed).groupby(codes).first().drop(MISSING, errors="ignore")
    return pd.Categorical.from_codes(codes[cells.codes], first_spellings.tolist())


def _refuse_merged_codes(sheet: Sheet, column: Column, rows: NDArray[np.bool_]) -> None:
    if not (column.as_text or column.similar):
        cells = sheet.column(column.name)
        sheet.refuse(
            column.name,
            rows & cells.merged_codes()[cells.codes],
            "as a number it equals another value. If they are different codes, give the column "
            'as_text = true in the schema, and if they are one, similar = "same"',
        )


def _note_if_empty(sheet: Sheet, column: Column, absent: NDArray[np.bool_]) -> None:
    if absent.all():
        sheet.notes.append(f"{sheet.path}, column {column.name!r}: every value is missing")

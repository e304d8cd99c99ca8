"""One column of a sheet, checked against its entry in the schema."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flower_secure.tables.cells import PACKAGE_MARKS, is_number, name_key, value_key
from flower_secure.tables.numbers import CENSORED, NumberReader
from flower_secure.tables.schema import Column, Schema
from flower_secure.tables.sheet import Sheet

MISSING = -1
# So many values outside a range, if they are also the majority, point to another unit.
_MANY_OUTSIDE = 10
_RULES = {"half": "half of a lower limit, or as an upper one", "limit": "the limit"}


def read_numbers(
    sheet: Sheet, column: Column, marks: set[str], reader: NumberReader, clip: bool
) -> NDArray[np.float64]:
    """Give each row's number, or NaN."""
    cells, values = sheet.column(column.name), reader.read(column.name, column.censored)
    if column.censored:
        what = f"beyond what was measured, so taken as {_RULES[column.censored]}"
        sheet.note(column.name, cells.matches(f"{CENSORED}.+")[cells.codes], what)
    unreadable = np.isnan(values)
    if unreadable.any():
        texts = cells.texts.filter(unreadable).to_pylist()
        unreadable[unreadable] = [value_key(text) not in marks for text in texts]
    if unreadable.any():
        advice = "correct it, remove the row if it is no patient, or list the mark under missing"
        if cells.matches(rf"{CENSORED}[-\d.,]+")[unreadable].all():
            advice = 'for values such as <5, give the column censored = "half" or "limit"'
        sheet.refuse(column.name, unreadable[cells.codes], f"not a number: {advice}")
    for mark in filter(is_number, marks - PACKAGE_MARKS):
        values[values == float(mark)] = np.nan
    values = values[cells.codes]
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
    by_word = {
        code: known[key] for code, word in words.items() if (key := column.key(word)) in known
    }
    known, other = known | by_word, len(column.categories)
    codes = np.array([known.get(key, other) for key in cells.value_keys(column.as_text)], np.int32)
    unlisted = (codes := codes[cells.codes]) == other
    fault = "not one of the schema's categories"
    if not column.other:
        sheet.refuse(column.name, unlisted, f"{fault}: correct it, list it, or set other = true")
    sheet.note(column.name, unlisted, f"{fault}, so counted as other")
    if len(cells.texts) > len(pd.unique(codes)) and not column.as_text:
        _note_merged(sheet, column.name)
    _note_if_empty(sheet, column, codes == MISSING)
    return codes


def find_labelled(sheet: Sheet, schema: Schema, codes: NDArray[np.int32]) -> NDArray[np.bool_]:
    """Mark the rows that have a label, and say which values count as negative unasked."""
    label = schema.label_column
    keys, positive = list(map(label.key, label.levels)), set(map(label.key, schema.positive))
    # An earlier release drafted such marks as classes.
    marks = [at for at, key in enumerate(keys) if key in PACKAGE_MARKS - positive]
    unlabelled = np.isin(codes, [MISSING, *marks])
    if unlabelled.all():
        sheet.refuse(label.name, unlabelled, "no row has a label")
    sheet.note(label.name, unlabelled, "left out, for want of a label")
    negative = [
        label.levels[at] for at in np.unique(codes[~unlabelled]) if keys[at] not in positive
    ]
    if positive and schema.drafted and len(negative) > 1:
        sheet.notes.append(
            f"{sheet.path}, column {label.name!r}: {', '.join(map(repr, negative))} all count as "
            "negative. If one means unknown, move it from categories to missing in the schema"
        )
    return ~unlabelled


def read_patients(
    sheet: Sheet, name: str, missing: tuple[str, ...], as_text: bool = False
) -> NDArray[np.uint64]:
    """Hash the ids, so that they can be compared between files and are not carried along."""
    keys = _required_keys(sheet, name, missing, "the patient", as_text)
    hashes: NDArray[np.uint64] = pd.util.hash_array(keys, categorize=False)
    if not as_text and len(pd.unique(hashes)) < len(hashes):
        _note_merged(sheet, name)
    return hashes[sheet.column(name).codes]


def read_site_names(sheet: Sheet, name: str, missing: tuple[str, ...]) -> pd.Categorical:
    """Give each row's site, in its first spelling."""
    cells = sheet.column(name)
    codes, _ = pd.factorize(_required_keys(sheet, name, missing, "the site"), sort=True)
    first_spellings = pd.Series(cells.listed).groupby(codes).first()
    return pd.Categorical.from_codes(codes[cells.codes], first_spellings.tolist())


def _required_keys(
    sheet: Sheet, name: str, missing: tuple[str, ...], role: str, as_text: bool = False
) -> NDArray[np.object_]:
    cells = sheet.column(name)
    keys = cells.value_keys(as_text)
    absent = pd.Series(keys).isin(["", *PACKAGE_MARKS, *map(value_key, missing)]).to_numpy()
    sheet.refuse(name, absent[cells.codes], f"{role} is missing: fill it in, or remove the row")
    return keys


def _note_merged(sheet: Sheet, name: str) -> None:
    cells = sheet.column(name)
    sheet.note(
        name,
        cells.merged_codes()[cells.codes],
        "as a number it equals another value, so the two count as one. If they are different "
        "codes, give the column as_text = true in the schema",
    )


def _note_if_empty(sheet: Sheet, column: Column, absent: NDArray[np.bool_]) -> None:
    if absent.all():
        sheet.notes.append(f"{sheet.path}, column {column.name!r}: every value is missing")

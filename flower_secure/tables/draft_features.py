"""Decide what each column of a draft is: a number, a category, or nothing to read."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from flower_secure.tables import giveaways, identifiers
from flower_secure.tables.cells import Cells, name_key
from flower_secure.tables.draft_columns import (
    MISSING_NUMBERS,
    Keys,
    describe_category,
    describe_number,
    describe_wanted_category,
    unused,
)
from flower_secure.tables.numbers import CENSORED, NumberReader, limits_of, parse
from flower_secure.tables.sheet import Sheet
from flower_secure.tables.tally import MISSING_KEYS, tally_of

_WITH_UNIT = r"[$€£] ?[\d.,]+|[\d.,]+( ?[%$€£]| [^\d ]\S{0,7})"
# Up to so many distinct whole numbers are taken for codes, in no order.
_MOST_CODES = 5
_MISSING = pc.SetLookupOptions(pa.array(sorted(MISSING_KEYS)))
_CENSORED_NOTE = (
    'A value such as <5 is read as 2.5, and >90 as 90. With censored = "limit" it is 5.'
)


class Drafter:
    """Looks at the same column of all files together. `patients` numbers each row's."""

    def __init__(
        self, sheets: Sequence[Sheet], patients: NDArray[np.intp] | None, decimal: str | None
    ) -> None:
        self.sheets, self.patients, self._decimal = sheets, patients, decimal
        self.files = ", ".join(str(sheet.path) for sheet in sheets)
        self.giveaways: giveaways.Giveaways | None = None

    def describe(self, names: Sequence[str], wanted: Mapping[str, str]) -> dict[str, Keys]:
        """Give each column's keys. `wanted` has the types that a study needs."""
        described = {name: self._classify(name, wanted.get(name)) for name in names}
        numbers = [name for name, keys in described.items() if keys["type"] == "number"]
        readers = [(sheet, NumberReader(sheet, numbers, self._decimal)) for sheet in self.sheets]
        for name in numbers:
            rule = described[name].get("censored")
            values = np.concatenate([r.read(name, rule)[s.column(name).codes] for s, r in readers])
            keys = describe_number(values, name in wanted)
            described[name] = described[name] | keys if keys["type"] == "number" else keys
            if self.giveaways and keys["type"] == "number" and self.giveaways.by_number(values):
                described[name]["note"] = giveaways.WARNING
        return described

    def words_of(self, name: str) -> dict[str, str]:
        """Give a column's value labels."""
        labels = (sheet.labels.get(name_key(name), {}) for sheet in reversed(self.sheets))
        return {code: word for each in labels for code, word in each.items()}

    def worded(self, name: str) -> Cells:
        """Give a column, with its labels in place of its codes if every code has one."""
        cells, words = self._joined(name), self.words_of(name)
        if not words or not cells.among({*words, *MISSING_KEYS}).all():
            return cells
        return Cells(pa.array([words.get(key, key) for key in cells.value_keys()]), cells.codes)

    def counts(self, cells: Cells) -> NDArray[np.intp]:
        """Count the rows of each distinct text that is not a mark for a missing value."""
        if cells.plain_numbers is not None:
            return np.where(np.isnan(cells.plain_numbers), 0, cells.counts())
        is_missing = pc.is_in(pc.utf8_lower(cells.texts), options=_MISSING)
        return np.where(is_missing.to_numpy(zero_copy_only=False), 0, cells.counts())

    def _joined(self, name: str) -> Cells:
        first, *others = columns = [sheet.column(name) for sheet in self.sheets]
        if not others:
            return first
        return Cells.of(pa.concat_arrays([cells.texts.take(cells.codes) for cells in columns]))

    def _classify(self, name: str, wanted: str | None) -> Keys:
        """A number's figures come later, since its decimal mark may follow from other columns."""
        cells = self.worded(name)
        if not (counts := self.counts(cells)).any():
            return unused("It has no values.")
        values, number = cells.plain_numbers, dict[str, object](type="number")
        strays = np.zeros(len(counts), bool)
        if values is None:
            values = np.fmax(parse(cells, "."), parse(cells, ","))
            if (
                np.count_nonzero(counts) > 20
                and 2 * counts[cells.matches(_WITH_UNIT)].sum() > counts.sum()
            ):
                return unused("Numbers with a unit: export them without it.")
            # Alone, the likes of <30 and >30 are categories.
            if (
                np.isfinite(values).sum() > _MOST_CODES
                and cells.matches(rf"{CENSORED}[\d.,]+").any()
            ):
                values = np.fmax(parse(limits_of(cells), "."), parse(limits_of(cells), ","))
                number |= {"censored": "half", "note": _CENSORED_NOTE}
            marks = cells.matches(f"(?i){'|'.join(MISSING_NUMBERS)}")
            number["missing"] = sorted(
                {text.lower() for text in cells.texts.filter(marks).to_pylist()}
            )
            strays = np.isnan(values) & ~marks & (counts > 0)
        numeric = bool(counts[strays].sum() < counts[~np.isnan(values)].sum() / 4)
        if wanted is None:
            flagged = identifiers.flag(name, cells, counts, values if numeric else None)
        else:
            flagged = None if numeric else identifiers.flag_dates(cells, counts)
        if flagged:
            return flagged
        is_measured = numeric and not _are_codes(name, cells, values, strays)
        if wanted == "number" or (is_measured and wanted != "category"):
            return number
        return self._category(name, cells, wanted is not None, numeric)

    def _category(self, name: str, cells: Cells, is_wanted: bool, numeric: bool) -> Keys:
        as_text = any(_has_leading_zero(text) for text in cells.listed) and (
            identifiers.names_a_code(name)
            or any(sheet.column(name).merged_codes().any() for sheet in self.sheets)
        )
        tally = tally_of(cells, self.patients, as_text)
        keys = describe_wanted_category(tally, numeric) if is_wanted else describe_category(tally)
        codes = pd.factorize(cells.value_keys(as_text))[0][cells.codes]
        if self.giveaways and keys["type"] == "category" and self.giveaways.by_category(codes):
            keys["note"] = giveaways.WARNING
        return keys | {"as_text": as_text and keys["type"] == "category"}


def _has_leading_zero(text: str) -> bool:
    return text[:1] == "0" and text[1:2].isdecimal()


def _are_codes(
    name: str, cells: Cells, values: NDArray[np.float64], strays: NDArray[np.bool_]
) -> bool:
    """Tell codes from measurements: by the name, by their number, or by the likes of `V57`."""
    distinct = pd.unique(values[~np.isnan(values)])
    if (len(distinct) <= _MOST_CODES and not (distinct % 1).any()) or identifiers.names_a_code(
        name
    ):
        return True
    lettered = strays.any() and (strays & cells.matches(r"[A-Za-z]{1,2}\d[\d.]*")).sum()
    return bool(2 * lettered > max(strays.sum(), 2))

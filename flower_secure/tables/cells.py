"""A column as text, and which spellings mean the same."""

import re
import unicodedata
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

_PLAIN_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[+-]?[0-9]{1,2})?")


def tidy(text: str) -> str:
    """Remove the differences that a reader cannot see."""
    return " ".join(unicodedata.normalize("NFKC", text).split())


def name_key(name: str) -> str:
    """Give the same text for all spellings of a column's name."""
    return tidy(name.replace("_", " ")).casefold()


def value_key(text: str) -> str:
    """Give the same text for all spellings of a category: `Male` and `MALE`, `1` and `1.0`."""
    key = tidy(text).casefold()
    if not _PLAIN_NUMBER.fullmatch(key):
        return key
    digits = f"{Decimal(key.replace(',', '.')):f}"
    return digits.rstrip("0").rstrip(".") if "." in digits else digits


def is_number(text: str) -> bool:
    return _PLAIN_NUMBER.fullmatch(text.casefold()) is not None


@dataclass(frozen=True, eq=False, repr=False)
class Cells:
    """A column's distinct texts, and for each row the index of its own.

    Most columns repeat a few texts, so each is stored and interpreted once.
    """

    texts: pd.Series
    codes: NDArray[np.int32]

    @classmethod
    def of(cls, column: pd.Series) -> "Cells":
        """Take a column of texts, in which a null is an empty cell."""
        codes, distinct = pd.factorize(column, use_na_sentinel=False)
        texts = pd.Series(distinct.astype(object), dtype="string[pyarrow]").fillna("").str.strip()
        foreign = texts.str.contains(r"[^ -~]|  ").to_numpy(bool)
        if foreign.any():
            texts[foreign] = texts[foreign].map(tidy)
        return cls(texts, codes.astype(np.int32))

    def take(self, rows: NDArray[np.intp]) -> "Cells":
        codes, used = pd.factorize(self.codes[rows])
        return Cells(self.texts.iloc[used].reset_index(drop=True), codes.astype(np.int32))

    def filled(self) -> NDArray[np.bool_]:
        return np.asarray(self.texts != "", dtype=bool)[self.codes]

    def value_keys(self) -> pd.Series:
        """The `value_key` of each distinct text."""
        return pd.Series([value_key(text) for text in self.texts.tolist()], dtype=object)

    def counts(self) -> NDArray[np.intp]:
        """The number of rows with each distinct text."""
        return np.bincount(self.codes, minlength=len(self.texts))

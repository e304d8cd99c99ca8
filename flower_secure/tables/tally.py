"""A column's values, whatever their spelling, with the rows and the patients that have each."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flower_secure.tables.cells import MISSING_MARKS, PACKAGE_MARKS, Cells, is_number, value_key

MISSING_KEYS = {*map(value_key, MISSING_MARKS), *PACKAGE_MARKS}


@dataclass(frozen=True)
class Count:
    """`text` is the value's usual spelling."""

    text: str
    rows: int
    patients: int


Tally = dict[str, Count]


def tally_of(cells: Cells, patients: NDArray[np.intp] | None, as_text: bool = False) -> Tally:
    """Count what is not missing, by value key and in order. `patients` numbers each row's."""
    keys, counts = cells.value_keys(as_text), cells.counts()
    places, distinct = pd.factorize(keys)
    rows = having = np.bincount(places, counts).astype(np.intp)
    if patients is not None:
        pairs = np.unique(patients * len(distinct) + places[cells.codes])
        having = np.bincount(pairs % len(distinct), minlength=len(distinct))
    spellings = Counter[tuple[str, str]]()
    for key, text, count in zip(keys, cells.listed, counts.tolist(), strict=True):
        spellings[key, text] += count
    usual = dict(sorted(spellings, key=lambda pair: (-spellings[pair], pair), reverse=True))
    tally = {
        key: Count(key if is_number(key) and not as_text else usual[key], count, people)
        for key, count, people in zip(distinct, rows.tolist(), having.tolist(), strict=True)
        if key not in MISSING_KEYS
    }
    return {key: tally[key] for key in sorted(tally, key=_place)}


def without(tally: Tally, keys: Iterable[str]) -> Tally:
    gone = set(keys)
    return {key: count for key, count in tally.items() if key not in gone}


def _place(key: str) -> tuple[int, float, str]:
    return (0, float(key.replace(",", ".")), key) if is_number(key) else (1, 0, key)

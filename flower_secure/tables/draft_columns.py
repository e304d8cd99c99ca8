"""Describe one column in round figures, and without the values that few patients have."""

import math
import operator
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flower_secure.errors import SettingError
from flower_secure.tables.cells import MISSING_MARKS, PACKAGE_MARKS, Cells, is_number, value_key
from flower_secure.tables.dates import DATE

# A value is written into a draft only if this many patients have it.
COMMON = 10
MOST_CATEGORIES = 30
MISSING_KEYS = {*map(value_key, MISSING_MARKS), *PACKAGE_MARKS}
# Among numbers these mean missing. Among words they may be categories, as `None` often is.
MISSING_NUMBERS = ("none", "unknown", "missing", "-", "--")

_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_DATE = re.compile(DATE)
_YES = ("1", "yes", "y", "true", "positive")

Keys = dict[str, Any]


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


def unused(reason: str) -> Keys:
    return {"type": "unused", "note": reason}


def describe_number(values: NDArray[np.float64], is_wanted: bool = False) -> Keys:
    """A column that a study names stays a number, however few its values or their differences."""
    present = np.sort(values[~np.isnan(values)])
    if len(present) < (1 if is_wanted else COMMON):
        return unused("Too few values.")
    # The extremes are single patients' values, so the range starts further in.
    tail = min(COMMON - 1, (len(present) - 1) // 4)
    inner = present.clip(present[tail], present[-1 - tail])
    if is_wanted and inner[0] == inner[-1]:
        inner = present if present[0] < present[-1] else np.append(present, 2 * present[0] + 1)
        inner = np.sort(inner)
    if not 1e-100 < inner[-1] - inner[0] < 1e100:
        return unused("Nearly always the same.")
    spread = float(f"{inner.std():.1g}")
    unit = 10.0 ** math.floor(math.log10(spread))
    step = next(size * unit for size in (1, 2, 5, 10) if size * unit >= 0.99 * spread)
    low, high = (math.floor(inner[0] / step) - 1) * step, (math.ceil(inner[-1] / step) + 1) * step
    low = max(low, 0) if inner[0] >= 0 else low
    centre = round(inner.mean() / (step / 5)) * step / 5
    low, centre, high = (float(f"{figure:.15g}") for figure in (low, centre, high))
    keys: Keys = {"type": "number", "range": (low, high), "centre": centre, "spread": spread}
    if len(values) - len(present) >= max(COMMON, len(values) / 100):
        keys["missing_share"] = _round_share(1 - len(present) / len(values))
    above = inner[inner > 0]
    if inner[0] == 0 and len(np.unique(above)) > 20 and above[0] > above.std():
        keys["note"] = 'The zeros lie far from the rest. If 0 means unknown, add missing = ["0"].'
    return keys


def describe_category(tally: Tally) -> Keys:
    """List the common values. A date is never among them."""
    common = [key for key in _undated(tally) if tally[key].patients >= COMMON]
    rest = without(tally, sorted(common, key=lambda key: -tally[key].rows)[:MOST_CATEGORIES])
    listed = without(tally, rest).values()
    if len(listed) + (sum(count.patients for count in rest.values()) >= COMMON) < 2 or not listed:
        return unused("Nearly always the same, or too few patients have each value.")
    rows = [count.rows for count in listed] + [sum(c.rows for c in rest.values())] * bool(rest)
    keys = {
        "type": "category",
        "categories": [count.text for count in listed],
        "other": bool(rest),
        "shares": _shares(rows),
    }
    if len(common) > MOST_CATEGORIES:
        keys["note"] = f"Only the {MOST_CATEGORIES} most frequent values are listed."
    return keys


def describe_wanted_category(tally: Tally, is_numeric: bool) -> Keys:
    """List every value of a column that a study names, unless they are too many."""
    marks = [key for key in tally if key in MISSING_NUMBERS and is_numeric]
    if len(listed := without(tally, marks)) > MOST_CATEGORIES or _undated(listed) != list(listed):
        return describe_category(listed) | {"missing": marks}
    shares = _shares([count.rows for count in listed.values()])
    categories = [count.text for count in listed.values()]
    return {"type": "category", "categories": categories, "shares": shares, "missing": marks}


def label_marks(tally: Tally) -> list[str]:
    """List the words that mean missing in a label whose other values are numbers."""
    others = without(tally, MISSING_NUMBERS)
    is_numeric = len(others) > 1 and all(map(is_number, others))
    return list(without(tally, others)) if is_numeric else []


def describe_label(tally: Tally, positive: Sequence[str]) -> tuple[Keys, list[str]]:
    """Return the label's keys, and its positive values. A label with more classes has none."""
    keys: Keys = {"type": "category"}
    chosen = {key for wanted in positive for key in _matching(tally, wanted)}
    if len(chosen) == len(tally):
        raise SettingError("positive", list(positive), "some of the label's values, and not all")
    if not chosen and len(tally) == 2:
        rarer = min(tally, key=lambda key: tally[key].rows)
        chosen = {next((key for key in tally if key in _YES), rarer)}
        keys["note"] = "Check which value is positive."
    common = {key for key in _undated(tally) if tally[key].patients >= COMMON}
    listed = [count.text for key, count in tally.items() if key in chosen | common or not chosen]
    keys |= {"categories": listed, "other": len(listed) < len(tally)}
    return keys, [count.text for key, count in tally.items() if key in chosen]


def _matching(tally: Tally, wanted: str) -> list[str]:
    """A value stands for itself. Failing that, `>0` stands for the numbers above 0."""
    for key in (value_key(wanted, True), value_key(wanted)):
        if key in tally:
            return [key]
    rule = re.fullmatch(r"([<>]=?) ?(-?\d+\.?\d*)", wanted.strip())
    if rule and all(map(is_number, tally)):
        compare = _COMPARISONS[rule[1]]
        if found := [key for key in tally if compare(float(key), float(rule[2]))]:
            return found
    raise SettingError("positive", wanted, "a value of the label, or a comparison such as '>0'")


def _undated(tally: Tally) -> list[str]:
    return [key for key, count in tally.items() if not _DATE.fullmatch(count.text)]


def _shares(rows: list[int]) -> list[float]:
    return [_round_share(count / sum(rows)) for count in rows]


def _round_share(share: float) -> float:
    return round(20 * share) / 20

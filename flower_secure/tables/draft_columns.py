"""Describe one column in round figures, and without the values that few patients have."""

import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flower_secure.errors import SettingError
from flower_secure.tables.cells import MISSING_KEYS, Cells, is_number, value_key
from flower_secure.tables.dates import DATE
from flower_secure.tables.missing_codes import codes_among, question
from flower_secure.tables.outcomes import default_event, is_inverted, unsure_values
from flower_secure.tables.schema import MOST_LEVELS, assignment

# A value is written into a draft only if this many patients have it.
COMMON = 10
MOST_CATEGORIES = 30

_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_DATE = re.compile(DATE)

Keys = dict[str, Any]


@dataclass(frozen=True)
class ValueCount:
    """How many rows and patients have a value. `text` is its usual spelling."""

    text: str
    rows: int
    patients: int


Tally = dict[str, ValueCount]


def tally_of(
    cells: Cells, patients: NDArray[np.intp] | None, key_of: Callable[[str], str] = value_key
) -> Tally:
    """Count what is not missing, by value key and in order. `patients` numbers each row's."""
    keys, counts = cells.value_keys(key_of), cells.counts()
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
        key: ValueCount(
            key if is_number(key) and key_of is value_key else usual[key], count, people
        )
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
    return keys


def describe_category(tally: Tally, public: Collection[str] = ()) -> Keys:
    """List the common values, of which none is a date, and those whose keys are `public`."""
    common = [key for key in _undated(tally) if tally[key].patients >= COMMON]
    rest = without(tally, sorted(common, key=lambda key: -tally[key].rows)[:MOST_CATEGORIES])
    rest = without(rest, public)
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


def describe_wanted_category(tally: Tally, public: Collection[str], is_outcome: bool) -> Keys:
    """List every value of a column that a study names, unless they are too many."""
    most = MOST_LEVELS if is_outcome else MOST_CATEGORIES
    if not 0 < len(tally) <= most or _undated(tally) != list(tally):
        return describe_category(tally, public)
    shares = _shares([count.rows for count in tally.values()])
    return {"type": "category", "categories": _texts(tally, tally), "shares": shares}


def codes_in(name: str, tally: Tally) -> tuple[list[str], list[str]]:
    """List the keys of the values that clearly mean missing, and of those that may."""
    return codes_among(name, list(tally), np.array([count.rows for count in tally.values()]))


def with_codes(keys: Keys, tally: Tally, clear: Iterable[str], doubtful: Iterable[str]) -> Keys:
    """Add to a category's keys the values that are missing, and a question on the doubtful ones."""
    missing, asked = _texts(tally, clear), _texts(tally, doubtful)
    if keys["type"] == "category" and asked:
        listed = (*keys["categories"], *asked)
        # An answer may add a category, for which there would be no share.
        keys = keys | {"shares": ()}
        keys["undecided"] = question(asked, missing, categories=listed, valid=tuple(asked))
    return keys | {"missing": missing} if keys["type"] == "category" else keys


def with_case_open(keys: Keys) -> Keys:
    """Merge the categories that differ only in case, and ask whether they are one."""
    apart = tuple(keys["categories"])
    merged = {value_key(text, True): text for text in reversed(apart)}
    asked = (
        'some values differ only in case. If they are one, write similar = "same". If they are '
        f'not, write similar = "different" and {assignment("categories", apart)}'
    )
    listed = [text for text in apart if text in merged.values()]
    return keys | {"categories": listed, "shares": (), "undecided": asked}


def describe_label(name: str, tally: Tally, positive: Sequence[str]) -> tuple[Keys, list[str]]:
    """Return the label's keys, and its positive values. A label with more classes has none."""
    named = {value_key(each, as_text) for each in positive for as_text in (False, True)}
    clear, doubtful = ([key for key in each if key not in named] for each in codes_in(name, tally))
    classes = without(tally, clear + doubtful)
    chosen = {key for wanted in positive for key in _matching(classes, wanted)}
    if positive and len(chosen) == len(classes):
        raise SettingError("positive", list(positive), "some of the label's values, and not all")
    keys: Keys = {"type": "category"}
    if not chosen and len(classes) == 2:
        rarer = min(classes, key=lambda key: (is_inverted(key), classes[key].rows))
        event = default_event(name, list(classes)) or rarer
        # An answer may make a third class of a doubtful value.
        chosen = set() if doubtful else {event}
        keys["note"] = "Check which value is positive."
    if chosen:
        doubtful += [key for key in unsure_values(list(classes)) if key not in chosen]
    keys["categories"] = _texts(tally, without(classes, doubtful))
    return with_codes(keys, tally, clear, doubtful), _texts(tally, chosen)


def _texts(tally: Tally, keys: Iterable[str]) -> list[str]:
    wanted = set(keys)
    return [count.text for key, count in tally.items() if key in wanted]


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

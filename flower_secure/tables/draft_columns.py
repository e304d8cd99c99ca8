"""Describe one column in round figures, and without the values that few patients have."""

import math
import operator
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flower_secure.errors import SettingError
from flower_secure.tables.cells import is_number, value_key

# A value is written into a draft only if this many patients have it.
COMMON = 10
MOST_CATEGORIES = 30
# Among numbers these mean missing. Among words they may be categories, as `None` often is.
MISSING_NUMBERS = ("none", "unknown", "missing", "-", "--", ".")

_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_YES = ("1", "yes", "y", "true", "positive")

Keys = dict[str, Any]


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


def describe_category(tally: pd.DataFrame) -> Keys:
    """`tally` has a row for each value, with its `text`, `rows` and `patients`."""
    common = tally[tally["patients"] >= COMMON]
    listed = _in_order(common.nlargest(MOST_CATEGORIES, "rows"))
    rest = tally.drop(listed.index)
    if len(listed) + (rest["patients"].sum() >= COMMON) < 2:
        return unused("Nearly always the same, or too few patients have each value.")
    rows = [*listed["rows"], *[rest["rows"].sum()] * (len(rest) > 0)]
    keys = {
        "type": "category",
        "categories": listed["text"].tolist(),
        "other": len(rest) > 0,
        "shares": [_round_share(count / sum(rows)) for count in rows],
    }
    if len(common) > MOST_CATEGORIES:
        keys["note"] = f"Only the {MOST_CATEGORIES} most frequent values are listed."
    return keys


def describe_wanted_category(tally: pd.DataFrame, is_numeric: bool) -> Keys:
    """List every value of a column that a study names, unless they are too many."""
    marks = tally.index.intersection(MISSING_NUMBERS).tolist() if is_numeric else []
    if len(listed := _in_order(tally.drop(marks))) > MOST_CATEGORIES:
        return describe_category(listed) | {"missing": marks}
    shares = [_round_share(rows / listed["rows"].sum()) for rows in listed["rows"]]
    categories = listed["text"].tolist()
    return {"type": "category", "categories": categories, "shares": shares, "missing": marks}


def describe_label(tally: pd.DataFrame, positive: Sequence[str]) -> tuple[Keys, list[str]]:
    """Return the label's keys, and its positive values. A label with more classes has none."""
    tally = _in_order(tally)
    keys: Keys = {"type": "category"}
    chosen = {key for wanted in positive for key in _matching(tally, wanted)}
    if len(chosen) == len(tally):
        raise SettingError("positive", list(positive), "some of the label's values, and not all")
    if not chosen and len(tally) == 2:
        chosen = set(tally.index.intersection(_YES)[:1]) or {tally["rows"].idxmin()}
        keys["note"] = "Check which value is positive."
    is_positive = tally.index.isin(chosen)
    listed = tally[is_positive | (tally["patients"] >= COMMON) | (not chosen)]
    keys |= {"categories": listed["text"].tolist(), "other": len(listed) < len(tally)}
    return keys, tally["text"][is_positive].tolist()


def _matching(tally: pd.DataFrame, wanted: str) -> list[str]:
    """A value stands for itself. Failing that, `>0` stands for the numbers above 0."""
    if value_key(wanted) in tally.index:
        return [value_key(wanted)]
    rule = re.fullmatch(r"([<>]=?) ?(-?\d+\.?\d*)", wanted.strip())
    if rule and all(map(is_number, tally.index)):
        compare = _COMPARISONS[rule[1]]
        if found := [key for key in tally.index if compare(float(key), float(rule[2]))]:
            return found
    raise SettingError("positive", wanted, "a value of the label, or a comparison such as '>0'")


def _in_order(tally: pd.DataFrame) -> pd.DataFrame:
    return tally.loc[sorted(tally.index, key=lambda k: (0, float(k)) if is_number(k) else (1, k))]


def _round_share(share: float) -> float:
    return round(20 * share) / 20

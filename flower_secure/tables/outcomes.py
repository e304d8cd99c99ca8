"""Which of an outcome's values are events, non-events or missing, and what gives it away."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flower_secure.errors import FileError, SettingError
from flower_secure.tables.cells import MISSING_KEYS, is_number, value_key
from flower_secure.tables.identifiers import words
from flower_secure.tables.missing_codes import NO_ANSWER, UNKNOWN, codes_among, question
from flower_secure.tables.schema import OTHER, Column

# Of each pair, the yes sorts last.
YES_NO = ({"1", "0"}, {"yes", "no"}, {"y", "n"}, {"true", "false"}, {"positive", "negative"})
# Under such a name, a yes says that the event did not happen.
_INVERTED = re.compile(
    r"cnsr|censor|\bcens\b|alive|surviv(ed|or|es?)\b|^surv(ival)?$|\bliv(ing|ed)\b|\bfree\b|^not? "
)
_UNSURE = re.compile(r"unknown|missing|equivocal|inconclusive|uncertain|unclear|^maybe$|^ne$")
_LEFT = re.compile(r"\blost\b|\bltfu\b|withdr[ae]w|\bcensored\b|drop(ped)?.?out")
_FOLLOW_UP = re.compile(
    r"^([dersp]|fu|os|[drp]fs|surv|obs|event|death)? ?time$|follow ?up"
    r"|\b(fu|os|[drp]fs|surv\w*) (time|days|months|years)\b"
    r"|\b(time|days|months|years) (to|until) (death|event|relapse|recurrence|progression)"
)
_LEAST_ROWS, _PURITY = 10, 0.98


def default_event(name: str, keys: Collection[str]) -> str | None:
    """Give the yes of a yes-or-no column, unless its name or its numbers leave the event open."""
    pair = next((pair for pair in YES_NO if keys and set(keys) <= pair), None)
    if pair and is_inverted(name):
        allowed = (
            f"the event: in a column named {name!r}, that may be {min(pair)!r} or {max(pair)!r}"
        )
        raise SettingError("positive", None, allowed)
    if not pair and len(keys) == 2 and all(map(is_number, keys)):
        allowed = f"the event: in {name!r}, that may be {' or '.join(map(repr, keys))}"
        raise SettingError("positive", None, allowed)
    return max(pair) if pair else None


def is_inverted(text: str) -> bool:
    return bool(_INVERTED.search(words(text)))


def names_follow_up(name: str) -> bool:
    """Tell a follow-up time by its name. An event ends it, so it tells much of any outcome."""
    return bool(_FOLLOW_UP.search(words(name)))


def unsure_values(texts: Sequence[str], has_censoring: bool = False) -> list[str]:
    """List the values that may be neither an event nor a non-event.

    With `has_censoring`, as in a survival analysis, to be lost to follow-up is a non-event.
    """
    keys = list(map(value_key, texts))
    pair = next((pair for pair in YES_NO if pair <= {*keys}), None)

    def is_unsure(key: str) -> bool:
        if _LEFT.search(key):
            return not has_censoring
        is_third = pair is not None and key not in pair and not is_number(key)
        return is_third or bool(_UNSURE.search(key) or re.fullmatch(NO_ANSWER, key))

    return [text for text, key in zip(texts, keys, strict=True) if is_unsure(key)]


def further_causes(column: Column, non_events: Sequence[str]) -> list[str]:
    """Where follow-up can end in several ways, list those that are not plainly censoring."""
    valid, noes = {*map(column.key, column.valid)}, {*map(min, YES_NO)}
    texts = [text for text in non_events if column.key(text) not in valid]
    return [
        text
        for text, key in zip(texts, map(value_key, texts), strict=True)
        if len(texts) > 1 and not (key in noes or _LEFT.search(key) or is_inverted(text))
    ]


def answers_of(column: Column) -> list[str]:
    """List an outcome's categories but for those that mean missing, which a schema may list."""
    missing, valid = ({*map(column.key, each)} for each in (column.missing, column.valid))
    unknown = {column.key(text) for text in column.categories if re.fullmatch(UNKNOWN, text)}
    missing |= (unknown | MISSING_KEYS) - valid
    return [text for text in column.categories if column.key(text) not in missing]


def known_levels(
    column: Column, positive: Collection[str] | None, has_censoring: bool = False
) -> NDArray[np.bool_]:
    """Mark the levels of an outcome that do not mean missing, or stop at one that may.

    `positive` has the values that are named as events, or is None where there are no non-events.
    Only the schema decides, so every site agrees and no row has a say.
    """
    stated = {*map(column.key, (*(positive or ()), *column.valid, *column.missing))}
    listed, named = answers_of(column), {*map(column.key, positive or ())}
    known = listed + [OTHER] * (column.other and OTHER not in column.missing)
    known += [level for level in column.levels if column.key(level) in named]
    clear, doubtful = codes_among(column.name, listed, np.full(len(listed), _LEAST_ROWS))
    doubtful += [] if positive is None else [OTHER, *unsure_values(listed, has_censoring)]
    if asked := [
        level for level in known if column.key(level) not in stated and level in clear + doubtful
    ]:
        answers = question(asked, column.missing, valid=(*column.valid, *asked))
        if asked == [OTHER]:
            answers = answers.replace("may be a code", "pools the unlisted values")
        raise FileError(f"the schema, column {column.name!r}: it is an outcome, and {answers}")
    return np.isin(column.levels, known)


class Giveaways:
    """Spots a column whose values alone pick out much of a class, and hardly anyone else.

    `classes` has each row's class, or -1. The largest class is too easy to pick out.
    """

    def __init__(self, classes: NDArray[np.intp]) -> None:
        self._known, counts = classes >= 0, np.bincount(classes[classes >= 0])
        rarer = np.argsort(counts, kind="stable")[:-1]
        self._members = [classes[self._known] == each for each in rarer]

    def by_category(self, codes: NDArray[Any]) -> bool:
        """Try each value. All rare ones count as one, as any single one would be pure by luck."""
        codes = codes[self._known]
        codes = np.where(np.bincount(codes)[codes] < _LEAST_ROWS, 0, codes + 1)
        sizes = np.bincount(codes)
        for members in self._members:
            inside = np.bincount(codes, members)
            is_pure = (inside >= _PURITY * sizes) & (sizes >= _LEAST_ROWS)
            if inside[is_pure].sum() >= max(_LEAST_ROWS, members.sum() / 2):
                return True
        return False

    def by_number(self, values: NDArray[np.float64]) -> bool:
        """Try whether there is a value, whether it is the usual one, and a threshold.

        A threshold must pick out nearly all of the class, as any strong predictor's picks out half.
        """
        known, (distinct, rows) = values[self._known], np.unique(values, return_counts=True)
        if self.by_category(np.where(np.isnan(values), 2, values == distinct[rows.argmax()])):
            return True
        for members in self._members:
            others = np.sort(known[~members & ~np.isnan(known)])
            stray, own = int((1 - _PURITY) * members.sum() / 2), known[members]
            if len(others) > 2 * stray + _LEAST_ROWS:
                beyond = ((own < others[stray]) | (own > others[-1 - stray])).sum()
                if beyond >= max(_LEAST_ROWS, _PURITY * members.sum()):
                    return True
        return False

"""Checks of a setting, whose errors give its name, its value and what is allowed."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any, TypeVar, cast

from flower_secure.errors import SettingError

# The accountant drops about 1e-15 of probability in each composition.
LEAST_DELTA = 1e-12

Value = TypeVar("Value")


def require_positive(name: str, value: object) -> None:
    """Raise `SettingError` unless the value is a finite number above 0."""
    if not 0 < _as_number(value) < math.inf:
        raise SettingError(name, value, "a finite number above 0")


def require_rate(name: str, value: object) -> None:
    """Raise `SettingError` unless the value is a chance other than 0."""
    if not 0 < _as_number(value) <= 1:
        raise SettingError(name, value, "above 0 and at most 1")


def require_delta(value: object, name: str = "delta") -> None:
    """Raise `SettingError` unless the value is a δ that can be accounted for."""
    if not LEAST_DELTA <= _as_number(value) < 1:
        raise SettingError(name, value, f"at least {LEAST_DELTA} and below 1")


def require_count(name: str, value: object, least: int = 1) -> None:
    """Raise `SettingError` unless the value is a whole number of `least` or more."""
    if not (isinstance(value, Integral) and _as_number(value) >= least):
        raise SettingError(name, value, f"a whole number of {least} or more")


def require_within(name: str, count: int, most: int, remedy: str) -> None:
    """Raise `SettingError` if there are more of something than its limit."""
    if count > most:
        raise SettingError(f"the number of {name}", count, f"at most {most:,}: {remedy}")


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raise `SettingError` unless the value is one of the choices."""
    if not (isinstance(value, str) and value in choices):
        raise SettingError(name, value, f"one of {', '.join(choices)}")


def as_python(value: Value) -> Value:
    """Turn one of NumPy's numbers into Python's, which the wire and a run config can hold."""
    is_numpys = type(value).__module__ == "numpy" and getattr(value, "shape", None) == ()
    return cast(Value, cast(Any, value).item()) if is_numpys else value


def use_python_numbers(settings: object) -> None:
    """Apply `as_python` to each field of a frozen dataclass."""
    vars(settings).update({name: as_python(value) for name, value in vars(settings).items()})


def _as_number(value: object) -> float:
    # NaN fails every comparison.
    if isinstance(value, bool) or not isinstance(value, Real):
        return math.nan
    try:
        return float(value)
    except OverflowError:
        return math.nan

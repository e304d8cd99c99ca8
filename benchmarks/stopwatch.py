"""CPU time, which other work on the machine disturbs far less than it does the clock."""

import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Outcome = TypeVar("Outcome")


def timed(
    work: Callable[Arguments, Outcome], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> tuple[Outcome, float]:
    """Return a call's outcome, and the seconds that all threads spent on it."""
    started = time.process_time()
    outcome = work(*args, **kwargs)
    return outcome, time.process_time() - started

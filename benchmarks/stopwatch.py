"""CPU time, which other work on the machine disturbs far less than it does the clock."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import ParamSpec, TypeVar

import psutil

Arguments = ParamSpec("Arguments")
Outcome = TypeVar("Outcome")


def timed(
    work: Callable[Arguments, Outcome], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> tuple[Outcome, float]:
    """Return a call's outcome, and the seconds that all threads spent on it."""
    started = time.process_time()
    outcome = work(*args, **kwargs)
    return outcome, time.process_time() - started


def family_seconds() -> float:
    """Return the CPU time so far of this process and of all that descend from it."""
    seconds = 0.0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            seconds += sum(process.cpu_times()[:4])  # With that of its children that have ended.
    return seconds


def family_bytes() -> int:
    """Return their resident memory. A page that several of them share counts in each."""
    size = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            size += process.memory_info().rss
    return size

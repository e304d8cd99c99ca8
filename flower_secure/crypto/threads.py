"""Big-number work spread over the cores."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import gmpy2

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

# A thread starts in a small part of the time that one exponentiation takes.
_LEAST_SHARE = 2


def spread(work: Callable[[Item], Outcome], items: Sequence[Item]) -> list[Outcome]:
    """Map in order. It pays for long gmpy2 calls, which release the interpreter's lock."""
    workers = min(os.cpu_count() or 1, len(items) // _LEAST_SHARE)
    if workers < 2:
        return [work(item) for item in items]

    def run(part: Sequence[Item]) -> list[Outcome]:
        with gmpy2.context(allow_release_gil=True):
            return [work(item) for item in part]

    size = -(-len(items) // workers)
    with ThreadPoolExecutor(workers) as pool:
        parts = pool.map(run, [items[start : start + size] for start in range(0, len(items), size)])
        return [outcome for part in parts for outcome in part]

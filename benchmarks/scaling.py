"""From 5M to 50M generated values: growth in time and memory, and the coordinator's peak."""

import resource
import statistics
import tracemalloc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from multiprocessing.managers import BaseManager
from typing import cast

from flwr.app import ArrayRecord, Message
from flwr.serverapp import Grid

from benchmarks import workload
from benchmarks.contenders import LATTICE, PLAIN, SECRET_SHARING, build_round
from benchmarks.figures import Sheet, median_ratio
from benchmarks.local_grid import LocalGrid
from benchmarks.site_app import build_app

SITES, SMALL, LARGE, TURNS = 3, 5_000_000, 50_000_000, 3
# Exactly linear work measures above the line as often as below it.
MOST_GROWTH = 1.1 * LARGE / SMALL


class TracedGrid(LocalGrid):
    """Tells the sites' allocations from the coordinator's, while `tracemalloc` is on."""

    def __init__(self) -> None:
        super().__init__(build_app, SITES)
        self.site_peak = self.coordinator_peak = 0
        self._elsewhere = 0
        self._replies: list[Message] = []

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        self.note_coordinator()
        replies = super().send_and_receive(messages)
        # Kept to the end, so that the coordinator gets no credit for dropping them.
        self._replies += replies if tracemalloc.is_tracing() else []
        return replies

    def deliver(self, message: Message) -> Message:
        tracemalloc.reset_peak()
        before, _ = tracemalloc.get_traced_memory()
        reply = super().deliver(message)
        after, peak = tracemalloc.get_traced_memory()
        self.site_peak = max(self.site_peak, peak - before)
        self._elsewhere += after - before
        tracemalloc.reset_peak()
        return reply

    def note_coordinator(self) -> None:
        _, peak = tracemalloc.get_traced_memory()
        self.coordinator_peak = max(self.coordinator_peak, peak - self._elsewhere)


class Federation:
    """One contender at one size, past its first round."""

    def __init__(self, contender: str, values: int) -> None:
        self._grid, self._model = TracedGrid(), ArrayRecord(workload.first_model(values))
        self._round, self._number = build_round(contender, cast(Grid, self._grid)), 0
        self.cpu_seconds()

    def cpu_seconds(self) -> tuple[float, float]:
        """Run a round. Return the CPU time of all parties, with the kernel's and without."""
        self._number += 1
        before = resource.getrusage(resource.RUSAGE_SELF)
        self._round(self._number, self._model)
        after = resource.getrusage(resource.RUSAGE_SELF)
        user = after.ru_utime - before.ru_utime
        return user + after.ru_stime - before.ru_stime, user

    def peak_bytes(self) -> tuple[int, int]:
        """Run a last round, and return the most that a site and the coordinator allocated."""
        tracemalloc.start()
        self.cpu_seconds()
        self._grid.note_coordinator()
        tracemalloc.stop()
        return self._grid.site_peak, self._grid.coordinator_peak


@contextmanager
def in_own_process(contender: str, values: int) -> Iterator[Federation]:
    """In one process, the small model would reuse the large one's pages and pay for none."""
    BaseManager.register("Federation", Federation)
    with BaseManager() as manager:
        yield manager.Federation(contender, values)  # type: ignore[attr-defined]


def measure(sheet: Sheet, name: str) -> dict[str, object]:
    with in_own_process(name, SMALL) as small, in_own_process(name, LARGE) as large:
        turns = [(*small.cpu_seconds(), *large.cpu_seconds()) for _ in range(TURNS)]
        few, many = small.peak_bytes(), large.peak_bytes()
    short, short_user, long, long_user = zip(*turns, strict=True)
    most_growth, most_sizes = (None, None) if name == PLAIN else (MOST_GROWTH, 4)
    sheet.add(f"A round's CPU time at 50M: {name}", statistics.median(long), "s")
    sheet.add(f"Growth in time: {name}", median_ratio(long, short), "×", at_most=most_growth)
    sheet.add(
        f"The same without the kernel's time: {name}", median_ratio(long_user, short_user), "×"
    )
    growth = max(more / less for more, less in zip(many, few, strict=True))
    sheet.add(f"Growth in memory: {name}", growth, "×", at_most=most_growth)
    site, coordinator = (peak / (4 * LARGE) for peak in many)
    sheet.add(f"A site's peak: {name}", site, "model sizes")
    sheet.add(f"The coordinator's peak: {name}", coordinator, "model sizes", at_most=most_sizes)
    return {"seconds": turns, "peak_bytes": [few, many]}


def main() -> None:
    sheet = Sheet("scaling")
    sheet.finish(**{name: measure(sheet, name) for name in (SECRET_SHARING, LATTICE, PLAIN)})


if __name__ == "__main__":
    main()

"""Contenders take turns at the same round, on any grid."""

import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import cast

from flwr.app import ArrayRecord
from flwr.serverapp import Grid

from benchmarks import workload
from benchmarks.contenders import build_round
from benchmarks.local_grid import LocalGrid
from benchmarks.site_app import build_app
from benchmarks.stopwatch import family_seconds


@dataclass(frozen=True)
class Lap:
    """One round. Only a local grid meters the added time and the bytes, of the median site.

    `cpu_seconds` are those of this process and of Ray's, which it started.
    """

    seconds: float
    error: float
    cpu_seconds: float
    added_seconds: float = 0.0
    bytes_up: float = 0.0


@dataclass
class Laps:
    """A contender's rounds. The first sets up keys and ranges, so it stands apart."""

    first: Lap
    steady: list[Lap] = field(default_factory=list)

    def each(self, figure: str) -> list[float]:
        return [getattr(lap, figure) for lap in self.steady]

    def median(self, figure: str) -> float:
        return statistics.median(self.each(figure))

    @property
    def error(self) -> float:
        return max(self.first.error, *self.each("error"))


class Race:
    """Every round starts from the same float32 model, and is checked against the exact mean."""

    def __init__(self, grid: Grid | LocalGrid, contenders: Sequence[str], values: int) -> None:
        self.laps: dict[str, Laps] = {}
        self._grid, self._model = grid, workload.first_model(values)
        self._silent: set[int] = set()
        self._rounds = {
            name: build_round(name, cast(Grid, grid), self._silent) for name in contenders
        }
        self._number = 0

    @classmethod
    def local(cls, contenders: Sequence[str], sites: int, values: int) -> "Race":
        return cls(LocalGrid(build_app, sites), contenders, values)

    def turns(self, count: int) -> Iterator[None]:
        """Run the first rounds, and then pause after each steady round of all contenders."""
        self.laps = {name: Laps(self.lap(name)) for name in self._rounds}
        for _ in range(count):
            for name, laps in self.laps.items():
                laps.steady.append(self.lap(name))
            yield

    def run(self, count: int) -> dict[str, Laps]:
        for _ in self.turns(count):
            pass
        return self.laps

    def lap(self, name: str, dropped: int = 0) -> Lap:
        """Run one round, in which this many sites of the cohort never answer."""
        grid, sites = self._grid, list(self._grid.get_node_ids())
        self._silent.clear()
        self._silent.update(sites[:dropped])
        self._number += 1
        start = ArrayRecord(self._model)
        cpu_before, started = family_seconds(), time.perf_counter()
        mean = self._rounds[name](self._number, start)
        seconds, cpu_seconds = time.perf_counter() - started, family_seconds() - cpu_before
        error = workload.largest_error(mean.to_numpy_ndarrays(), self._model, sites[dropped:])
        if not isinstance(grid, LocalGrid):
            return Lap(seconds, error, cpu_seconds)
        meters = [statistics.median(each.values()) for each in (grid.added_seconds, grid.bytes_up)]
        grid.clear_meters()
        return Lap(seconds, error, cpu_seconds, *meters)

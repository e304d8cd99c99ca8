"""`flower-secure bench`: sweeps that measure what fits in the time, and extrapolate the rest."""

import json
import math
import os
import platform
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from flower_secure.errors import SettingError
from flower_secure.files import require_replaceable, write_output
from flower_secure.report.findings import duration, size
from flower_secure.simulations.overhead import engine, plots
from flower_secure.simulations.overhead.baselines import BASELINES
from flower_secure.simulations.overhead.cost import (
    LATTICE,
    PACKED,
    TEXTBOOK_PAILLIER,
    TEXTBOOK_SHARES,
    TITLES,
    Cost,
    Network,
    Setup,
    table,
)
from flower_secure.simulations.overhead.engine import measure_engine
from flower_secure.simulations.overhead.kernels import Workload, crypto_cost
from flower_secure.simulations.overhead.prediction import predict

FORMAT = 1
ENGINE, CRYPTO, BASELINE = "engine", "crypto", "baseline"

_KEY_DRAWS = 3
_KEY_SHARE_OF_TIME = 0.1
# Quick rounds are noisy, so they get more tries.
_QUICK_SECONDS, _QUICK_REPEATS = 0.5, 3
# These cost the same for each further value, so they lose least by being extrapolated.
_LINEAR_METHODS, _LINEAR_PENALTY = (PACKED, TEXTBOOK_PAILLIER, TEXTBOOK_SHARES), 4
_MODEL_COPIES_A_SITE = 5

KEY_SIZES = (1024, 2048, 3072, 4096)

STUDY_FILE = "overhead.json"


@dataclass(frozen=True)
class Measurement:
    """A set-up, and the level at which it is measured."""

    setup: Setup
    level: str


@dataclass(frozen=True)
class Sweep:
    """Varies one field of `Setup`."""

    axis: str
    steps: Sequence[int]
    sites: int
    values: int
    methods: Sequence[str] = tuple(TITLES)

    def series(self, method: str) -> list[Measurement]:
        # The engine refuses 1024 bits, and all key sizes must be measured alike.
        level = BASELINE if method in BASELINES else CRYPTO if self.axis == "key_bits" else ENGINE
        changes: list[dict[str, Any]] = [{self.axis: step} for step in self.steps]
        base = Setup(method, self.sites, self.values)
        return [Measurement(replace(base, **change), level) for change in changes]


SWEEPS = (
    Sweep("values", (1000, 10_000, 100_000, 1_000_000, 5_000_000), 5, 10_000),
    Sweep("key_bits", KEY_SIZES, 5, 2000, (PACKED, LATTICE, TEXTBOOK_PAILLIER)),
    Sweep("sites", (2, 5, 20, 100, 1000), 5, 10_000),
)


class _Budget:
    def __init__(self, seconds: float) -> None:
        self._seconds, self._wall, self._cpu = seconds, time.monotonic(), time.process_time()

    @property
    def spent(self) -> float:
        return time.monotonic() - self._wall

    def allows(self, cpu_seconds: float) -> bool:
        """Allow for other programs' use of the cores, as seen so far."""
        slowdown = max(1.0, self.spent / max(time.process_time() - self._cpu, 1e-3))
        return self.spent + slowdown * cpu_seconds <= self._seconds


def run_sweeps(
    network: Network,
    seconds: float,
    say: Callable[[str], None],
    sweeps: Sequence[Sweep] = SWEEPS,
    key_sizes: Sequence[int] = KEY_SIZES,
) -> dict[str, Any]:
    """Measure, cheapest first, for about this long. Return what `overhead.json` holds."""
    if not seconds > 0:
        raise SettingError("seconds", seconds, "a positive number")
    budget = _Budget(seconds)
    series = [(sweep.axis, sweep.series(method)) for sweep in sweeps for method in sweep.methods]
    say("Calibrating, to see which points fit in the time.")
    predicted = {job: predict(job.setup) for _, jobs in series for job in jobs}
    say("Timing key set-up.")
    key_setup = _key_setup(key_sizes, _KEY_SHARE_OF_TIME * seconds)
    measured = _measure_what_fits(predicted, budget, say)
    points = [
        _describe(axis, job, *_cost(job, jobs, measured, predicted), network)
        for axis, jobs in series
        for job in jobs
    ]
    return {
        "format": FORMAT,
        "data": "generated",
        "machine": {
            "system": platform.platform(),
            "cores": os.cpu_count(),
            "python": platform.python_version(),
        },
        "seconds": budget.spent,
        "network": asdict(network),
        "key_setup": key_setup,
        "points": points,
    }


def _measure_what_fits(
    predicted: Mapping[Measurement, Cost], budget: _Budget, say: Callable[[str], None]
) -> dict[Measurement, Cost]:
    efforts = {job: _effort(job, cost) for job, cost in predicted.items()}

    def rank(job: Measurement) -> float:
        return efforts[job] * (_LINEAR_PENALTY if job.setup.method in _LINEAR_METHODS else 1)

    measured = {}
    for number, job in enumerate(sorted(efforts, key=rank), start=1):
        setup = job.setup
        memory = _MODEL_COPIES_A_SITE * setup.sites * setup.model_bytes
        fits = budget.allows(efforts[job]) and memory < psutil.virtual_memory().available
        key = f", {setup.key_bits}-bit key" if setup.key_bits != Setup.key_bits else ""
        say(
            f"[{number}/{len(efforts)}, {budget.spent:.0f} s] {TITLES[setup.method]}, "
            f"{setup.sites:,} sites × {setup.values:,} values{key}: "
            f"{'measuring' if fits else 'extrapolated'}"
        )
        if fits:
            measured[job] = _measure(job, _QUICK_REPEATS if efforts[job] < _QUICK_SECONDS else 1)
    return measured


def _measure(job: Measurement, repeats: int) -> Cost:
    if job.level == ENGINE:
        return measure_engine(job.setup, repeats)
    if job.level == CRYPTO:
        return crypto_cost(Workload(job.setup), sampled=False)
    costs = (BASELINES[job.setup.method](job.setup)[1] for _ in range(repeats))
    return min(costs, key=lambda cost: cost.computing_seconds)


def _effort(job: Measurement, cost: Cost) -> float:
    """Estimate the CPU time that measuring takes, with all parties in this process."""
    setup = job.setup
    if setup.method == TEXTBOOK_PAILLIER:
        return cost.computing_seconds
    effort = setup.sites * cost.site_seconds + cost.coordinator_seconds
    if job.level == ENGINE:
        # The first round, which settles the ranges, has two sums.
        first = predict(replace(setup, values=1))
        effort += 2 * (setup.sites * first.site_seconds + first.coordinator_seconds)
    return effort


def _cost(
    job: Measurement,
    series: Sequence[Measurement],
    measured: Mapping[Measurement, Cost],
    predicted: Mapping[Measurement, Cost],
) -> tuple[Cost, dict[str, int] | str | None]:
    """Return a point's cost, and what it is extrapolated from, if it is."""
    if job in measured:
        return measured[job], None
    anchors = [other for other in series if other in measured]
    if not anchors:
        return predicted[job], "calibration"
    anchor = min(anchors, key=lambda other: abs(series.index(other) - series.index(job)))
    # The prediction gives the growth, and the nearest measured point gives the level.
    seen, expected = asdict(measured[anchor]), asdict(predicted[anchor])
    scaled = {
        name: value * seen[name] / expected[name] if expected[name] else value
        for name, value in asdict(predicted[job]).items()
    }
    return replace(Cost(**scaled), exchanges=predicted[job].exchanges), _sizes(anchor.setup)


def _sizes(setup: Setup) -> dict[str, int]:
    return {"sites": setup.sites, "values": setup.values, "key_bits": setup.key_bits}


def _describe(
    axis: str, job: Measurement, cost: Cost, source: dict[str, int] | str | None, network: Network
) -> dict[str, Any]:
    figures = {
        name: value if name.endswith("seconds") else round(value)
        for name, value in asdict(cost).items()
    }
    return {
        "sweep": axis,
        "method": job.setup.method,
        **_sizes(job.setup),
        "level": job.level,
        "extrapolated": source is not None,
        "extrapolated_from": source,
        **figures,
        "expansion": cost.bytes_up / job.setup.model_bytes,
        "computing_seconds": cost.computing_seconds,
        "transfer_seconds": network.transfer_seconds(cost),
        "round_seconds": network.round_seconds(cost),
    }


def _key_setup(key_sizes: Sequence[int], allowed_seconds: float) -> list[dict[str, Any]]:
    """Deal real keys, always at the smallest size, and at larger ones while time allows."""
    rows: list[dict[str, Any]] = []
    rate = math.nan
    for key_bits in sorted(key_sizes):
        effort = engine.dealing_effort(key_bits)
        draws = _KEY_DRAWS if not rows or _KEY_DRAWS * rate * effort <= allowed_seconds else 0
        if draws:
            rate = engine.dealing_seconds(key_bits, draws) / effort
        seconds = rate * effort
        rows.append(
            {"key_bits": key_bits, "seconds": seconds, "draws": draws, "extrapolated": not draws}
        )
    return rows


def bench(out: Path, network: Network, seconds: float, say: Callable[[str], None]) -> None:
    for name in (STUDY_FILE, *plots.FILES):
        require_replaceable(out / name)
    study = run_sweeps(network, seconds, say)
    files = {STUDY_FILE: json.dumps(study, indent=2).encode() + b"\n"}
    files |= {name: plots.as_png(figure) for name, figure in plots.draw(study).items()}
    for name, content in files.items():
        write_output(out / name, content)
    say("\n".join(["", *_summary(study), "", f"Wrote {', '.join(files)} to {out}."]))


def _summary(study: Mapping[str, Any]) -> list[str]:
    by_size = [point for point in study["points"] if point["sweep"] == "values"]
    largest = max(by_size, key=lambda point: point["values"])
    rows = [("", "Site", "Coordinator", "Transfer", "Up", "Expansion")]
    rows += [
        (
            TITLES[point["method"]] + _mark(point),
            duration(point["site_seconds"]),
            duration(point["coordinator_seconds"]),
            duration(point["transfer_seconds"]),
            size(point["bytes_up"]),
            f"{point['expansion']:.2f}",
        )
        for point in by_size
        if point["values"] == largest["values"]
    ]
    dealing = (
        f"{row['key_bits']} bits {duration(row['seconds'])}{_mark(row)}"
        for row in study["key_setup"]
    )
    extrapolated = sum(point["extrapolated"] for point in study["points"])
    return [
        f"A round of {largest['sites']} sites × {largest['values']:,} generated values:",
        *table(rows),
        f"Key set-up, once a run: {', '.join(dealing)}.",
        "Rounds were timed under keys from ordinary primes, which cost the same to use.",
        f"* Extrapolated, as are {extrapolated} of the {len(study['points'])} points. "
        "More --seconds measures more of them.",
    ]


def _mark(row: Mapping[str, Any]) -> str:
    return "*" if row["extrapolated"] else ""

"""A benchmark's figures: printed as they come, and saved as JSON."""

import json
import os
import platform
import statistics
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
OUT = ROOT / "out" / "bench"
BENCHMARKS = (
    "deployed",
    "small_tensors",
    "simulate",
    "secret_sharing",
    "lattice",
    "packed",
    "mlp_upload",
    "thousand_sites",
    "ten_thousand_sites",
    "scaling",
    "compression",
    "rehearsal",
    "dp_step",
    "slots",
    "dataset_memory",
    "wide_tables",
    "long_tables",
)
_PACKAGES = ("flwr", "ray", "numpy", "gmpy2", "phe", "sf-heu", "tenseal")


@dataclass(frozen=True)
class Figure:
    """One measured value, and its target if it has one."""

    name: str
    value: float
    unit: str
    at_most: float | None = None
    at_least: float | None = None

    @property
    def missed(self) -> bool:
        within_most = self.at_most is None or self.value <= self.at_most
        return not (within_most and (self.at_least is None or self.value >= self.at_least))

    @property
    def measured(self) -> str:
        return _quantity(self.value, self.unit)

    @property
    def verdict(self) -> str:
        """The target and whether it is met, or nothing."""
        bounds = (("at most", self.at_most), ("at least", self.at_least))
        target = [f"{side} {_quantity(at, self.unit)}" for side, at in bounds if at is not None]
        return f"{' and '.join(target)}: {'MISSED' if self.missed else 'met'}" if target else ""


class Sheet:
    """Collects the figures of one benchmark."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._figures: list[Figure] = []
        self._load_before = os.getloadavg()[0]

    def add(
        self,
        name: str,
        value: float,
        unit: str = "",
        *,
        at_most: float | None = None,
        at_least: float | None = None,
    ) -> None:
        figure = Figure(name, float(value), unit, at_most, at_least)
        self._figures.append(figure)
        verdict = f"  [{figure.verdict}]" if figure.verdict else ""
        print(f"{name}: {figure.measured}{verdict}", flush=True)

    def finish(self, **samples: Any) -> None:
        """Save the figures with the samples behind them. Exit with 1 if a target is missed."""
        load = [round(self._load_before, 2), round(os.getloadavg()[0], 2)]
        print(f"Load average: {load[0]} before, {load[1]} after, on {os.cpu_count()} cores")
        content = {
            "machine": _machine(),
            "load_average": load,
            "figures": [asdict(figure) | {"missed": figure.missed} for figure in self._figures],
            "samples": samples,
        }
        OUT.mkdir(parents=True, exist_ok=True)
        text = json.dumps(content, indent=1, default=asdict)
        (OUT / f"{self._name}.json").write_text(text + "\n", encoding="utf-8")
        if any(figure.missed for figure in self._figures):
            raise SystemExit(1)


def median_ratio(tops: Iterable[float], bottoms: Iterable[float]) -> float:
    """Divide turn by turn, so that the machine's drift cancels."""
    return statistics.median(top / bottom for top, bottom in zip(tops, bottoms, strict=True))


def _quantity(value: float, unit: str) -> str:
    number = f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"
    return number + unit if unit in ("", "×", "%") else f"{number} {unit}"


def _machine() -> str:
    processor = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(line for line in lines if "model name" in line).partition(": ")[2]
    parts = [f"{os.cpu_count()} cores of {processor}", f"Python {platform.python_version()}"]
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            parts.append(f"{package} {metadata.version(package)}")
    return ", ".join(parts)

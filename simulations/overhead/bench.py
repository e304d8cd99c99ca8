"""Runs the study, writes its files and sums it up."""

import json
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from flower_secure.errors import FileError
from flower_secure.files import write_atomically
from flower_secure.simulations.overhead import plots
from flower_secure.simulations.overhead.cost import TITLES, Network
from flower_secure.simulations.overhead.study import run_study
from flower_secure.simulations.overhead.units import duration, size, table


def bench(out: Path, network: Network, seconds: float, say: Callable[[str], None]) -> None:
    _require_writable(out)
    study = run_study(network, seconds, say)
    files = {"overhead.json": json.dumps(study, indent=2).encode() + b"\n"}
    files |= {name: plots.as_png(figure) for name, figure in plots.draw(study).items()}
    for name, content in files.items():
        write_atomically(out / name, content)
    say("\n".join(["", *_summary(study), "", f"Wrote {', '.join(files)} to {out}."]))


def _require_writable(out: Path) -> None:
    """Fail before the measuring, not after it."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise FileError(f"{out} cannot be written: {error.strerror}") from None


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

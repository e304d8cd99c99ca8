"""Runs the study, writes its files and sums it up."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from flower_secure.files import require_replaceable, write_output
from flower_secure.report.findings import duration, size
from flower_secure.simulations.overhead import plots
from flower_secure.simulations.overhead.cost import TITLES, Network, table
from flower_secure.simulations.overhead.study import run_study

STUDY_FILE = "overhead.json"


def bench(out: Path, network: Network, seconds: float, say: Callable[[str], None]) -> None:
    for name in (STUDY_FILE, *plots.FILES):
        require_replaceable(out / name)
    study = run_study(network, seconds, say)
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

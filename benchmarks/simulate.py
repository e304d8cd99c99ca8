"""Ten rounds of `simulate` beside a bare `flwr run` of plain FedAvg, each up to its saved model."""

import statistics
import subprocess
import sysconfig
import tempfile
import time
from pathlib import Path

from benchmarks.figures import ROOT, Sheet, median_ratio
from flower_secure.simulations.launch.launcher import run_flower_app

TURNS, SITES = 3, 5


def bare(folder: Path) -> tuple[float, float]:
    """Return the seconds until the model is saved, and until the end."""
    config = {"data": str(ROOT / "simulations/data/nhanes.csv"), "out": str(folder / "model.pt")}
    started = time.time()
    run_flower_app(ROOT / "benchmarks/bare_app", config, SITES, lambda line: None)
    return (folder / "model.pt").stat().st_mtime - started, time.time() - started


def ours(folder: Path) -> tuple[float, float]:
    command = [Path(sysconfig.get_path("scripts"), "flower-secure"), "simulate", "--out", folder]
    command += ["--rounds", "10"]  # As many as the bare app has.
    started = time.time()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return (folder / "model.safetensors").stat().st_mtime - started, time.time() - started


def main() -> None:
    sheet, turns = Sheet("simulate"), []
    for _ in range(TURNS):
        with tempfile.TemporaryDirectory() as name:
            turns.append((*bare(Path(name)), *ours(Path(name, "out"))))
    plain, _, saved, whole = zip(*turns, strict=True)
    sheet.add("Until the model is saved: a bare `flwr run`", statistics.median(plain), "s")
    sheet.add("Until the model is saved: `simulate`", statistics.median(saved), "s")
    sheet.add("`simulate` over the bare run's", median_ratio(saved, plain), "×", at_most=1.25)
    sheet.add("`simulate` with its report", statistics.median(whole), "s")
    sheet.finish(turns=turns)


if __name__ == "__main__":
    main()

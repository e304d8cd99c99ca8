"""Turn the coordinator's report into the full one, once a simulation has ended."""

from pathlib import Path

from safetensors.numpy import load_file
from threadpoolctl import threadpool_limits

from flower_secure.simulations.app.output import MODEL_FILE, read_summary
from flower_secure.simulations.app.settings import Settings
from flower_secure.simulations.models.problem import Problem
from flower_secure.simulations.report.evidence import gather
from flower_secure.simulations.report.page import write_report


def complete_report(
    folder: Path, problem: Problem, settings: Settings, leakage_audit: bool
) -> Path:
    """Measure the model that was delivered. Nothing in the folder changes but the report."""
    with threadpool_limits(1):  # On busy cores, BLAS threads mostly wait for each other.
        evidence = gather(problem, settings, load_file(folder / MODEL_FILE), leakage_audit)
    return write_report(folder, read_summary(folder), evidence)

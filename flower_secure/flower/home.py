"""Where the audit logs go if nobody names a file."""

from pathlib import Path

from flwr.supercore.utils import get_flwr_home


def audit_folder() -> Path:
    """Return the folder, under Flower's home, that has a folder for each run."""
    return get_flwr_home() / "flower-secure" / "audit"


def run_folder(run: int) -> Path:
    """Return the folder of one run's logs."""
    return audit_folder() / str(run)

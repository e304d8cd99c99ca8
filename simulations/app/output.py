"""The files that a run leaves in its output folder."""

import json
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.numpy

from flower_secure.errors import SettingError
from flower_secure.files import check_format, write_atomically
from flower_secure.flower.home import run_folder
from flower_secure.simulations.models.problem import MODEL_FORMAT, MODEL_FORMAT_KEY

SUMMARY_FORMAT = 1
MODEL_FILE = "model.safetensors"
SUMMARY_FILE = "summary.json"
SCHEMA_FILE = "schema.toml"
AUDIT_FILE = "audit.jsonl"
SITE_LOGS_FOLDER = "site-logs"
LOG_FILE = "flower.log"


def prepare_folder(path: str, setting: str = "out") -> Path:
    """Make a folder now, so that no ε is spent on a run that cannot save its files."""
    folder = Path(path).expanduser().resolve()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise SettingError(setting, path, f"a writable folder ({error.strerror})") from None
    return folder


def write_results(
    folder: Path,
    weights: Mapping[str, Any],
    metadata: Mapping[str, str],
    summary: Mapping[str, Any],
) -> None:
    """Save the summary, and the model with a description of the input that it expects."""
    model = safetensors.numpy.save(dict(weights), {**metadata, MODEL_FORMAT_KEY: str(MODEL_FORMAT)})
    text = json.dumps(summary, indent=2, allow_nan=False) + "\n"
    write_atomically(folder / MODEL_FILE, model)
    write_atomically(folder / SUMMARY_FILE, text.encode())


def write_schema(folder: Path, text: str) -> Path:
    """Save a drafted schema, for review and for later runs."""
    write_atomically(folder / SCHEMA_FILE, text.encode())
    return folder / SCHEMA_FILE


def keep_site_logs(folder: Path, run: int) -> None:
    """Copy the virtual sites' audit logs out of Flower's home, which may end with the run."""
    if (written := run_folder(run)).is_dir():
        shutil.copytree(written, folder / SITE_LOGS_FOLDER / str(run), dirs_exist_ok=True)


def read_summary(folder: Path) -> dict[str, Any]:
    summary = dict(json.loads((folder / SUMMARY_FILE).read_bytes()))
    check_format(folder / SUMMARY_FILE, "summary", summary.get("format"), SUMMARY_FORMAT)
    return summary

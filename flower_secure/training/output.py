"""The files that a run leaves in its output folder."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors.numpy

from flower_secure.errors import FileError, SettingError
from flower_secure.files import (
    check_format,
    make_folder,
    naming_failure,
    record_output,
    require_replaceable,
    require_writable,
    write_output,
)
from flower_secure.flower.runtime import run_folder
from flower_secure.report.page import REPORT_FILE
from flower_secure.training.problem import MODEL_FORMAT, MODEL_FORMAT_KEY
from flower_secure.trust.audit.chain import Chain

SUMMARY_FORMAT = 1
MODEL_FILE = "model.safetensors"
SUMMARY_FILE = "summary.json"
SCHEMA_FILE = "schema.toml"
AUDIT_FILE = "audit.jsonl"
SITE_LOGS_FOLDER = "site-logs"
LOG_FILE = "flower.log"
SHAREABLE_FOLDER = "shareable"


def full_path(path: str | Path) -> Path:
    """Spell a user's path so that it means the same in every process of the run."""
    # Path's own methods raise RuntimeError for a loop of links, or an unknown ~user.
    return Path(os.path.realpath(os.path.expanduser(path)))


def prepare_folder(path: str, setting: str = "out") -> Path:
    """Make a folder now, so that no ε is spent on a run that cannot save its files."""
    folder = full_path(path)
    try:
        make_folder(folder)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise SettingError(setting, path, f"a writable folder ({error.strerror})") from None
    return folder


def prepare_results(out: str, inputs: Sequence[Path]) -> Path:
    """Make the output folder, and refuse one in which a run would fail or destroy something."""
    folder = prepare_folder(out)
    for name in (MODEL_FILE, SUMMARY_FILE, REPORT_FILE):
        require_replaceable(folder / name, inputs)
    if os.path.lexists(folder / SHAREABLE_FOLDER):
        require_replaceable(folder / SHAREABLE_FOLDER / MODEL_FILE, inputs)
    require_writable(folder / AUDIT_FILE, inputs)
    if (folder / AUDIT_FILE).exists():
        Chain(folder / AUDIT_FILE, durable=True).require_appendable()
    if os.path.lexists(folder / SITE_LOGS_FOLDER):
        prepare_folder(str(folder / SITE_LOGS_FOLDER))
    return folder


def write_model(folder: Path, weights: Mapping[str, Any], metadata: Mapping[str, str]) -> None:
    """Save the model, with a description of the input that it expects."""
    model = safetensors.numpy.save(dict(weights), {**metadata, MODEL_FORMAT_KEY: str(MODEL_FORMAT)})
    write_output(folder / MODEL_FILE, model)


def set_apart_model(folder: Path, is_covered: bool) -> str:
    """Copy a model that ε covers to a folder of its own, and say what may be shared."""
    copy = folder / SHAREABLE_FOLDER / MODEL_FILE
    if is_covered:
        write_output(copy, (folder / MODEL_FILE).read_bytes())
        return f"Share only {copy.parent}: all else in {folder} is outside ε"
    if copy.exists():  # An earlier run's would pass for this one's.
        require_replaceable(copy)
        copy.unlink()
    return f"Keep all of {folder} with the data: no ε covers this model as a whole"


def write_summary(folder: Path, summary: Mapping[str, Any]) -> None:
    text = json.dumps(summary, indent=2, allow_nan=False) + "\n"
    write_output(folder / SUMMARY_FILE, text.encode())


def write_schema(folder: Path, text: str, inputs: Sequence[Path]) -> Path:
    """Save a drafted schema, for review and for later runs. A reviewed one stops the run."""
    require_replaceable(path := folder / SCHEMA_FILE, inputs)
    write_output(path, text.encode())
    return path


@contextmanager
def open_log(folder: Path, inputs: Sequence[Path]) -> Iterator[Callable[[str], None]]:
    """Begin Flower's log, and give a function that adds a line to it."""
    path = folder / LOG_FILE
    require_writable(path, inputs)
    write_output(path, b"")

    def add(line: str) -> None:
        with naming_failure(path), path.open("a", encoding="utf-8") as log:
            print(line, file=log)

    try:
        yield add
    finally:
        with suppress(FileError):  # The next run then keeps this log beside its own.
            record_output(path)


def keep_site_logs(folder: Path, run: int) -> None:
    """Copy the virtual sites' audit logs out of Flower's home, which may end with the run."""
    for log in run_folder(run).glob("*.jsonl"):
        with naming_failure(copy := folder / SITE_LOGS_FOLDER / str(run) / log.name):
            make_folder(copy.parent)
            shutil.copy2(log, copy)


def read_summary(folder: Path) -> dict[str, Any]:
    summary = dict(json.loads((folder / SUMMARY_FILE).read_bytes()))
    check_format(folder / SUMMARY_FILE, "summary", summary.get("format"), SUMMARY_FORMAT)
    return summary

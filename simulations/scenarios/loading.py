"""From a run's settings to its problem, and a fingerprint of the files that it reads."""

import hashlib
import os
import stat
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from pkgutil import resolve_name

from flower_secure.errors import FileError
from flower_secure.training.choices import IMAGING, TABLES
from flower_secure.training.problem import Problem
from flower_secure.training.settings import Settings

# By name, so that only a scenario with a network pays for loading torch.
_BUILT_IN = {
    "nhanes": "nhanes:load_diabetes",
    "imaging": "generated:load_scans",
    "iot": "generated:load_devices",
    "mlp": "generated:load_digits",
}
_OF_FILES = {IMAGING: "own_images:load_for_cnn", TABLES: "own_tables:load_tables"}
FINGERPRINT_KEY = "data-fingerprint"
# With a label, a checksum that is published beside a file does not give its fingerprint.
_LABEL = b"flower-secure simulation data v1"


def load_problem(settings: Settings) -> Problem:
    """Return a simulation's problem, or raise FileError for a file that cannot be used."""
    if settings.data is None:
        return _load(_BUILT_IN[settings.scenario], (settings.num_sites, settings.seed), "")
    name = "own_images:load_for_head" if settings.has_backbone else _OF_FILES[settings.scenario]
    return _load(name, (settings,), fingerprint(settings.shared_files))


# A Ray worker plays many sites, in every round. The fingerprint notices a file that has changed.
@lru_cache(maxsize=1)
def _load(name: str, arguments: tuple[object, ...], _fingerprint: str) -> Problem:
    problem: Problem = resolve_name(f"{__package__}.{name}")(*arguments)
    return problem


def fingerprint(files: Sequence[Path]) -> str:
    """Give a value that only someone who can read the files knows.

    A site trains on a named file only if the coordinator sends this, and so has the rows already.
    """
    digests = [_digest(path) for path in files]
    for path, digest in zip(files, digests, strict=True):
        if digests.count(digest) > 1:
            raise FileError(f"{path} is given twice, or has a copy: keep a patient at one site")
    return hashlib.sha256(b"".join(digests)).hexdigest()


def _digest(path: Path) -> bytes:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise FileError(f"{path} is not a file")
        return _read_digest(path, (status.st_ino, status.st_size, status.st_ctime_ns))
    except OSError as error:
        raise FileError(f"{path} cannot be read: {error.strerror}") from None


@lru_cache(maxsize=1024)
def _read_digest(path: Path, _version: tuple[int, ...]) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.sha256(_LABEL)).digest()

"""Features on disk, so that they are computed once. They are patients' data, without noise."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from flower_secure.errors import FileError
from flower_secure.files import make_folder, read_tensors, write_atomically
from flower_secure.simulations.images.backbone import Backbone
from flower_secure.simulations.images.collection import Images
from flower_secure.tables.patients import Patients

FORMAT = 1
_FORMAT, _ENCODING = "flower-secure-format", "encoding-digest"


def features_of(images: Images, backbone: Backbone, folder: Path | None) -> NDArray[np.float32]:
    """Compute them, unless the folder has them already."""
    if folder is None:
        return backbone.features(images)
    name = hashlib.sha256(images.version + backbone.digest.encode()).hexdigest()[:32]
    if not (path := folder / f"{name}.safetensors").exists():
        store(path, Patients(backbone.features(images), np.zeros(0, np.float32)), backbone.digest)
    return load(path)[0].features


def store(path: Path, rows: Patients, encoding: str) -> None:
    """Write rows for their owner's eyes alone. Patients become numbers."""
    arrays: dict[str, NDArray[Any]] = {"features": rows.features, "labels": rows.labels}
    if rows.ids is not None:
        arrays["patients"] = np.unique(rows.ids, return_inverse=True)[1]
    make_folder(path.parent)
    content = safetensors.numpy.save(arrays, {_FORMAT: str(FORMAT), _ENCODING: encoding})
    write_atomically(path, content, 0o600)


def load(path: Path) -> tuple[Patients, str]:
    """Read what `store` wrote."""
    metadata, arrays = read_tensors(path, "file of features", FORMAT, _FORMAT)
    try:
        ids = arrays["patients"].astype(np.str_) if "patients" in arrays else None
        return Patients(arrays["features"], arrays["labels"], ids), metadata[_ENCODING]
    except (LookupError, TypeError, ValueError):
        raise FileError(f"{path} is damaged: remove it, and compute it again") from None

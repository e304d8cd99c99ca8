"""From a path to its images: an .npz archive, or a table that lists image files.

Errors name the file and the array or column, never a value.
"""

import hashlib
import math
import zipfile
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flower_secure.errors import FileError
from flower_secure.tables.cells import MISSING_MARKS, clashes, name_key, value_key
from flower_secure.tables.identifiers import find_repeated_id, is_repeated_id, refuse_at_two_sites
from flower_secure.tables.lots import name_rows
from flower_secure.tables.sheet import Sheet, read_sheet
from flower_secure.training.images.collection import MOST_CLASSES, Images, require_size
from flower_secure.training.images.pictures import check_picture, read_picture

FILE, LABEL, PATIENT, SITE = "file", "label", "patient", "site"

_ARRAYS = ("images", "labels", "patients", "classes")
MOST_BYTES = 2**34


def read_images(
    path: Path, *, labelled: bool = True, as_in_0_1: bool = False, as_one_site: bool = False
) -> Images:
    """Read an .npz file, a table that lists image files, or its folder. Raises FileError.

    With `as_one_site`, an id repeats even if its rows name different sites.
    """
    if path.is_dir():
        if len(tables := sorted(path.glob("*.csv"))) != 1:
            raise FileError(f"{path} must hold one .csv that lists its images, not {len(tables)}")
        path = tables[0]
    if path.suffix.lower() == ".npz":
        return read_archive(path, labelled)
    return read_listing(path, labelled, as_in_0_1, as_one_site)


def read_listing(path: Path, labelled: bool, as_in_0_1: bool, as_one_site: bool) -> Images:
    """Paths are relative to the table's folder."""
    sheet = read_sheet(path, (FILE, LABEL, PATIENT, SITE))
    cells = sheet.column(FILE)
    captions = cells.by_row()
    files = [path.parent / caption.replace("\\", "/") for caption in captions]
    sheet.refuse(FILE, ~cells.filled(), "it names no image")
    version = hashlib.sha256()
    for row, file in zip(sheet.rows, files, strict=True):
        if not file.is_file():
            raise FileError(f"{path}, row {row}: there is no file {file}")
        status = file.stat()
        version.update(repr((str(file.absolute()), status.st_size, status.st_ctime_ns)).encode())
    labels = patients = sites = repeated = None
    if labelled:
        repeats = pd.Series([file.resolve() for file in files]).duplicated().to_numpy()
        sheet.refuse(FILE, repeats, "the image is listed twice")
        labels = _keys(sheet, LABEL)
        patients, sites = (_keys(sheet, n) if _has(sheet, n) else None for n in (PATIENT, SITE))
        if patients is None:
            site = None if sites is None or as_one_site else SITE
            repeated = find_repeated_id(sheet, MISSING_MARKS, site)
    if patients is not None and sites is not None:
        advice = "keep a patient at one site, or put the site before ids that are its own"
        refuse_at_two_sites(sheet, PATIENT, patients, sites, advice)
    return Images(
        path=path,
        picture=lambda at: read_picture(files[at], as_in_0_1),
        check=lambda: list(map(check_picture, files)),
        channels=3,
        captions=captions,
        labels=labels,
        patients=patients,
        sites=sites,
        names=pd.util.hash_array(np.array(captions if patients is None else patients, object)),
        version=version.digest(),
        repeated_id=repeated,
    )


def _has(sheet: Sheet, name: str) -> bool:
    """A column such as `patient_id` must not be passed over, or ε would be for single images."""
    keys = list(map(name_key, sheet.names))
    alike = [own for own, key in zip(sheet.names, keys, strict=True) if name in key]
    if alike and name not in keys:
        raise FileError(f"{sheet.path}, column {alike[0]!r}: name it {name!r}, or remove it")
    return bool(alike)


def _keys(sheet: Sheet, name: str) -> NDArray[np.str_]:
    cells = sheet.column(name)
    keys = cells.value_keys().astype(np.str_)[cells.codes]
    absent = np.isin(keys, list(map(value_key, MISSING_MARKS)))
    sheet.refuse(name, absent, "it is missing: fill it in, or remove the row")
    if name == LABEL:
        problem = "the label differs from another only in case: write one class's alike"
        sheet.refuse(name, cells.cased_codes()[cells.codes], problem)
    if name == PATIENT:
        similar = clashes(cells.many_keys(False), cells.texts)[cells.codes]
        advice = "write one patient's alike, and give different patients ids that differ more"
        sheet.refuse(name, similar, f"the id differs from another only in case or zeros: {advice}")
    return np.asarray(keys)


def read_archive(path: Path, labelled: bool) -> Images:
    """Read and check all of it."""
    arrays = _read_arrays(path, _ARRAYS if labelled else _ARRAYS[:1])
    images = _checked_images(path, arrays["images"])
    classes = _checked_classes(path, arrays["classes"]) if "classes" in arrays else ()
    labels = np.zeros(len(images), np.float32)
    if labelled:
        labels = _checked_labels(path, arrays["labels"], len(images), len(classes) or MOST_CLASSES)
    ids = _checked_ids(path, arrays["patients"], len(images)) if "patients" in arrays else None
    white = np.float32(255 if images.dtype == np.uint8 else 1)
    version = hashlib.sha256(repr((images.shape, images.dtype)).encode())
    version.update(np.ascontiguousarray(images).data)
    return Images(
        path=path,
        picture=lambda at: images[at].astype(np.float32) / white,
        channels=images.shape[3],
        captions=list(map(str, range(len(images)))),
        labels=labels.astype(np.intp).astype(np.str_) if labelled else None,
        patients=ids,
        names=_name_images(images, labels) if ids is None else pd.util.hash_array(ids.astype("O")),
        classes=classes,
        version=version.digest(),
        repeated_id=_repeated_id(path) if labelled and ids is None else None,
    )


def _repeated_id(path: Path) -> str | None:
    def counts(name: str) -> NDArray[np.intp]:
        return np.unique(_read_array(path, archive, name), return_counts=True)[1]

    with np.load(path, allow_pickle=False) as archive:
        return next((name for name in archive if is_repeated_id(name, partial(counts, name))), None)


def _name_images(images: NDArray[Any], labels: NDArray[np.float32]) -> NDArray[np.uint64]:
    digests = b"".join(hashlib.sha256(image.tobytes()).digest() for image in images)
    words = np.frombuffer(digests, "<u8").reshape(len(images), -1)
    return name_rows(pd.DataFrame(words).assign(label=labels))


def _read_arrays(path: Path, names: tuple[str, ...]) -> dict[str, NDArray[Any]]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            if (
                sum(each.file_size for each in cast(zipfile.ZipFile, archive.zip).infolist())
                > MOST_BYTES
            ):
                limit = f"{MOST_BYTES:,} bytes when unpacked, which is the limit"
                raise FileError(f"{path} has over {limit}: list image files in a table")
            for name in names[:2]:
                if name not in archive:
                    raise FileError(f"{path} has no array named {name!r}")
            present = (name for name in names if name in archive)
            return {name: _read_array(path, archive, name) for name in present}
    except OSError as error:
        raise FileError(f"{path} cannot be read: {error.strerror}") from None
    except (zipfile.BadZipFile, NotImplementedError, UnicodeError):
        raise FileError(f"{path} is not an .npz file: write it with numpy.savez") from None


def _read_array(path: Path, archive: np.lib.npyio.NpzFile, name: str) -> NDArray[Any]:
    """Check an array's header, and only then take the memory that it asks for."""
    try:
        zipped = cast(zipfile.ZipFile, archive.zip)
        with zipped.open(member := zipped.getinfo(f"{name}.npy")) as file:
            is_first = np.lib.format.read_magic(file) == (1, 0)
            read = getattr(np.lib.format, f"read_array_header_{1 if is_first else 2}_0")
            shape, _, dtype = read(file)
        if dtype.hasobject:
            problem = "holds Python objects, which are never unpickled: save numbers or text"
        elif math.prod(shape) * max(1, dtype.itemsize) > member.file_size:
            problem = "is damaged: it is shorter than its shape"
        else:
            require_size(path, math.prod(shape[1:3]))
            return np.asarray(archive[name])
    except FileError:
        raise
    except MemoryError:
        problem = "does not fit in memory"
    except Exception:
        problem = "is damaged, or was not written by numpy.savez"
    raise FileError(f"{path}: {name!r} {problem}")


def _checked_images(path: Path, images: NDArray[Any]) -> NDArray[Any]:
    if images.ndim == 3:
        images = images[..., None]
    if images.ndim != 4 or images.shape[3] not in (1, 3) or not images.size:
        shapes = "(rows, height, width) or (rows, height, width, 1 or 3), and not be empty"
        raise FileError(f"{path}: 'images' must have the shape {shapes}")
    # Scaling by the rows' own range would be a use of the data that ε does not cover.
    is_scaled = images.dtype.kind == "f" and 0 <= images.min() <= images.max() <= 1
    if not (images.dtype == np.uint8 or is_scaled):
        raise FileError(f"{path}: 'images' must be uint8, or floats from 0 to 1 with no NaN")
    return images


def _checked_classes(path: Path, stated: NDArray[Any]) -> tuple[str, ...]:
    names: tuple[str, ...] = ()
    if stated.dtype.kind == "U" and stated.ndim == 1:
        names = tuple(stated.tolist())
    elif stated.dtype.kind in "iu" and stated.size == 1:
        names = tuple(map(str, range(min(stated.item(), MOST_CLASSES + 1))))
    if not 2 <= len(set(map(value_key, names))) == len(names) <= MOST_CLASSES:
        allowed = f"one whole number from 2 to {MOST_CLASSES}, or so many different names"
        raise FileError(f"{path}: 'classes' must be {allowed}")
    return names


def _checked_labels(
    path: Path, labels: NDArray[Any], rows: int, classes: int
) -> NDArray[np.float32]:
    labels = _one_for_each_image(path, "labels", labels, rows)
    if labels.dtype.kind not in "biuf" or not np.isin(labels, np.arange(classes)).all():
        raise FileError(f"{path}: 'labels' must be whole numbers from 0 to {classes - 1}")
    return labels.astype(np.float32)


def _checked_ids(path: Path, ids: NDArray[Any], rows: int) -> NDArray[np.str_]:
    ids = _one_for_each_image(path, "patients", ids, rows)
    if ids.dtype.kind not in "iuU":
        raise FileError(f"{path}: 'patients' must be integers or text")
    return ids.astype(np.str_)


def _one_for_each_image(path: Path, name: str, values: NDArray[Any], rows: int) -> NDArray[Any]:
    if values.shape not in ((rows,), (rows, 1)):
        raise FileError(f"{path}: {name!r} must have one value for each image")
    return values.ravel()

"""From a path to its images: an archive, or a table of image files, labels, patients and sites."""

import hashlib
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flower_secure.errors import FileError
from flower_secure.tables.cells import MISSING_MARKS, clashes, name_key, value_key
from flower_secure.tables.identifiers import find_repeated_id
from flower_secure.tables.sheet import Sheet, read_sheet
from flower_secure.training.images.archive import read_archive
from flower_secure.training.images.collection import Images
from flower_secure.training.images.pictures import check_picture, read_picture

FILE, LABEL, PATIENT, SITE = "file", "label", "patient", "site"


def read_images(path: Path, *, labelled: bool = True, as_in_0_1: bool = False) -> Images:
    """Read an .npz file, or a table that lists image files. Raises FileError."""
    if path.suffix.lower() == ".npz":
        return read_archive(path, labelled)
    return read_listing(path, labelled, as_in_0_1)


def read_listing(path: Path, labelled: bool, as_in_0_1: bool = False) -> Images:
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
            repeated = find_repeated_id(sheet, MISSING_MARKS, None if sites is None else SITE)
    if patients is not None and sites is not None:
        moved = pd.Series(sites).groupby(patients).transform("first").to_numpy() != sites
        advice = "keep a patient at one site, or put the site before ids that are its own"
        sheet.refuse(PATIENT, moved, f"the patient is at another site too: {advice}")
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

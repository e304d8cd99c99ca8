"""The pixels of one PNG, JPEG or DICOM file. Errors name the file, never a value in it."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from flower_secure.errors import FileError
from flower_secure.extras import import_extra
from flower_secure.simulations.images.collection import Picture

MOST_PIXELS = 100_000_000


def read_picture(path: Path) -> Picture:
    """A file that is not named as a PNG or a JPEG is DICOM, which often has no extension."""
    is_dicom = path.suffix.lower() not in (".png", ".jpg", ".jpeg")
    try:
        with warnings.catch_warnings(action="ignore"):  # They may quote a patient's details.
            values = _read_dicom(path) if is_dicom else _read_photograph(path)
    except FileError:
        raise
    except Exception as error:
        problem = f"it is damaged, or is not {'DICOM with pixels' if is_dicom else 'PNG or JPEG'}"
        if isinstance(error, RuntimeError) and is_dicom:
            problem = "its compression needs a decoder for pydicom: pip install 'pylibjpeg[all]'"
        reason = getattr(error, "strerror", None) or problem
        raise FileError(f"{path} cannot be read as an image: {reason}") from None
    if not np.isfinite(values).all():
        raise FileError(f"{path} has pixels that are not numbers")
    return np.asarray(np.atleast_3d(values), np.float32)


def _read_photograph(path: Path) -> NDArray[Any]:
    with Image.open(path, formats=("PNG", "JPEG")) as opened:
        _require_size(path, opened.width * opened.height)
        image = ImageOps.exif_transpose(opened)
    # Pillow would turn every value above 255 white.
    if image.mode.startswith("I"):
        return _stretched(np.asarray(image))
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    return np.asarray(image.convert(mode), np.float64) / 255


def _read_dicom(path: Path) -> NDArray[Any]:
    pydicom = import_extra("pydicom", "imaging", f"{path} is taken for DICOM")
    dataset = pydicom.dcmread(path)
    if int(dataset.get("NumberOfFrames") or 1) > 1:
        raise FileError(f"{path} has several frames: export the one to use")
    _require_size(path, dataset.Rows * dataset.Columns)
    stored, kind = dataset.pixel_array, dataset.PhotometricInterpretation
    if kind == "PALETTE COLOR":
        colours = pydicom.pixels.apply_color_lut(stored, dataset)[..., :3]
        return np.asarray(colours / np.iinfo(colours.dtype).max)
    if not kind.startswith("MONOCHROME"):
        return np.asarray(stored / (2**dataset.BitsStored - 1))
    values = pydicom.pixels.apply_modality_lut(stored, dataset).astype(np.float64)
    if None not in (window := [dataset.get(f"Window{key}") for key in ("Center", "Width")]):
        centre, width = (float(np.ravel(each)[0]) for each in window)
        greys = np.clip((values - (centre - 0.5)) / max(width - 1, 1e-6) + 0.5, 0, 1)
    elif stored.dtype == np.uint8 and np.array_equal(values, stored):
        greys = values / 255
    else:
        greys = _stretched(pydicom.pixels.apply_voi_lut(values, dataset))
    return np.asarray(1 - greys if kind == "MONOCHROME1" else greys)


def _stretched(values: NDArray[Any]) -> NDArray[Any]:
    """Go by the image's own range, which depends on no other patient."""
    values = values.astype(np.float64)
    return np.asarray((values - values.min()) / (np.ptp(values) or 1))


def _require_size(path: Path, pixels: int) -> None:
    if pixels > MOST_PIXELS:
        raise FileError(f"{path} has more than {MOST_PIXELS:,} pixels, which is the limit")

"""A DICOM image as a viewer shows it, by part 3, section C.11 of the standard."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from numpy.typing import NDArray
from pydicom import Dataset, uid
from pydicom.pixels import processing
from pydicom.pixels.decoders.base import get_decoder

from flower_secure.errors import FileError
from flower_secure.training.images.collection import require_size, stretched

_PIXEL_DATA = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
# An enhanced image keeps these tags in functional groups.
_GROUPED = {
    "PixelValueTransformationSequence": ("RescaleSlope", "RescaleIntercept", "ModalityLUTSequence"),
    "FrameVOILUTSequence": ("WindowCenter", "WindowWidth", "VOILUTFunction", "VOILUTSequence"),
}
_KINDS = ("MONOCHROME", "PALETTE COLOR", "RGB", "YBR")


def open_dicom(path: Path) -> Dataset:
    """Read the tags, and refuse what they show cannot be read."""
    dataset = pydicom.dcmread(path, defer_size="64 KB", force=True)
    if not any(name in dataset for name in _PIXEL_DATA):
        raise FileError(f"{path} is DICOM with no pixels, as a report is: take it off the list")
    if int(dataset.get("NumberOfFrames") or 1) > 1:
        raise _several_frames(path)
    require_size(path, dataset.Rows * dataset.Columns)
    if not dataset.PhotometricInterpretation.startswith(_KINDS):
        raise FileError(f"{path} has colours of a retired kind: export it as RGB")
    if not dataset.file_meta.get("TransferSyntaxUID"):
        implicit, is_little = dataset.original_encoding
        explicit = uid.ExplicitVRLittleEndian if is_little else uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit
    try:
        is_available = get_decoder(dataset.file_meta.TransferSyntaxUID).is_available
    except NotImplementedError:
        raise FileError(f"{path} has a compression that pydicom lacks: export it without") from None
    if not is_available:
        raise _needs_decoder(path, dataset)
    return dataset


def read_dicom(path: Path, as_in_0_1: bool = False) -> NDArray[Any]:
    """Give greys or colours from 0 to 1."""
    dataset = open_dicom(path)
    try:
        stored = dataset.pixel_array
    except RuntimeError:
        # Pillow decodes some kinds of JPEG, and only trying tells which.
        if not (find_spec("libjpeg") and find_spec("openjpeg")):
            raise _needs_decoder(path, dataset) from None
        raise
    if stored.size > dataset.Rows * dataset.Columns * dataset.SamplesPerPixel:
        raise _several_frames(path)
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        return _colours(stored, dataset, as_in_0_1)
    if not dataset.PhotometricInterpretation.startswith("MONOCHROME"):
        return np.asarray(stored / np.float32(2**dataset.BitsStored - 1))
    return _greys_of_0_1(stored, dataset) if as_in_0_1 else _greys(path, stored, dataset)


def _greys(path: Path, stored: NDArray[Any], dataset: Dataset) -> NDArray[Any]:
    _ungroup(dataset)
    if tables := dataset.get("ModalityLUTSequence"):
        values = _look_up(stored, tables[0].LUTDescriptor, tables[0].LUTData, dataset)
    else:
        slope, intercept = dataset.get("RescaleSlope") or 1, dataset.get("RescaleIntercept") or 0
        values = stored * np.float64(slope) + np.float64(intercept)
    padding = _padding(stored, dataset)
    if (tables := dataset.get("VOILUTSequence")) and tables[0].get("LUTData"):
        entries, first, bits = tables[0].LUTDescriptor
        # The first value is signed if the rescaled ones can be, which implicit VR does not tell.
        first -= 2**16 * (first >= 2**15 and (dataset.get("RescaleIntercept") or 0) < 0)
        greys = _look_up(values, (entries, first, bits), tables[0].LUTData, dataset) / (2**bits - 1)
    elif (window := _window(path, dataset)) is not None:
        greys = processing.apply_windowing(values, window)
    elif stored.dtype == np.uint8 and np.array_equal(values, stored):
        greys = values / (2**dataset.BitsStored - 1)
    else:
        greys = stretched(values, ~padding)
    shape = dataset.get("PresentationLUTShape")
    if tables := dataset.get("PresentationLUTSequence"):
        entries, _, bits = descriptor = tables[0].LUTDescriptor
        places = greys * ((entries or 2**16) - 1)
        greys = _look_up(places, descriptor, tables[0].LUTData, dataset) / (2**bits - 1)
    # INVERSE restates MONOCHROME1, and does not invert a second time.
    elif shape == "INVERSE" or (not shape and dataset.PhotometricInterpretation == "MONOCHROME1"):
        greys = 1 - greys
    return np.where(padding, 0, greys)


def _ungroup(dataset: Dataset) -> None:
    """Move the frame's tags to the top. Its own overrule the shared, and those the top's."""
    for groups in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        group = (dataset.get(groups) or [Dataset()])[0]
        for macro, names in _GROUPED.items():
            if items := group.get(macro):
                for name in names:
                    dataset.pop(name, None)
                    if name in items[0]:
                        dataset.add(items[0][name])


def _window(path: Path, dataset: Dataset) -> Dataset | None:
    """Give the first window, in a data set of one bit so that pydicom maps it onto 0 to 1."""
    centre, width = (np.ravel(dataset.get(f"Window{key}"))[0] for key in ("Center", "Width"))
    if centre is None or not width:
        return None
    function = (dataset.get("VOILUTFunction") or "LINEAR").upper()
    if width < 0 or function not in ("LINEAR", "LINEAR_EXACT", "SIGMOID"):
        raise FileError(f"{path} has a WindowWidth or a VOILUTFunction that the standard lacks")
    window = Dataset()
    window.PhotometricInterpretation = "MONOCHROME2"
    window.BitsStored, window.PixelRepresentation = 1, 0
    window.WindowCenter, window.WindowWidth = float(centre), float(width)
    # LINEAR is defined for a width of 1 or more, and fractions have narrower ones.
    window.VOILUTFunction = "LINEAR_EXACT" if function == "LINEAR" and width < 1 else function
    return window


def _padding(stored: NDArray[Any], dataset: Dataset) -> NDArray[np.bool_]:
    """Mark the pixels that only fill the image out, such as those around a CT's circle."""
    kind = {"float32": "Float", "float64": "DoubleFloat"}.get(stored.dtype.name, "")
    value, limit = (dataset.get(f"{kind}PixelPadding{key}") for key in ("Value", "RangeLimit"))
    if value is None:
        return np.zeros(stored.shape, bool)
    # Some devices write -2000 as unsigned, and the cast turns it back.
    low, high = np.sort(np.array([value, value if limit is None else limit]).astype(stored.dtype))
    return np.asarray(np.isnan(stored) if np.isnan(low) else (stored >= low) & (stored <= high))


def _look_up(values: NDArray[Any], descriptor: Any, data: Any, dataset: Dataset) -> NDArray[Any]:
    """Apply a table. pydicom's own functions wrap around after 256 entries of 8 bits."""
    entries, first, _ = descriptor
    entries = entries or 2**16
    if isinstance(data, bytes):
        word = "<u2" if dataset.file_meta.TransferSyntaxUID.is_little_endian else ">u2"
        data = np.frombuffer(data, word)
    table = np.ravel(data).astype("<u2")
    if len(table) < entries:  # Two entries of 8 bits share a word.
        table = table.view(np.uint8)
    places = np.rint(np.nan_to_num(values.astype(np.float64) - first).clip(0, entries - 1))
    return np.asarray(table[places.astype(np.intp)])


def _colours(stored: NDArray[Any], dataset: Dataset, as_in_0_1: bool) -> NDArray[Any]:
    if as_in_0_1 or "RedPaletteColorLookupTableData" not in dataset:
        dataset.pop("PixelPresentation", None)  # pydicom takes it for a palette on top of greys.
        colours = processing.apply_color_lut(stored, dataset)[..., :3]
        return np.asarray(colours / np.iinfo(colours.dtype).max)
    descriptor = dataset.RedPaletteColorLookupTableDescriptor
    tables = (dataset[f"{c}PaletteColorLookupTableData"].value for c in ("Red", "Green", "Blue"))
    colours = np.dstack([_look_up(stored, descriptor, table, dataset) for table in tables])
    # An entry of 8 bits may lie in either half of a word.
    white = 255 if descriptor[2] == 8 and colours.max() <= 255 else 65535
    return np.asarray(colours / np.float32(white))


def _greys_of_0_1(stored: NDArray[Any], dataset: Dataset) -> NDArray[Any]:
    """Give what a model of release 0.1.0 was trained on."""
    values = processing.apply_modality_lut(stored, dataset).astype(np.float64)
    if None not in (window := [dataset.get(f"Window{key}") for key in ("Center", "Width")]):
        centre, width = (float(np.ravel(each)[0]) for each in window)
        greys = np.clip((values - (centre - 0.5)) / max(width - 1, 1e-6) + 0.5, 0, 1)
    elif stored.dtype == np.uint8 and np.array_equal(values, stored):
        greys = values / 255
    else:
        greys = stretched(processing.apply_voi_lut(values, dataset))
    return np.asarray(1 - greys if dataset.PhotometricInterpretation == "MONOCHROME1" else greys)


def _several_frames(path: Path) -> FileError:
    return FileError(f"{path} has several frames: export the one to use")


def _needs_decoder(path: Path, dataset: Dataset) -> FileError:
    name = dataset.file_meta.TransferSyntaxUID.name
    return FileError(f"{path} is in {name}, which needs a decoder: pip install 'pylibjpeg[all]'")

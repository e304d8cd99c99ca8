"""The pixels of one PNG, JPEG, TIFF or DICOM file. Errors name the file, never a value in it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, ImageSequence

from flower_secure.errors import FileError
from flower_secure.extras import import_extra
from flower_secure.training.images.collection import MOST_PIXELS, Picture, require_size, stretched

_BEGINNINGS = {
    "PNG": (b"\x89PNG",),
    "JPEG": (b"\xff\xd8\xff",),
    "TIFF": (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"),
    # Without its preamble, DICOM begins with a tag of group 2 or 8.
    "DICOM": (b"\2\0", b"\x08\0", b"\0\x08"),
}
_TAG = ExifTags.Base
_UNSIGNED, _SIGNED, _WHITE_IS_ZERO, _RGB = 1, 2, 0, 2


def check_picture(path: Path) -> None:
    """Refuse a file whose header shows that it cannot be read. No pixel is decoded."""
    with _reading(path) as kind:
        if kind == "DICOM":
            _dicom(path).open_dicom(path)
        else:
            with path.open("rb") as file:
                _open(path, file, kind)


def read_picture(path: Path, as_in_0_1: bool = False) -> Picture:
    """Go by the content, since DICOM often has no extension.

    With `as_in_0_1`, DICOM gives the greys that a model of release 0.1.0 was trained on.
    """
    with _reading(path) as kind:
        values = _dicom(path).read_dicom(path, as_in_0_1) if kind == "DICOM" else _read(path, kind)
    if not np.isfinite(values).all():
        raise FileError(f"{path} has pixels that are not numbers")
    picture = np.asarray(np.atleast_3d(values), np.float32)
    return picture.clip(0, 1, out=picture)


@contextmanager
def _reading(path: Path) -> Iterator[str]:
    """Give the file's format, and turn a library's failure into one line."""
    kind = None
    try:
        with path.open("rb") as file:
            head = file.read(132)
        kind = next((name for name, own in _BEGINNINGS.items() if head.startswith(own)), None)
        if (kind := "DICOM" if head[128:] == b"DICM" else kind) is None:
            raise FileError(f"{path} is not PNG, JPEG, TIFF or DICOM: convert it to one of those")
        with warnings.catch_warnings(action="ignore"):  # They may quote a patient's details.
            yield kind
    except FileError:
        raise
    except MemoryError:
        raise FileError(f"there is not enough memory for the pixels of {path}") from None
    except Image.DecompressionBombError:
        require_size(path, MOST_PIXELS + 1)
    except Exception as error:
        problem = f"it is incomplete, or a kind of {kind} that is not supported: export it again"
        reason = getattr(error, "strerror", None) or problem
        raise FileError(f"{path} cannot be read as an image: {reason}") from None


def _dicom(path: Path) -> Any:
    import_extra("pydicom", "imaging", f"{path} is DICOM")
    from flower_secure.training.images import dicom

    return dicom


def _open(path: Path, file: Any, kind: str) -> Any:
    image: Any = Image.open(file, formats=[kind])
    require_size(path, image.width * image.height)
    if kind == "TIFF":
        # The lowest bit marks a thumbnail, or a smaller level of a pyramid.
        pages = ImageSequence.Iterator(image)
        whole = (page.tell() for page in pages if not image.tag_v2.get(_TAG.NewSubfileType, 0) & 1)
        first = next(whole, 0)
        if next(whole, None) is not None:
            raise FileError(f"{path} is a TIFF of several pages: export the one to use")
        image.seek(first)
        require_size(path, image.width * image.height)
        if _is_misread(image.tag_v2):
            raise FileError(
                f"{path} is a TIFF whose kind of samples is not supported: export it as greys of "
                "16 bits without a sign, or as RGB of 8 bits"
            )
    return image


def _is_misread(tags: Any) -> bool:
    """Tell the layouts that Pillow opens and gets wrong, as a comparison with tifffile found."""
    bits, number = (tags.get(tag, (1,))[0] for tag in (_TAG.BitsPerSample, _TAG.SampleFormat))
    has_planes = tags.get(_TAG.PlanarConfiguration) == 2 and tags.get(_TAG.SamplesPerPixel, 1) > 1
    is_swapped = tags.prefix == b"MM" and tags.get(_TAG.Compression, 1) != 1
    return (
        (has_planes and (bits, tags.get(_TAG.PhotometricInterpretation)) != (8, _RGB))
        or (number, bits) in ((_SIGNED, 8), (_UNSIGNED, 32))
        or (number != _UNSIGNED and is_swapped)
    )


def _read(path: Path, kind: str) -> NDArray[Any]:
    with path.open("rb") as file:
        image = _open(path, file, kind)
        tags = dict(getattr(image, "tag_v2", {}))
        ImageOps.exif_transpose(image, in_place=True)
    if not image.mode.startswith(("I", "F")):
        mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
        return np.asarray(np.divide(image.convert(mode), 255, dtype=np.float32))
    greys = stretched(np.asarray(image))
    return 1 - greys if tags.get(_TAG.PhotometricInterpretation) == _WHITE_IS_ZERO else greys

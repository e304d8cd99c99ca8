"""Images with their labels, patients and sites, whatever file they came from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flower_secure.errors import FileError
from flower_secure.tables.cells import value_key
from flower_secure.tables.missing_codes import codes_among
from flower_secure.tables.outcomes import unsure_values

MOST_CLASSES, MOST_PIXELS = 100, 100_000_000
NAMING_PATIENTS = "give the patients' ids in a column 'patient', or in an .npz an array 'patients'"
Picture = NDArray[np.float32]
"""Height × width × 1 or 3 channels, from 0 for black to 1 for white."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Images:
    """One file's images. Their pixels are read only on demand.

    Attributes
    ----------
    check
        Refuses, before the work, each file whose header shows that it cannot be read.
    captions
        What names each image in a file of scores.
    labels, patients, sites
        A text for each image, or None where the file has none.
    names
        A hash of each image's patient, or else of the image, from which its lots are drawn.
    classes
        The classes, if the file states them.
    version
        Changes whenever a pixel may have.
    repeated_id
        Without `patients`: a column or an array that looks like them, and whose values repeat.
    """

    path: Path
    picture: Callable[[int], Picture]
    check: Callable[[], object] = lambda: None
    channels: int
    captions: Sequence[str]
    labels: NDArray[np.str_] | None
    patients: NDArray[np.str_] | None
    sites: NDArray[np.str_] | None = None
    names: NDArray[np.uint64]
    classes: tuple[str, ...] = ()
    version: bytes
    repeated_id: str | None = None

    def __len__(self) -> int:
        return len(self.captions)

    def classes_of(self, classes: Sequence[str]) -> NDArray[np.float32]:
        """Give each image's place among the classes. A label is a class's name, or its place."""
        assert self.labels is not None
        places = {value_key(name): place for place, name in enumerate(classes)}
        if not any(map(str.isdecimal, places)):
            places |= {str(place): place for place in range(len(classes))}
        for caption, label in zip(self.captions, self.labels, strict=True):
            if label not in places:
                raise FileError(
                    f"{self.path}, image {caption}: its label is none of the classes "
                    f"{', '.join(classes)}"
                )
        return np.array([places[label] for label in self.labels], np.float32)


def find_classes(files: Sequence[Images]) -> tuple[list[str], bool]:
    """Name the classes where no setting does, and tell whether the files state them."""
    first, *others = files
    for other in others:
        if other.classes != first.classes:
            raise FileError(
                f"{other.path} and {first.path} must have the same 'classes', or both have none"
            )
    if first.classes:
        return list(first.classes), True
    labels, counts = np.unique(
        [each for file in files for each in np.asarray(file.labels)], return_counts=True
    )
    seen = list(map(str, labels))
    clear, doubtful = codes_among("label", seen, counts)
    unsure = [*clear, *doubtful, *unsure_values(seen)]
    for file in files:
        if (is_unsure := np.isin(np.asarray(file.labels), unsure)).any():
            raise FileError(
                f"{file.path}, image {file.captions[int(is_unsure.argmax())]}: its label may mean "
                "missing. Remove such images, or if it is a class, set classes"
            )
    if {*seen} <= {*map(str, range(MOST_CLASSES))}:
        seen = list(map(str, range(1 + max(map(int, seen)))))
    if len(seen) > MOST_CLASSES:
        raise FileError(f"{first.path}: there are more than {MOST_CLASSES} different labels")
    if len({label.rstrip(".,;") for label in seen}) < len(seen):
        problem = "two labels differ only in a mark at the end: write them alike, or set classes"
        raise FileError(f"{first.path}: {problem}")
    return seen, False


def require_size(path: Path, pixels: int) -> None:
    """Refuse an image of too many pixels."""
    if pixels > MOST_PIXELS:
        raise FileError(f"{path} has an image of over {MOST_PIXELS:,} pixels, which is the limit")


def stretched(values: NDArray[Any], counted: Any = True) -> NDArray[Any]:
    """Scale by the range of the image's own `counted` pixels, which depends on no other patient."""
    values = values.astype(np.float64)
    low = values.min(where=counted, initial=np.inf)
    high = values.max(where=counted, initial=-np.inf)
    return np.asarray((values - low) / (high - low or 1))

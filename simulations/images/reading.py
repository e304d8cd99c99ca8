"""From a path to its images."""

from pathlib import Path

from flower_secure.simulations.images.archive import read_archive
from flower_secure.simulations.images.collection import Images
from flower_secure.simulations.images.listing import read_listing


def read_images(path: Path, *, labelled: bool = True, as_in_0_1: bool = False) -> Images:
    """Read an .npz file, or a table that lists image files. Raises FileError."""
    if path.suffix.lower() == ".npz":
        return read_archive(path, labelled)
    return read_listing(path, labelled, as_in_0_1)

"""Which values all sites send in a round. A site's own choice of them would leak."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from flower_secure.crypto.stream import Stream
from flower_secure.encoding.model import Model

_LABELS = 1 << 16

Selection = list[NDArray[np.intp] | None]


def select(model: Model, keep: float, series: str, round_number: int) -> Selection:
    """Return the flat indices for each tensor, or None for one that is sent whole.

    Each value has a public random label, and a window moves on over the labels from round to
    round, so no value waits more than 1/keep rounds. Biases, norms and counters go whole.
    """
    width = round(keep * _LABELS)
    if width >= _LABELS:
        return [None] * len(model)
    stream = Stream(hashlib.sha256(series.encode()).digest())
    first = np.uint16(round_number * width % _LABELS)
    return [
        np.flatnonzero(stream.words(tensor.size, np.uint16) - first < width)
        if tensor.ndim > 1 and tensor.dtype.kind == "f"
        else None
        for tensor in model.values()
    ]


def sizes(model: Model, selection: Selection) -> list[int]:
    """Return how many values of each tensor are sent."""
    pairs = zip(model.values(), selection, strict=True)
    return [tensor.size if indices is None else indices.size for tensor, indices in pairs]

"""A model as the engine sees it: named arrays, in order."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flower_secure.errors import Refusal

Tensor = NDArray[Any]
Model = Mapping[str, Tensor]


def is_real(tensor: Tensor) -> bool:
    """Tell whether a mean of such tensors can be formed."""
    return tensor.dtype.kind in "fiub" and tensor.itemsize <= 8


def raw_bytes(tensor: Tensor) -> memoryview:
    """View a tensor's bytes, in C order."""
    return tensor.ravel().view(np.uint8).data


def model_digest(model: Model) -> bytes:
    """Hash the names, types, shapes and values."""
    hasher = hashlib.sha256()
    for name, tensor in model.items():
        hasher.update(repr((name, tensor.dtype.str, tensor.shape)).encode())
        hasher.update(raw_bytes(tensor))
    return hasher.digest()


def named_as(model: Model, trained: Model) -> Model:
    """Give the model's names to a list of as many arrays, which has only its positions.

    If the model's names are those numbers in another order, only the shapes can tell a list.
    """
    positions = [str(position) for position in range(len(model))]
    if list(trained) != positions or list(model) == positions:
        return trained
    listed = dict(zip(model, trained.values(), strict=True))
    if trained.keys() != model.keys():
        return listed
    as_list, by_name = (
        all(tensor.shape == model[name].shape for name, tensor in each.items())
        for each in (listed, trained)
    )
    if as_list and by_name:
        detail = (
            "the model's names are numbers out of order, and the reply's could be those names or "
            "the positions in a list: reply with the names in the order in which they came"
        )
        raise Refusal("wrong-shape", detail)
    return listed if as_list else trained


def match_tensors(model: Model, trained: Model) -> list[Tensor]:
    """Put a site's tensors in the global model's order, or refuse and name the odd one."""
    trained = named_as(model, trained)
    if odd := sorted(trained.keys() ^ model.keys()):
        detail = f"the update has {len(trained)} tensors and the model {len(model)}"
        raise Refusal("wrong-shape", f"tensor {odd[0]!r} is in only one of them: {detail}")
    for name, start in model.items():
        tensor = trained[name]
        if tensor.shape != start.shape:
            detail = f"tensor {name!r} has the shape {tensor.shape}, not the model's {start.shape}"
            raise Refusal("wrong-shape", detail)
        if not (is_real(tensor) and _can_hold(start.dtype, tensor)):
            detail = (
                f"tensor {name!r} is {tensor.dtype}, which the model's {start.dtype} cannot hold"
            )
            raise Refusal("wrong-type", detail)
    return [trained[name] for name in model]


def cast_like(values: Tensor, dtype: np.dtype[Any]) -> Tensor:
    """Round to the nearest value of a type."""
    if values.dtype == dtype or dtype.kind == "f":
        return values.astype(dtype, copy=False)
    if dtype.kind == "b":
        return np.asarray(values >= 0.5)
    limits = np.iinfo(dtype)
    largest = np.nextafter(float(limits.max), 0) if dtype.itemsize == 8 else limits.max
    return np.asarray(np.clip(np.rint(values), limits.min, largest)).astype(dtype)


def _can_hold(dtype: np.dtype[Any], tensor: Tensor) -> bool:
    """NaN and infinity have their own rules."""
    if np.can_cast(tensor.dtype, dtype) or not tensor.size:
        return True
    if dtype.kind != "f" and tensor.dtype.kind == "f" and np.any(np.modf(tensor)[0]):
        return False
    ends = np.array([tensor.min(), tensor.max()])
    if not np.isfinite(ends).all():
        return _can_hold(dtype, tensor[np.isfinite(tensor)])
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return bool(np.isfinite(ends.astype(dtype)).all())
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low <= int(ends[0]) and int(ends[1]) <= high

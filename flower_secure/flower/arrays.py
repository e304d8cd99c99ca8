"""Flower's arrays as the engine's models, and back."""

import hashlib
import io
import math

import numpy as np
from flwr.app import Array, ArrayRecord
from flwr.common import Parameters
from flwr.common.constant import SType
from flwr.compat.common import recorddict_compat as compat

from flower_secure.encoding.model import Model, Tensor

_LONGEST_HEADER = 10_000


def to_model(record: ArrayRecord) -> dict[str, Tensor]:
    """View a record's arrays, read-only and without a copy."""
    # The legacy API writes an empty list as one array with this name and no bytes.
    if list(record) == [compat.EMPTY_TENSOR_KEY] and not record[compat.EMPTY_TENSOR_KEY].data:
        return {}
    return {name: _view(array) for name, array in record.items()}


def describe(array: Array, *, values: bool) -> list[object]:
    """Return all that an app can read of an array. Its values may be hashed elsewhere."""
    data = array.data
    if not values and (found := _find_values(array)) is not None:
        start, tensor = found
        data = data[:start] + data[start + tensor.nbytes :]
    return [array.dtype, [*map(int, array.shape)], array.stype, hashlib.sha256(data).digest()]


def to_record(model: Model) -> ArrayRecord:
    """Write a model's tensors."""
    return ArrayRecord({name: to_array(tensor) for name, tensor in model.items()})


def from_parameters(parameters: Parameters) -> dict[str, Tensor]:
    """View the legacy API's list of arrays, named by position."""
    return to_model(compat.parameters_to_arrayrecord(parameters, keep_input=True))


def to_parameters(model: Model) -> Parameters:
    """Write a model's tensors for the legacy API."""
    return compat.arrayrecord_to_parameters(to_record(model), keep_input=True)


def to_array(tensor: Tensor) -> Array:
    """Write a tensor as `Array(tensor)` does, with one copy in place of two."""
    tensor = np.asarray(tensor, order="C")
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(tensor))
    data = b"".join([header.getvalue(), tensor.ravel().view(np.uint8).data])
    return Array(dtype=str(tensor.dtype), shape=tensor.shape, stype=SType.NUMPY, data=data)


def _view(array: Array) -> Tensor:
    found = _find_values(array)
    return array.numpy() if found is None else found[1]


def _find_values(array: Array) -> tuple[int, Tensor] | None:
    """Return where the values begin, and a view of them, if the array has the usual format."""
    header = io.BytesIO(array.data[:_LONGEST_HEADER])
    if array.stype != SType.NUMPY or np.lib.format.read_magic(header) != (1, 0):
        return None
    shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(header)
    flat = np.frombuffer(array.data, dtype, math.prod(shape), header.tell())
    return header.tell(), flat.reshape(shape, order="F" if fortran_order else "C")

"""Flower's records as the engine's models and metrics, and back."""

import hashlib
import inspect
import io
import math
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from typing import Any, cast

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from flwr.common import Parameters
from flwr.common.constant import SType
from flwr.compat.common import recorddict_compat as compat

from flower_secure.encoding.model import Model, Tensor, is_real
from flower_secure.sums.messages import Metrics, NameKind, parts_of, qualified


def to_model(record: ArrayRecord) -> dict[str, Tensor]:
    """View a record's arrays, read-only and without a copy."""
    # The legacy API writes an empty list as one array with this name and no bytes.
    if list(record) == [compat.EMPTY_TENSOR_KEY] and not record[compat.EMPTY_TENSOR_KEY].data:
        return {}
    return {name: _view(array) for name, array in record.items()}


def describe_array(array: Array, *, values: bool) -> list[object]:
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
    data = array.data
    if array.stype != SType.NUMPY or np.lib.format.read_magic(io.BytesIO(data[:8])) != (1, 0):
        return None
    start = 10 + int.from_bytes(data[8:10], "little")  # The magic, the header's length, the header.
    shape, fortran_order, dtype = _read_header(data[8:start])
    flat = np.frombuffer(data, dtype, math.prod(shape), start)
    return start, flat.reshape(shape, order="F" if fortran_order else "C")


@lru_cache(maxsize=256)
def _read_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Parse an array's header, which takes longer than a small array's sum, and seldom changes."""
    return np.lib.format.read_array_header_1_0(io.BytesIO(header))


def further_metrics(records: Mapping[str, Any], kind: NameKind) -> Metrics:
    """Name the metrics of these records for the sum."""
    return {
        qualified(kind, name, own): cast(float, value)
        for name, record in records.items()
        if isinstance(record, MetricRecord)
        for own, value in record.items()
    }


def further_arrays(records: Mapping[str, Any]) -> dict[str, Tensor]:
    """Name the arrays of these records for the sum."""
    return {
        qualified("mean", name, own): tensor
        for name, record in records.items()
        if isinstance(record, ArrayRecord)
        for own, tensor in to_model(record).items()
    }


def holds_numbers(record: object) -> bool:
    """Tell whether a record can be summed."""
    try:
        if isinstance(record, ArrayRecord):
            return all(map(is_real, to_model(record).values()))
    except (TypeError, ValueError):
        return False
    return isinstance(record, MetricRecord)


def as_metrics(arrays: Model) -> Metrics:
    """Turn tensors into lists, since only a round of training can carry tensors."""
    return {
        qualified("array", parts.record, parts.own, tensor.shape): tensor.ravel().tolist()
        for name, tensor in arrays.items()
        if (parts := parts_of(name))
    }


def further_records(metrics: Metrics, tensors: Model) -> dict[str, Any]:
    """Put the means of further records back into records."""
    records: dict[str, Any] = {}
    for name, value in (*metrics.items(), *tensors.items()):
        if (parts := parts_of(name)) is None:
            continue
        if parts.kind == "array":
            value = np.reshape(value, [*map(int, parts.shape.split())])
        if isinstance(value, np.ndarray):
            records.setdefault(parts.record, ArrayRecord())[parts.own] = to_array(value)
        else:
            records.setdefault(parts.record, MetricRecord())[parts.own] = value
    return records


def joined_texts(shared: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Join what the sites let out in clear: a text becomes their different texts, with commas."""
    by_name: dict[str, list[Any]] = {}
    for site in shared:
        for name, value in site.items():
            by_name.setdefault(name, []).append(value)
    joined: dict[str, Any] = {}
    for name, values in by_name.items():
        if all(isinstance(each, str) for each in values):
            joined[name] = ", ".join(sorted(set(values)))
        elif all(isinstance(each, ConfigRecord) for each in values):
            joined[name] = ConfigRecord(joined_texts(values))
        elif all(each == values[0] for each in values):
            joined[name] = values[0]
    return joined


class MeanRecords(RecordDict):
    """The content of the one reply that a wrapped strategy gets.

    Flower's own aggregation refuses a second ArrayRecord or MetricRecord, so it is not shown those.
    """

    def __init__(self, records: Mapping[str, Any], further: Collection[str]) -> None:
        super().__init__(dict(records))
        self.further = further

    @property
    def array_records(self) -> Any:
        """All of them, or for Flower the model's."""
        return self._for_caller(super().array_records)

    @property
    def metric_records(self) -> Any:
        """All of them, or for Flower the one with the weight."""
        return self._for_caller(super().metric_records)

    def _for_caller(self, records: Mapping[str, Any]) -> Any:
        frame: Any = inspect.currentframe()
        if not frame.f_back.f_back.f_globals.get("__name__", "").startswith("flwr."):
            return records
        return {name: record for name, record in records.items() if name not in self.further}

"""From what a user gives `DPClient`, arrays or a `Dataset`, to rows of the model's types."""

from collections.abc import Mapping, Sized
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset, default_collate

from flower_secure.clients.dp.calling import Inputs, map_inputs, tensors_in
from flower_secure.clients.dp.rows import Batch, Rows
from flower_secure.errors import Refusal, SettingError
from flower_secure.trust.audit.dataset import note_dataset

Array = ArrayLike | Tensor
Features = Array | tuple[Array, ...] | Mapping[str, Array] | Dataset[Any]

_LABEL_KEYS = ("labels", "label")
_EXAMPLE_ROWS = 16


def read_table(
    model: nn.Module, features: Features, labels: Array | None = None, patients: Array | None = None
) -> Rows:
    """Check a site's data. Without `patients` each row is a unit."""
    rows: Rows
    if _is_dataset(features):
        rows = _open_dataset(model, features, labels)
    else:
        inputs, targets = _as_inputs(model, features), _as_tensor("labels", labels)
        if any(len(each) != len(targets) for each in tensors_in(inputs)):
            raise Refusal("bad-data", "features and labels must have the same number of rows")
        rows = Batch(inputs, targets, torch.ones(len(targets), dtype=torch.long))
    _require_finite(rows.example())
    if patients is None:
        return rows
    owners = number_patients(patients, rows.count)[1]
    return rows.take(torch.argsort(owners, stable=True), torch.bincount(owners))


@dataclass(frozen=True, repr=False, eq=False)
class _Stored(Rows):
    """Rows that stay in a `Dataset` until a piece of a step needs them."""

    model: nn.Module
    dataset: Any
    labels: Tensor | None
    first: Batch | None
    places: Tensor
    sizes: Tensor

    @property
    def count(self) -> int:
        return len(self.places)

    def take(self, rows: Tensor, sizes: Tensor) -> Self:
        return replace(self, places=self.places[rows], sizes=sizes)

    def load(self) -> Batch:
        read = [_as_item(self.dataset[at]) for at in self.places.tolist()]
        # Collating follows the first item's keys and the widest type, so one could change all.
        if any(_form(item) != _form(read[0]) for item in read[1:]):
            raise Refusal("bad-data", "all items of a Dataset must have the same keys and dtypes")
        items = default_collate(read)
        if self.labels is not None:
            labels = self.labels[self.places]
        elif isinstance(items, dict) and (key := next((k for k in _LABEL_KEYS if k in items), "")):
            labels = items.pop(key)
        elif isinstance(items, list) and len(items) > 1:
            labels = items.pop()
        else:
            allowed = "given, unless each item ends with its label or has the key 'labels'"
            raise SettingError("labels", None, allowed)
        features = items[0] if isinstance(items, list) and len(items) == 1 else items
        inputs = _as_inputs(self.model, features)
        return Batch(inputs, _as_tensor("labels", labels), self.sizes, self.labels is None)

    def example(self) -> Batch:
        assert self.first is not None
        return self.first if self.labels is None else replace(self.first, labels=self.labels)

    def note(self) -> None:
        # To hash the items, every message would have to read them all.
        note_dataset(self.example().labels.double(), self.places, self.sizes)


def _open_dataset(model: nn.Module, dataset: Any, labels: Array | None) -> _Stored:
    count, targets = len(dataset), None if labels is None else _as_tensor("labels", labels)
    if not count or (targets is not None and len(targets) != count):
        raise Refusal("bad-data", "a Dataset must have items, and as many as there are labels")
    ones = torch.ones(count, dtype=torch.long)
    stored = _Stored(model, dataset, targets, None, torch.arange(count), ones)
    try:
        first = stored.select(torch.arange(min(count, _EXAMPLE_ROWS))).load()
    except (SettingError, Refusal):
        raise
    except Exception as error:
        raise Refusal(
            "bad-data",
            f"the Dataset's first items cannot be read and stacked ({type(error).__name__}): each "
            "must be tensors or arrays, padded or resized to one shape",
        ) from None
    return replace(stored, first=first)


def _is_dataset(features: object) -> bool:
    if isinstance(features, Dataset):
        return isinstance(features, Sized) and not isinstance(features, IterableDataset)
    is_plain = isinstance(features, Mapping | tuple | list | str) or hasattr(features, "__array__")
    return not is_plain and isinstance(features, Sized) and hasattr(features, "__getitem__")


def _as_item(item: object) -> object:
    """Collating would turn a list of token ids into one tensor for each position."""
    if isinstance(item, Mapping):
        return {name: _as_item(part) for name, part in item.items()}
    if isinstance(item, list) and all(isinstance(part, int | float) for part in item):
        return torch.tensor(item)
    return [*map(_as_item, item)] if isinstance(item, tuple | list) else item


def _form(item: object) -> object:
    if isinstance(item, dict):
        return {name: _form(part) for name, part in item.items()}
    if isinstance(item, list):
        return [*map(_form, item)]
    return getattr(item, "dtype", type(item))


def _as_inputs(model: nn.Module, features: Any) -> Inputs:
    if isinstance(features, Mapping) and features:
        features = dict(features)
    elif isinstance(features, tuple | list):
        if not features or not all(hasattr(each, "__array__") for each in features):
            _as_tensor("features", features)
        features = tuple(features)
    is_alone = not isinstance(features, dict | tuple)
    return map_inputs(partial(_as_input, model, is_alone), features)


def _as_input(model: nn.Module, is_alone: bool, values: Array) -> Tensor:
    """A mask stays one, and so does the type of a frozen base of half precision."""
    given = _as_tensor("features", values)
    is_half = given.is_floating_point() and given.itemsize == 2
    if is_half and any(p.dtype == given.dtype for p in model.parameters()):
        return given
    if given.dtype == torch.bool and not is_alone:
        return given
    if given.is_floating_point() or not takes_indices(model):
        return given.to(next(p.dtype for p in model.parameters() if p.requires_grad))
    return given.long()


def _require_finite(rows: Batch) -> None:
    for name, parts in (("features", tensors_in(rows.features)), ("labels", [rows.labels])):
        if not all(map(_is_finite, parts)):
            raise Refusal(
                "bad-data",
                f"the {name} hold a NaN or an infinite value: "
                "fill it with a public constant, or drop the row",
            )


def _is_finite(values: Tensor) -> bool:
    """The extremes show any NaN or infinity, in one pass and with no copy."""
    if not (values.is_floating_point() and values.numel()):
        return True
    return all(extreme.isfinite() for extreme in torch.aminmax(values))


def _as_tensor(name: str, values: object) -> Tensor:
    if isinstance(values, Tensor) and values.ndim:
        return values.detach().cpu()
    # A loader would bring its own batches, and ε holds for Poisson samples only.
    if hasattr(values, "__array__"):
        array = np.asarray(values)
        if array.ndim and array.dtype.kind in "biuf":
            return torch.from_numpy(np.require(array, requirements=["C", "W"]))
    forms = ", a tuple or dict of those, or an indexable Dataset" * (name == "features")
    allowed = f"a numeric array or tensor of all rows{forms} (DPClient draws its own batches)"
    raise SettingError(name, type(values).__name__, allowed)


def takes_indices(model: nn.Module) -> bool:
    """Tell whether the model may look its input up in a table."""
    return any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in model.modules())


def number_patients(patients: Array, rows: int) -> tuple[NDArray[Any], Tensor]:
    """Give the distinct ids, in the order of a table's units, and each row's place among them."""
    ids = patients.cpu().numpy() if isinstance(patients, Tensor) else np.asarray(patients)
    if ids.shape != (rows,):
        raise Refusal("bad-data", "patients must hold one id for each row")
    try:
        # Only NaN differs from itself.
        if not (ids != ids).any():
            distinct, owners = np.unique(ids, return_inverse=True)
            return distinct, torch.from_numpy(owners)
    except TypeError:
        pass
    raise Refusal("bad-data", "every row needs a patient id: all numbers, or all strings")

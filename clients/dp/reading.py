"""From what a user gives `DPClient`, arrays or a `Dataset`, to rows of the model's types."""

from collections import Counter
from collections.abc import Mapping, Sized
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, Self, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset, default_collate

from flower_secure.clients.dp.model import Inputs, map_inputs, tensors_in
from flower_secure.clients.dp.rows import Batch, Rows
from flower_secure.errors import Refusal, SettingError
from flower_secure.trust.audit.writing import note_dataset

Array = ArrayLike | Tensor
Features = Array | tuple[Array, ...] | Mapping[str, Array] | Dataset[Any]
_SomeRows = TypeVar("_SomeRows", bound=Rows)

_LABEL_KEYS = ("labels", "label")
# So many units show what the items of a Dataset are like, and so many are tried to find them.
_EXAMPLES, _MOST_TRIED = 16, 1000


def read_table(
    model: nn.Module, features: Features, labels: Array | None = None, patients: Array | None = None
) -> Rows:
    """Check the shapes and types of a site's data. Without `patients` each row is a unit."""
    if _is_dataset(features):
        return _open_dataset(model, features, labels, patients)
    inputs, targets = _as_inputs(model, features), _as_tensor("labels", labels)
    if any(len(each) != len(targets) for each in tensors_in(inputs)):
        raise Refusal("bad-data", "features and labels must have the same number of rows")
    return _grouped(Batch(inputs, targets, torch.ones(len(targets), dtype=torch.long)), patients)


def _grouped(rows: _SomeRows, patients: Array | None) -> _SomeRows:
    if patients is None:
        return rows
    owners = number_patients(patients, rows.count)[1]
    return rows.take(torch.argsort(owners, stable=True), torch.bincount(owners))


@dataclass(frozen=True, repr=False, eq=False)
class _Stored(Rows):
    """Rows that stay in a `Dataset` until a piece of a step needs them.

    `form` is the keys, types and shapes of an item. Collating follows the first item's keys and the
    widest type, so an item of another form could change all the others, and counts as unreadable.
    """

    model: nn.Module
    dataset: Any
    labels: Tensor | None
    places: Tensor
    sizes: Tensor
    form: object = None
    first: Batch | None = None

    @property
    def count(self) -> int:
        return len(self.places)

    def take(self, rows: Tensor, sizes: Tensor) -> Self:
        return replace(self, places=self.places[rows], sizes=sizes)

    def read(self) -> Batch:
        assert self.first is not None
        items = {at: _item(self.dataset, at) for at in self.places.tolist()}
        kept = self.keep(torch.tensor([_form(item) == self.form for item in items.values()]))
        if not len(kept):
            return self.first.select(torch.arange(0))
        return kept.collate([items[at] for at in kept.places.tolist()])

    def collate(self, read: list[Any]) -> Batch:
        """Stack these rows' items."""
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
        return Batch(inputs, _as_tensor("labels", labels), self.sizes)

    def example(self) -> Batch:
        assert self.first is not None
        return self.first if self.labels is None else replace(self.first, labels=self.labels)

    def note(self) -> None:
        # To hash the items, every message would have to read them all.
        note_dataset(self.example().labels.double(), self.places, self.sizes)


def _open_dataset(
    model: nn.Module, dataset: Any, labels: Array | None, patients: Array | None
) -> _Stored:
    """Take the items' form from most of the first units, so that no one of them decides it."""
    count, targets = len(dataset), None if labels is None else _as_tensor("labels", labels)
    if not count or (targets is not None and len(targets) != count):
        raise Refusal("bad-data", "a Dataset must have items, and as many as there are labels")
    ones = torch.ones(count, dtype=torch.long)
    stored = _grouped(_Stored(model, dataset, targets, torch.arange(count), ones), patients)
    firsts = stored.places[stored.sizes.cumsum(0) - stored.sizes][:_MOST_TRIED].tolist()
    tried = ((at, _item(dataset, at)) for at in firsts)
    items = dict(islice((each for each in tried if each[1] is not None), _EXAMPLES))
    forms = Counter(map(_form, items.values()))
    try:
        (form,) = (form for form, times in forms.items() if 2 * times > len(items))
        items = {at: item for at, item in items.items() if _form(item) == form}
        examples = replace(stored, places=torch.tensor([*items]), sizes=ones[: len(items)])
        return replace(stored, form=form, first=examples.collate([*items.values()]))
    except (ValueError, TypeError, RuntimeError) as error:
        if isinstance(error, SettingError):
            raise
        raise Refusal(
            "bad-data",
            "the Dataset's first items cannot be read and stacked: each must be tensors or arrays, "
            "with the same keys and types, padded or resized to one shape",
        ) from None


def _is_dataset(features: object) -> bool:
    if isinstance(features, Dataset):
        return isinstance(features, Sized) and not isinstance(features, IterableDataset)
    is_plain = isinstance(features, Mapping | tuple | list | str) or hasattr(features, "__array__")
    return not is_plain and isinstance(features, Sized) and hasattr(features, "__getitem__")


def _item(dataset: Any, at: int) -> object:
    """Read an item, or give None."""
    try:
        return _as_item(dataset[at])
    except Exception:
        return None


def _as_item(item: object) -> object:
    """Collating would turn a list of token ids into one tensor for each position."""
    if isinstance(item, Mapping):
        return {name: _as_item(part) for name, part in item.items()}
    if isinstance(item, list) and all(isinstance(part, int | float) for part in item):
        return torch.tensor(item)
    if isinstance(item, int | float | np.generic):
        return np.asarray(item)
    return [*map(_as_item, item)] if isinstance(item, tuple | list) else item


def _form(item: object) -> object:
    if isinstance(item, dict):
        return tuple((name, _form(part)) for name, part in item.items())
    if isinstance(item, list):
        return tuple(map(_form, item))
    return type(item), str(getattr(item, "dtype", "")), getattr(item, "shape", None)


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

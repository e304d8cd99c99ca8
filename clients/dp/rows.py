"""A site's table, grouped into the units that ε protects."""

import secrets
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from flower_secure.errors import Refusal, SettingError
from flower_secure.trust.audit.dataset import note_dataset


@dataclass(frozen=True, repr=False)
class Batch:
    """Rows in which those of one unit are adjacent, and the number of rows of each unit."""

    features: Tensor
    labels: Tensor
    sizes: Tensor

    def __len__(self) -> int:
        return len(self.sizes)

    def select(self, units: Tensor | NDArray[np.intp], most_rows: int | None = None) -> "Batch":
        """Take some units, each with all of its rows, or with `most_rows` drawn at random."""
        units = torch.as_tensor(units)
        rows, sizes = units, self.sizes[units]
        if len(self) != len(self.features):
            starts = (self.sizes.cumsum(0) - self.sizes)[units]
            sizes, places = _places(sizes, most_rows)
            rows = starts.repeat_interleave(sizes) + places
        return Batch(self.features.index_select(0, rows), self.labels.index_select(0, rows), sizes)

    def note(self) -> None:
        """Name these rows for the fingerprint in the audit log."""
        # NumPy has no bfloat16.
        parts = (self.features, self.labels, self.sizes)
        note_dataset(*(part.float() if part.dtype == torch.bfloat16 else part for part in parts))


def _places(sizes: Tensor, most_rows: int | None) -> tuple[Tensor, Tensor]:
    """Give how many rows each unit brings, and their places within it."""
    kept = sizes if most_rows is None else sizes.clamp(max=most_rows)
    firsts = kept.cumsum(0) - kept
    places = torch.arange(int(kept.sum())) - firsts.repeat_interleave(kept)
    if most_rows is not None and (large := sizes > most_rows).any():
        # The bound holds for any choice of rows, so this one needs to be fair but not secret.
        random = np.random.default_rng(secrets.randbits(128))
        for first, size in zip(firsts[large].tolist(), sizes[large].tolist(), strict=True):
            places.numpy()[first : first + most_rows] = random.choice(size, most_rows, False)
    return kept, places


def read_table(
    model: nn.Module,
    features: ArrayLike | Tensor,
    labels: ArrayLike | Tensor,
    patients: ArrayLike | Tensor | None = None,
) -> Batch:
    """Check a table and give it the model's types. Without `patients` each row is a unit."""
    inputs, targets = _as_tensor("features", features), _as_tensor("labels", labels)
    if inputs.is_floating_point() or not takes_indices(model):
        inputs = inputs.to(next(p.dtype for p in model.parameters() if p.requires_grad))
    else:
        inputs = inputs.long()
    if len(inputs) != len(targets):
        raise Refusal("bad-data", "features and labels must have the same number of rows")
    for name, values in (("features", inputs), ("labels", targets)):
        if not _is_finite(values):
            raise Refusal(
                "bad-data",
                f"the {name} hold a NaN or an infinite value: "
                "fill it with a public constant, or drop the row",
            )
    if patients is None:
        return Batch(inputs, targets, torch.ones(len(inputs), dtype=torch.long))
    owners = number_patients(patients, len(inputs))[1]
    order = torch.argsort(owners, stable=True)
    return Batch(inputs.index_select(0, order), targets[order], torch.bincount(owners))


def _is_finite(values: Tensor) -> bool:
    """The extremes show any NaN or infinity, in one pass and with no copy."""
    if not (values.is_floating_point() and values.numel()):
        return True
    return all(extreme.isfinite() for extreme in torch.aminmax(values))


def _as_tensor(name: str, values: ArrayLike | Tensor) -> Tensor:
    if isinstance(values, Tensor) and values.ndim:
        return values.detach().cpu()
    # A loader would bring its own batches, and ε holds for Poisson samples only.
    if hasattr(values, "__array__"):
        array = np.asarray(values)
        if array.ndim and array.dtype.kind in "biuf":
            return torch.from_numpy(np.require(array, requirements=["C", "W"]))
    raise SettingError(
        name,
        type(values).__name__,
        "a numeric array or tensor of all rows (DPClient draws its own batches)",
    )


def takes_indices(model: nn.Module) -> bool:
    """Tell whether the model may look its input up in a table."""
    return any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in model.modules())


def number_patients(patients: ArrayLike | Tensor, rows: int) -> tuple[NDArray[Any], Tensor]:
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

"""A site's rows, grouped into the units that ε protects."""

import math
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flower_secure.clients.dp.model import Inputs, map_inputs, tensors_in
from flower_secure.errors import Refusal
from flower_secure.trust.audit.writing import note_dataset

UNREADABLE = "their items cannot be read, or differ from the others in keys, types or shape"
NOT_FINITE = "their rows hold a NaN or an infinite value: fill it with a public constant"


class Rows(ABC):
    """Rows in which those of one unit are adjacent. `sizes` has the number of rows of each unit."""

    sizes: Tensor

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    @abstractmethod
    def count(self) -> int:
        """The number of rows."""

    def select(self, units: Tensor | NDArray[np.intp], most_rows: int | None = None) -> Self:
        """Take some units, each with all of its rows, or with `most_rows` drawn at random."""
        units = torch.as_tensor(units)
        rows, sizes = units, self.sizes[units]
        if len(self) != self.count:
            starts = (self.sizes.cumsum(0) - self.sizes)[units]
            sizes, places = _places(sizes, most_rows)
            rows = starts.repeat_interleave(sizes) + places
        return self.take(rows, sizes)

    def pieces(self, rows: int) -> Iterator[Self]:
        """Divide the units into pieces of about so many rows. A unit is never divided."""
        if self.count > rows:
            piece_of_unit = (self.sizes.cumsum(0) - 1) // rows
            counts = piece_of_unit.unique_consecutive(return_counts=True)[1]  # type: ignore[no-untyped-call]
            yield from map(self.select, torch.arange(len(self)).tensor_split(counts.cumsum(0)[:-1]))
        elif len(self):
            yield self

    def apart(self) -> Self:
        """Take each row for a unit of its own."""
        return self.take(torch.arange(self.count), torch.ones(self.count, dtype=torch.long))

    def keep(self, rows: Tensor) -> Self:
        """Take the units whose rows are all marked true."""
        if rows.all():
            return self
        spoilt = torch.repeat_interleave(self.sizes)[~rows].bincount(minlength=len(self))
        return self.select((spoilt == 0).nonzero()[:, 0])

    def load(self) -> "Batch":
        """Bring all rows into memory, or refuse if one cannot be read or is not finite."""
        batch = self.read()
        if len(batch) < len(self):
            raise Refusal("bad-data", f"some patients cannot be used, since {UNREADABLE}")
        if not batch.is_finite():
            raise Refusal("bad-data", f"some patients cannot be used, since {NOT_FINITE}")
        return batch

    @abstractmethod
    def take(self, rows: Tensor, sizes: Tensor) -> Self:
        """Take rows by their places, as units of these sizes."""

    @abstractmethod
    def read(self) -> "Batch":
        """Bring into memory the units that can be read."""

    @abstractmethod
    def example(self) -> "Batch":
        """Give rows in memory that show the shapes and types, and the labels to check."""

    @abstractmethod
    def note(self) -> None:
        """Name these rows for the fingerprint in the audit log."""


@dataclass(frozen=True, repr=False, eq=False)
class Batch(Rows):
    """Rows in memory."""

    features: Inputs
    labels: Tensor
    sizes: Tensor

    @property
    def count(self) -> int:
        return len(self.labels)

    def take(self, rows: Tensor, sizes: Tensor) -> Self:
        features = map_inputs(lambda each: each.index_select(0, rows), self.features)
        labels = self.labels.index_select(0, rows)
        return type(self)(features, labels, sizes)

    def read(self) -> Self:
        return self

    def example(self) -> Self:
        return self

    def note(self) -> None:
        # NumPy has no bfloat16.
        parts = (*tensors_in(self.features), self.labels, self.sizes)
        note_dataset(*(part.float() if part.dtype == torch.bfloat16 else part for part in parts))

    def is_finite(self) -> bool:
        """Tell whether all values are. A finite sum shows that quickly."""
        return all(math.isfinite(part.sum()) or part.isfinite().all() for part in self._floats())

    def finite_rows(self) -> Tensor:
        """Mark the rows that hold no NaN and no infinity."""
        marks = [part.isfinite().reshape(self.count, -1).all(1) for part in self._floats()]
        return torch.stack(marks).all(0)

    def _floats(self) -> list[Tensor]:
        return [
            each for each in (*tensors_in(self.features), self.labels) if each.is_floating_point()
        ]

    def inputs_on(self, device: torch.device, *, copy: bool) -> Inputs:
        """Move the features. Without a copy, a model that writes to its input spoils them."""
        return map_inputs(lambda each: each.to(device, copy=copy), self.features)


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

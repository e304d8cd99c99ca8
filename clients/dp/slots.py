"""Passes of one fixed shape, in which each row has a random place of its own: its slot.

Torch rounds a row by the shape of its batch and by its place there, and a coordinator can choose
weights under which that rounding decides the gradient. In a plain batch one patient's absence moves
the rows behind them, and so changes all their gradients. Here every pass has the same shape, and a
row's slot is drawn without regard to any other row. So the others' gradients have the same joint
distribution with and without that patient. A shuffle would not do: its places depend on how many
rows there are. Rows that draw the same slot take turns, and a made-up row fills the empty slots.

This assumes that the model computes a row from that row and its place alone, and does not choose
its arithmetic by the values of other rows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from flower_secure.clients.dp.calling import map_inputs
from flower_secure.clients.dp.gradients import Gradients
from flower_secure.clients.dp.rows import Batch
from flower_secure.crypto.stream import Stream


@dataclass(frozen=True, repr=False)
class Slots:
    """`width` rows a pass, and the one row that fills it up. Neither may depend on a patient."""

    width: int
    filler: Batch

    def draw(self, batch: Batch) -> Tensor:
        """Draw a secret slot for each row, independently."""
        words = Stream().words(batch.count, np.uint32)
        return torch.from_numpy((words % self.width).astype(np.int64))

    def empty_pass(self) -> Batch:
        """Give a pass that has no patient in it."""
        ones = torch.ones(self.width, dtype=torch.long)
        return self.filler.take(torch.zeros_like(ones), ones)

    def run(
        self, row_gradients: Callable[[Batch], Gradients], batch: Batch, slots: Tensor
    ) -> tuple[Gradients, Tensor]:
        """Give the rows' gradients in the order of their passes, and each row's place there."""
        count, ones = batch.count, torch.ones(self.width, dtype=torch.long)
        features = map_inputs(_joined, batch.features, self.filler.features)
        source = Batch(features, _joined(batch.labels, self.filler.labels), ones)
        layout = _layout(slots.numpy(), self.width)
        found = []
        for rows in layout:
            taken = torch.from_numpy(np.flatnonzero(rows < count))
            # Each pass gets tensors of its own, since kernels also round by their alignment.
            gradients = row_gradients(source.take(torch.from_numpy(rows), ones))
            take = cache(lambda each, at=taken: each.index_select(0, at.to(each.device)))
            found.append({p: tuple(map(take, factors)) for p, factors in gradients.items()})
        places = np.empty(count, np.int64)
        places[layout[layout < count]] = np.arange(count)
        return _stacked(found), torch.from_numpy(places)


def _joined(*parts: Tensor) -> Tensor:
    return torch.cat(parts)


def _layout(slots: np.ndarray, width: int) -> np.ndarray:
    """Give the row in each slot of each pass. The filler's number follows the last row's."""
    order = np.argsort(slots.astype(np.min_scalar_type(width)), kind="stable")
    loads = np.bincount(slots, minlength=width)
    turns = np.arange(len(slots)) - np.repeat(loads.cumsum() - loads, loads)
    layout = np.full((loads.max(), width), len(slots))
    layout[turns, slots[order]] = order
    return layout


def _stacked(passes: list[Gradients]) -> Gradients:
    """A layer that a pass skipped has a gradient of zero there."""
    join, stacked = cache(_joined), Gradients()
    for parameter, like in {p: factors for each in passes for p, factors in each.items()}.items():
        factors = [each.get(parameter) or _zeros(like, each) for each in passes]
        stacked[parameter] = tuple(join(*parts) for parts in zip(*factors, strict=True))
    return stacked


def _zeros(like: tuple[Tensor, ...], others: Gradients) -> tuple[Tensor, ...]:
    rows = len(next(iter(others.values()))[0])
    return tuple(each.new_zeros(rows, each.shape[1]) for each in like)

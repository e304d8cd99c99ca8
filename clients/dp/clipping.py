"""The sum of per-unit gradients, each clipped.

One unit moves the sum by at most the bound if its own part is no longer, and if it changes no other
unit's part. Weights that cancel can magnify a last bit to the whole bound, so the second must hold
bit for bit. `Slots` sees to that for all that the model computes. What follows the model here is
either the same for a unit in any company, or is done in float64 with nothing left to magnify it.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from flower_secure.clients.dp.device import FullDropout, full_precision
from flower_secure.clients.dp.gradients import Gradients, Watcher
from flower_secure.clients.dp.loss import RowLoss
from flower_secure.clients.dp.model import call, map_inputs, trainable, training_copy
from flower_secure.clients.dp.rows import Batch, Rows
from flower_secure.clients.dp.screen import Screen
from flower_secure.crypto.stream import Stream

# A batch goes through the model in pieces, so that memory does not grow with the table.
MOST_ROWS = 1024
# A part is this much short of the bound. Float64 rounds a norm of 10⁹ values by at most 1e-7 of
# it, and two sums of 10⁶ parts, added up in pieces, by at most 4e-6 of one part.
_MARGIN = 1e-5
# Squares of less than 1e-154 vanish in float64, and the other factor could be huge.
_LEAST_NORM = 1e-150
_BLOCK_VALUES = 1 << 19


class Clipper:
    """Sums clipped gradients on its own copy of a model, by Opacus's formulas.

    The norms and the sum come from the same tensors. A second backward pass, as in Opacus's own
    ghost clipping, rounds differently, and weights can be chosen so that it escapes the bound.

    Attributes
    ----------
    parameters
        The copy's trainable parameters, by name.
    bound
        The most that one unit moves a sum, in Euclidean norm.
    rows_at_once
        About how many rows are read, and have their gradients held, together.
    screen
        Leaves out the units that cannot be used. Only the check on made-up rows goes without.
    copies_inputs
        Whether the model gets a copy. One that writes to it would spoil the rows for a second try.
    draws_full_masks
        Whether the model runs under `FullDropout`. The check leaves it off, to compare with torch.
    slots
        Where each row goes in a pass of one fixed shape. Without it, a piece is one pass.
    widths
        How many values a row had in each factor of each gradient, in the last piece.
    left_out
        How many units added nothing to the last sum. It is exact, so private.
    """

    name: ClassVar[str] = "hooks"

    def __init__(self, model: nn.Module, loss: RowLoss, bound: float, device: torch.device) -> None:
        self.bound, self.device, self._loss = bound, device, loss
        self.rows_at_once, self.left_out = MOST_ROWS, 0
        self.copies_inputs, self.draws_full_masks = True, False
        self.widths: list[list[int]] = []
        self.screen: Screen | None = None
        self.slots: Slots | None = None
        self._model = training_copy(model).to(device)
        self.parameters = trainable(self._model)
        self._attach()

    def clipped_sum(self, batch: Rows) -> Tensor:
        """Sum the units' clipped gradients into one vector of float64.

        A unit that cannot be used adds nothing: an error or a NaN would show that it was sampled.
        """
        parameters = list(self.parameters.values())
        sizes = [p.numel() for p in parameters]
        total = torch.zeros(sum(sizes), dtype=torch.float64, device=self.device)
        parts = dict[Tensor, Tensor](zip(parameters, total.split_with_sizes(sizes), strict=True))
        screen, slots, self.left_out = self.screen, self.slots, len(batch)
        with torch.enable_grad(), full_precision(self.device):
            if slots is not None:
                # If the filler raised, a pass would fail or not by how many rows are in it.
                self._watcher.begin(slots.width)
                self._losses(slots.empty_pass())
            for piece in batch.pieces(self.rows_at_once):
                usable = piece.load() if screen is None else screen.usable(piece)
                if len(usable):
                    self._add(usable, None if slots is None else slots.draw(usable), parts)
        return total

    @torch.no_grad()
    def follow(self, parameters: Sequence[Tensor]) -> None:
        """Give the copy the model's new weights."""
        for own, parameter in zip(self.parameters.values(), parameters, strict=True):
            own.copy_(parameter)

    def row_gradients(self, batch: Batch) -> Gradients:
        """Give each row's gradient, from one pass."""
        self._watcher.begin(batch.count)
        return self._watcher.gradients(self._losses(batch))

    def _attach(self) -> None:
        self._watcher = Watcher(self._model)

    def _add(self, piece: Batch, slots: Tensor | None, parts: dict[Tensor, Tensor]) -> None:
        """Halve a piece that raises. Its rows keep their slots, or some would get a second try."""
        try:
            groups = self._unit_gradients(piece, slots)
        except Exception:
            if self.screen is None:
                raise
        else:
            for gradients in filter(None, groups):
                self._add_clipped(gradients, parts)
            return
        if len(piece) == 1:
            self.screen.note_error()
            return
        first, second = map(piece.select, torch.arange(len(piece)).tensor_split(2))
        self._add(first, None if slots is None else slots[: first.count], parts)
        self._add(second, None if slots is None else slots[first.count :], parts)

    def _losses(self, batch: Batch) -> Tensor:
        features = batch.inputs_on(self.device, copy=self.copies_inputs)
        with FullDropout() if self.draws_full_masks else nullcontext():
            outputs = call(self._model, features)
        return self._loss(outputs, batch.labels.to(self.device))

    def _unit_gradients(self, batch: Batch, slots: Tensor | None) -> Iterable[Gradients]:
        """Give each unit's mean gradient. Those of one row stay factors, so they come apart."""
        if self.slots is None or slots is None:
            by_row, places = self.row_gradients(batch), None
        else:
            by_row, places = self.slots.run(self.row_gradients, batch, slots)
        self.widths = [[each.shape[1] for each in factors] for factors in by_row.values()]
        if batch.count == len(batch):
            return [by_row]
        places = torch.arange(batch.count) if places is None else places
        is_alone = (batch.sizes == 1).repeat_interleave(batch.sizes)
        alone, others = places[is_alone].to(self.device), places[~is_alone].to(self.device)
        sizes = batch.sizes[batch.sizes > 1].to(self.device)
        groups = [_taken(by_row, alone)] if len(alone) else []
        # Whole gradients are large, and several small blocks of them are faster than one.
        blocks = torch.split(sizes, max(1, _BLOCK_VALUES // sum(map(math.prod, self.widths))))
        rows = others.split_with_sizes([int(block.sum()) for block in blocks])
        return chain(groups, map(partial(_means, by_row), rows, blocks))

    def _add_clipped(self, gradients: Gradients, parts: dict[Tensor, Tensor]) -> None:
        # A weight and its bias share a factor.
        wide = cache(Tensor.double)
        norm = cache(lambda rows: torch.linalg.vector_norm(wide(rows), dim=1).add_(_LEAST_NORM))
        each = [
            norm(rows[0]) if len(rows) == 1 else norm(rows[0]) * norm(rows[1])
            for rows in gradients.values()
        ]
        norms = torch.linalg.vector_norm(torch.stack(each, 1), dim=1)
        if not math.isfinite(norms.sum()):
            if self.screen is not None:
                self.screen.warn("their gradients are not finite")
            # A scale of zero would not do, since zero times infinity is NaN.
            if len(finite := norms.isfinite().nonzero()[:, 0]):
                self._add_clipped(_taken(gradients, finite), parts)
            return
        self.left_out -= len(norms)
        scales = norms.reciprocal_().mul_(self.bound * (1 - _MARGIN)).clamp_(max=1)
        for parameter, (rows, *inputs) in gradients.items():
            if inputs:
                part = parts[parameter].view(parameter.shape)
                part.addmm_((scales[:, None] * wide(rows)).T, wide(inputs[0]))
            else:
                parts[parameter].addmv_(wide(rows).T, scales)


class LoopClipper(Clipper):
    """Gives each unit a pass of its own, by plain autograd: for what Opacus cannot follow.

    No unit meets another in it, so it needs no slots.
    """

    name = "loop"

    def _attach(self) -> None:
        self.rows_at_once = 1

    def _unit_gradients(self, batch: Batch, slots: Tensor | None) -> list[Gradients]:
        parameters, units = list(self.parameters.values()), list[Gradients]()
        for unit in torch.arange(len(batch)):
            loss = self._losses(batch.select(unit[None])).mean()
            found = torch.autograd.grad(loss, parameters, materialize_grads=True)
            rows = ((each.to_dense().reshape(1, -1),) for each in found)
            units.append(dict(zip(parameters, rows, strict=True)))
        return units


def _taken(gradients: Gradients, rows: Tensor) -> Gradients:
    take = cache(partial(torch.index_select, dim=0, index=rows))
    return {parameter: tuple(map(take, factors)) for parameter, factors in gradients.items()}


def _means(by_row: Gradients, rows: Tensor, sizes: Tensor) -> Gradients:
    """Average each unit's rows. A bag is added up in its own order, which a scatter need not be."""
    starts, means = sizes.cumsum(0) - sizes, Gradients()
    for parameter, (first, *inputs) in by_row.items():
        if not inputs:
            means[parameter] = (functional.embedding_bag(rows, first, starts, mode="mean"),)
            continue
        # One bag for each of the layer's outputs and each unit, so no row's product is stored.
        outputs = torch.arange(first.shape[1], device=rows.device)
        weights = first.index_select(0, rows) / sizes.repeat_interleave(sizes)[:, None]
        bags = functional.embedding_bag(
            rows.repeat(len(outputs)),
            inputs[0],
            (starts + len(rows) * outputs[:, None]).flatten(),
            mode="sum",
            per_sample_weights=weights.T.flatten(),
        )
        by_unit = bags.view(len(outputs), len(sizes), -1).transpose(0, 1)
        means[parameter] = (
            by_unit.to(torch.float64, memory_format=torch.contiguous_format).flatten(1),
        )
    return means


@dataclass(frozen=True, repr=False)
class Slots:
    """Passes of one fixed shape, in which each row has a random place of its own: its slot.

    Torch rounds a row by the shape of its batch and by its place there, and a coordinator can
    choose weights under which that rounding decides the gradient. In a plain batch one patient's
    absence moves the rows behind them, and so changes all their gradients. Here every pass has
    `width` rows, and a row's slot is drawn without regard to any other row. So the others'
    gradients have the same joint distribution with and without that patient. A shuffle would not
    do: its places depend on how many rows there are. Rows that draw the same slot take turns, and
    the made-up `filler` takes the empty slots. Neither it nor `width` may depend on a patient.

    This assumes that the model computes a row from that row and its place alone, and does not
    choose its arithmetic by the values of other rows.
    """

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

"""The sum of per-unit gradients, each clipped."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from typing import ClassVar, cast

import torch
from torch import Tensor, nn

from flower_secure.clients.dp.calling import call
from flower_secure.clients.dp.gradients import Pass, Watcher
from flower_secure.clients.dp.loss import RowLoss
from flower_secure.clients.dp.randomness import FullDropout
from flower_secure.clients.dp.rows import Batch, Rows
from flower_secure.clients.dp.trained import trainable, training_copy

_log = logging.getLogger("flwr.secure")

# A batch goes through the model in pieces, so that memory does not grow with the table.
MOST_ROWS = 1024
_MOST_GRADIENT_VALUES = 1 << 25

_ByParameter = dict[Tensor, Tensor]


class Clipper:
    """Sums clipped gradients on its own copy of a model. It holds each row's whole gradient.

    The norms and the sum come from the same tensors. A second backward pass, as in Opacus's own
    ghost clipping, rounds differently, and weights can be chosen so that it escapes the bound.

    Attributes
    ----------
    parameters
        The copy's trainable parameters, by name.
    bound
        The most that one unit moves a sum, in Euclidean norm.
    rows_at_once
        About how many rows go through the model together.
    drops_failures
        Whether a unit on which the model or the loss raises adds nothing, in place of the error.
    draws_full_masks
        Whether dropout is `FullDropout`. The check leaves it off, to compare with plain torch.
    """

    name: ClassVar[str] = "hooks"

    def __init__(self, model: nn.Module, loss: RowLoss, bound: float, device: torch.device) -> None:
        self.bound, self.device, self._loss = bound, device, loss
        self.drops_failures = self.draws_full_masks = self._has_warned = False
        self._model = training_copy(model).to(device)
        self.parameters = trainable(self._model)
        # The inputs of each linear layer whose weight's gradients are held as two factors.
        self._inputs: _ByParameter = {}
        self.rows_at_once = max(1, min(MOST_ROWS, _MOST_GRADIENT_VALUES // self._attach()))

    def clipped_sum(self, batch: Rows) -> Tensor:
        """Sum the units' clipped gradients into one vector.

        A unit whose gradient overflows adds nothing: a NaN in the sum would show it was sampled.
        """
        parameters = list(self.parameters.values())
        sizes = [p.numel() for p in parameters]
        total = parameters[0].new_zeros(sum(sizes))
        parts: _ByParameter = dict(zip(parameters, total.split_with_sizes(sizes), strict=True))
        with torch.enable_grad():
            for piece in batch.pieces(self.rows_at_once):
                self._add(piece, parts)
        return total

    @torch.no_grad()
    def follow(self, parameters: Sequence[Tensor]) -> None:
        """Give the copy the model's new weights."""
        for own, parameter in zip(self.parameters.values(), parameters, strict=True):
            own.copy_(parameter)

    def _add(self, piece: Rows, parts: _ByParameter) -> None:
        try:
            sums = self._clip(piece.load())
        except Exception:
            if not self.drops_failures:
                raise
            self._warn()
            sums = {}
        for parameter, gradient in sums.items():
            parts[parameter].add_(gradient.flatten())
        if not sums and len(piece) > 1:
            for half in torch.arange(len(piece)).tensor_split(2):
                self._add(piece.select(half), parts)

    def _attach(self) -> int:
        """Prepare the copy, and return how many values of gradients a row needs."""
        self._watcher = Watcher(self._model)
        return sum(p.numel() for p in self.parameters.values())

    def _warn(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            _log.warning(
                "Some of the site's rows add nothing, since they cannot be read, or the model or "
                "the loss raises or is not finite on them: run them outside Flower to see why."
            )

    def _clip(self, batch: Batch) -> _ByParameter:
        """Give the clipped sum of each parameter that has a gradient."""
        self._inputs = {}
        by_unit = self._unit_gradients(batch)
        inputs = self._inputs
        norms = torch.stack([_norms(rows, inputs.get(p)) for p, rows in by_unit.items()]).norm(
            dim=0
        )
        if not (finite := norms.isfinite()).all():
            self._warn()
            # A factor of zero would not do, since zero times infinity is NaN.
            norms = norms[finite]
            by_unit = {p: rows[finite] for p, rows in by_unit.items()}
            inputs = {p: rows[finite] for p, rows in inputs.items()}
        factors = (self.bound / (norms + 1e-6)).clamp(max=1)
        return {
            p: (factors[:, None] * rows).T @ inputs[p] if p in inputs else factors @ rows
            for p, rows in by_unit.items()
        }

    def _losses(self, batch: Batch) -> Tensor:
        # A copy, since a model that writes to its input would spoil the rows for a second try.
        features = batch.inputs_on(self.device, copy=self.drops_failures)
        with FullDropout() if self.draws_full_masks else nullcontext():
            outputs = call(self._model, features)
        if batch.has_new_labels:
            self._loss.check_labels(outputs, batch.labels)
        return self._loss(outputs, batch.labels.to(self.device))

    def _unit_gradients(self, batch: Batch) -> _ByParameter:
        """Give each unit's mean gradient, flat, for each parameter that has one."""
        sizes = batch.sizes.to(self.device)
        owners = torch.repeat_interleave(sizes)
        self._watcher.begin(batch.count)
        losses, by_row = self._losses(batch), _ByParameter()
        passes = self._watcher.passes(losses, (1 / sizes[owners]).to(losses.dtype))
        with torch.no_grad():
            while passes:
                for parameter, rows in self._of_pass(passes.pop(), by_row).items():
                    rows = rows.reshape(batch.count, -1)
                    by_row[parameter] = rows + by_row[parameter] if parameter in by_row else rows
        if batch.count == len(batch):
            return by_row
        return {
            parameter: rows.new_zeros(len(batch), rows.shape[1]).index_add_(0, owners, rows)
            for parameter, rows in by_row.items()
        }

    def _of_pass(self, found: Pass, so_far: _ByParameter) -> _ByParameter:
        return found.gradients()


class GhostClipper(Clipper):
    """Never forms a row's gradient of a linear layer's weight. One row a unit only.

    That gradient is the outer product of the layer's input and its output's gradient, so those
    two give its norm and the sum.
    """

    name = "ghost"

    def _attach(self) -> int:
        linear = (layer for layer in self._model.modules() if type(layer) is nn.Linear)
        spared = sum(layer.weight.numel() for layer in linear if layer.weight.requires_grad)
        return max(1, super()._attach() - spared)

    def _clip(self, batch: Batch) -> _ByParameter:
        if len(batch) != batch.count:
            raise ValueError("ghost clipping cannot bound a unit of several rows")
        return super()._clip(batch)

    def _of_pass(self, found: Pass, so_far: _ByParameter) -> _ByParameter:
        layer, backprops = found.layer, found.backprops
        # The norm of a sum of outer products has signed terms, which can cancel in float32.
        is_repeat = any(p in self._inputs for p in layer.parameters())
        if is_repeat or (
            type(layer) is nn.Linear and (backprops.ndim != 2 or layer.weight in so_far)
        ):
            raise ValueError("ghost clipping cannot bound a linear layer that a row passes twice")
        if type(layer) is not nn.Linear:
            return found.gradients()
        if layer.weight.requires_grad:
            self._inputs[layer.weight] = found.inputs[0].to(backprops.dtype)
        return dict.fromkeys(trainable(layer).values(), backprops)


class LoopClipper(Clipper):
    """Gives each unit a pass of its own, by plain autograd: for what Opacus cannot follow."""

    name = "loop"

    def _attach(self) -> int:
        return _MOST_GRADIENT_VALUES

    def _unit_gradients(self, batch: Batch) -> _ByParameter:
        parameters, rows = list(self.parameters.values()), []
        for unit in torch.arange(len(batch)):
            loss = self._losses(batch.select(unit[None])).mean()
            rows.append(torch.autograd.grad(loss, parameters, materialize_grads=True))
        return {
            parameter: torch.stack([each.to_dense().flatten() for each in gradients])
            for parameter, gradients in zip(parameters, zip(*rows, strict=True), strict=True)
        }


def _norms(rows: Tensor, inputs: Tensor | None) -> Tensor:
    if inputs is None:
        return cast(Tensor, rows.norm(dim=1))
    # In float32 the squares of one factor could vanish while the other is huge.
    product: Tensor = rows.double().norm(dim=1) * inputs.double().norm(dim=1)
    return product.to(rows.dtype)

"""The sum of per-unit gradients, each clipped, from Opacus's hooks."""

import copy
import logging
import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from typing import ClassVar, cast

import torch
from opacus.grad_sample import GradSampleModule
from torch import Tensor, nn

from flower_secure.clients.dp.loss import RowLoss
from flower_secure.clients.dp.randomness import FullDropout
from flower_secure.clients.dp.rows import Batch

_log = logging.getLogger("flwr.secure")

# A batch goes through the model in pieces, so that memory does not grow with the table.
_MOST_ROWS = 1024
_MOST_GRADIENT_VALUES = 1 << 25


def training_copy(model: nn.Module) -> nn.Module:
    """Copy a model into the form that Opacus needs: training mode, no in-place activations."""
    twin = copy.deepcopy(model).train()
    for layer in twin.modules():
        if getattr(layer, "inplace", False) is True:
            setattr(layer, "inplace", False)  # noqa: B010
        # Opacus gives the padding row a gradient, and noise moves it in any case.
        if isinstance(layer, nn.Embedding):
            layer.padding_idx = None
    return twin


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    """List the parameters that training changes, in the order of a gradient vector."""
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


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
    drops_failures
        Whether a unit on which the model or the loss raises adds nothing, in place of the error.
    draws_full_masks
        Whether dropout is `FullDropout`. The check leaves it off, to compare with plain torch.
    """

    name: ClassVar[str] = "hooks"

    def __init__(self, model: nn.Module, loss: RowLoss, bound: float, device: torch.device) -> None:
        self.bound = bound
        self.device = device
        self.drops_failures = self.draws_full_masks = False
        self._model, self._loss = model, loss
        self._has_warned = False
        # The inputs of each linear layer whose weight's gradients are held as two factors.
        self._inputs: dict[Tensor, Tensor] = {}
        values = max(1, self._values_per_row(self._attach()))
        self._rows_per_piece = max(1, min(_MOST_ROWS, _MOST_GRADIENT_VALUES // values))

    def clipped_sum(self, batch: Batch) -> Tensor:
        """Sum the units' clipped gradients into one vector.

        A unit whose gradient overflows adds nothing: a NaN in the sum would show it was sampled.
        """
        parameters = self.parameters.values()
        total = next(iter(parameters)).new_zeros(sum(p.numel() for p in parameters))
        sizes = [p.numel() for p in parameters]
        parts = dict(zip(self.parameters, total.split_with_sizes(sizes), strict=True))
        with warnings.catch_warnings(), torch.enable_grad():
            # Torch remarks on every first layer, whose input needs no gradient.
            warnings.filterwarnings("ignore", "Full backward hook is firing")
            pieces = list(self._pieces(batch))
            while pieces:
                piece = pieces.pop()
                try:
                    sums = self._clip(piece)
                except Exception:
                    if not self.drops_failures:
                        raise
                    self._recover()
                    if len(piece) > 1:
                        pieces += map(piece.select, torch.arange(len(piece)).tensor_split(2))
                    continue
                for name, gradient in sums.items():
                    parts[name].add_(gradient.flatten())
        return total

    def _attach(self) -> nn.Module:
        twin = training_copy(self._model).to(self.device)
        self.parameters = trainable(twin)
        self._opacus = GradSampleModule(twin, loss_reduction="sum", strict=False)
        return twin

    def _recover(self) -> None:
        """Start from a new copy, since an error leaves Opacus's hooks out of step."""
        trained = self.parameters
        self._attach()
        for name, parameter in self.parameters.items():
            parameter.data = trained[name].data
        if not self._has_warned:
            self._has_warned = True
            _log.warning(
                "The model or the loss raised on some of the site's rows, which add nothing: "
                "run them on all rows outside Flower to see why."
            )

    def _values_per_row(self, model: nn.Module) -> int:
        return sum(p.numel() for p in self.parameters.values())

    def _pieces(self, batch: Batch) -> Iterator[Batch]:
        if len(batch.features) > self._rows_per_piece:
            piece_of_unit = (batch.sizes.cumsum(0) - 1) // self._rows_per_piece
            counts = piece_of_unit.unique_consecutive(return_counts=True)[1]  # type: ignore[no-untyped-call]
            yield from map(
                batch.select, torch.arange(len(batch)).tensor_split(counts.cumsum(0)[:-1])
            )
        elif len(batch):
            yield batch

    def _clip(self, batch: Batch) -> dict[str, Tensor]:
        """Give the clipped sum of each parameter that has a gradient."""
        by_unit = self._unit_gradients(batch)
        inputs = {name: self._inputs[p] for name, p in self.parameters.items() if p in self._inputs}
        parts = [_norms(rows, inputs.get(name)) for name, rows in by_unit.items()]
        norms = torch.stack(parts).norm(dim=0)
        if not (finite := norms.isfinite()).all():
            # A factor of zero would not do, since zero times infinity is NaN.
            norms = norms[finite]
            by_unit = {name: rows[finite] for name, rows in by_unit.items()}
            inputs = {name: rows[finite] for name, rows in inputs.items()}
        factors = (self.bound / (norms + 1e-6)).clamp(max=1)
        return {
            name: (factors[:, None] * rows).T @ inputs[name] if name in inputs else factors @ rows
            for name, rows in by_unit.items()
        }

    def _unit_gradients(self, batch: Batch) -> dict[str, Tensor]:
        """Give each unit's mean gradient, flat, for each parameter that has one."""
        sizes = batch.sizes.to(self.device)
        owners = torch.repeat_interleave(sizes)
        self._opacus.set_grad_sample_to_none()
        self._inputs.clear()
        # A copy, since a model that writes to its input would spoil the rows for a second try.
        features = batch.features.to(self.device, copy=self.drops_failures)
        with FullDropout() if self.draws_full_masks else nullcontext():
            outputs = self._opacus(features)
        losses = self._loss(outputs, batch.labels.to(self.device))
        weights = (1 / sizes[owners]).to(losses.dtype)
        torch.autograd.grad(losses, list(self.parameters.values()), weights, allow_unused=True)

        by_unit = {}
        for name, parameter in self.parameters.items():
            if (rows := getattr(parameter, "grad_sample")) is not None:  # noqa: B009
                rows = rows.reshape(len(rows), -1)
                if len(rows) != len(owners):
                    raise ValueError(f"the layer of {name} must get the rows on its first axis")
                if len(owners) != len(batch):
                    rows = rows.new_zeros(len(batch), rows.shape[1]).index_add_(0, owners, rows)
                by_unit[name] = rows
        return by_unit


class GhostClipper(Clipper):
    """Never forms a row's gradient of a linear layer's weight. One row a unit only.

    That gradient is the outer product of the layer's input and its output's gradient, so those
    two give its norm and the sum.
    """

    name = "ghost"

    def _attach(self) -> nn.Module:
        twin = super()._attach()
        self._opacus.GRAD_SAMPLERS = self._opacus.GRAD_SAMPLERS | {nn.Linear: self._factor}
        return twin

    def _values_per_row(self, model: nn.Module) -> int:
        others = (layer for layer in model.modules() if type(layer) is not nn.Linear)
        return sum(p.numel() for layer in others for p in layer.parameters(recurse=False))

    def _clip(self, batch: Batch) -> dict[str, Tensor]:
        if len(batch) != len(batch.features):
            raise ValueError("ghost clipping cannot bound a unit of several rows")
        return super()._clip(batch)

    def _factor(
        self, layer: nn.Linear, inputs: list[Tensor], backprops: Tensor
    ) -> dict[Tensor, Tensor]:
        # The norm of a sum of outer products has signed terms, which can cancel in float32.
        if backprops.ndim != 2 or layer.weight in self._inputs:
            raise ValueError("ghost clipping cannot bound a linear layer that a row passes twice")
        if layer.weight.requires_grad:
            self._inputs[layer.weight] = inputs[0].to(backprops.dtype)
        return dict.fromkeys(layer.parameters(), backprops)


def _norms(rows: Tensor, inputs: Tensor | None) -> Tensor:
    if inputs is None:
        return cast(Tensor, rows.norm(dim=1))
    # In float32 the squares of one factor could vanish while the other is huge.
    product: Tensor = rows.double().norm(dim=1) * inputs.double().norm(dim=1)
    return product.to(rows.dtype)

"""The sum of per-unit gradients, each clipped, by either of Opacus's two methods."""

import copy
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from opacus.grad_sample import GradSampleModule, GradSampleModuleFastGradientClipping
from torch import Tensor, nn

from flower_secure.clients.dp.loss import RowLoss
from flower_secure.clients.dp.rows import Batch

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


class Clipper(ABC):
    """Sums clipped gradients on its own copy of a model.

    Attributes
    ----------
    parameters
        The copy's trainable parameters, by name.
    bound
        The most that one unit moves a sum, in Euclidean norm.
    """

    name: ClassVar[str]

    def __init__(self, model: nn.Module, loss: RowLoss, bound: float, device: torch.device) -> None:
        twin = training_copy(model).to(device)
        self.parameters = trainable(twin)
        self.bound = bound
        self.device = device
        self._loss = loss
        self._opacus = self._wrap(twin)
        values = max(1, self._values_per_row(twin))
        self._rows_per_piece = max(1, min(_MOST_ROWS, _MOST_GRADIENT_VALUES // values))

    def clipped_sum(self, batch: Batch) -> Tensor:
        """Sum the units' clipped gradients into one vector.

        A unit whose gradient overflows adds nothing: a NaN in the sum would show it was sampled.
        """
        parameters = self.parameters.values()
        total = next(iter(parameters)).new_zeros(sum(p.numel() for p in parameters))
        parts = total.split_with_sizes([p.numel() for p in parameters])
        with warnings.catch_warnings(), torch.enable_grad():
            # Torch remarks on every first layer, whose input needs no gradient.
            warnings.filterwarnings("ignore", "Full backward hook is firing")
            for piece in self._pieces(batch):
                for part, gradient in zip(parts, self._clip(piece), strict=True):
                    if gradient is not None:
                        part.view(gradient.shape).add_(gradient)
        return total

    def _pieces(self, batch: Batch) -> Iterator[Batch]:
        if len(batch.features) > self._rows_per_piece:
            piece_of_unit = (batch.sizes.cumsum(0) - 1) // self._rows_per_piece
            counts = piece_of_unit.unique_consecutive(return_counts=True)[1]  # type: ignore[no-untyped-call]
            yield from map(
                batch.select, torch.arange(len(batch)).tensor_split(counts.cumsum(0)[:-1])
            )
        elif len(batch):
            yield batch

    def _losses(self, batch: Batch) -> Tensor:
        outputs = self._opacus(batch.features.to(self.device))
        return self._loss(outputs, batch.labels.to(self.device))

    def _backward(
        self, losses: Tensor, weights: Tensor, *, again: bool = False
    ) -> tuple[Tensor | None, ...]:
        parameters = list(self.parameters.values())
        return torch.autograd.grad(
            losses, parameters, weights.to(losses.dtype), retain_graph=again, allow_unused=True
        )

    @abstractmethod
    def _wrap(self, model: nn.Module) -> Any:
        """Attach Opacus to the model."""

    @abstractmethod
    def _values_per_row(self, model: nn.Module) -> int:
        """Count the gradient values that are held for each row."""

    @abstractmethod
    def _clip(self, batch: Batch) -> tuple[Tensor | None, ...]:
        """Give each parameter's clipped sum, or None where it is zero."""


class GhostClipper(Clipper):
    """Finds the norms in one backward pass, and the sum in a second. One row a unit only."""

    name = "ghost"

    def _wrap(self, model: nn.Module) -> Any:
        for layer in model.modules():
            if type(layer) is nn.Linear and layer.weight.requires_grad:
                layer.register_forward_pre_hook(_require_flat_rows)
        return GradSampleModuleFastGradientClipping(
            model, loss_reduction="sum", strict=False, max_grad_norm=self.bound
        )

    def _values_per_row(self, model: nn.Module) -> int:
        others = (m for m in model.modules() if type(m) not in (nn.Linear, nn.Embedding))
        return sum(p.numel() for layer in others for p in layer.parameters(recurse=False))

    def _clip(self, batch: Batch) -> tuple[Tensor | None, ...]:
        if len(batch) != len(batch.features):
            raise ValueError("ghost clipping cannot bound a unit of several rows")
        while len(batch):
            self._opacus.enable_hooks()
            losses = self._losses(batch)
            self._backward(losses, torch.ones_like(losses), again=True)
            factors = self._opacus.get_clipping_coef()
            finite = self._opacus.per_sample_gradient_norms.isfinite()
            if finite.all():
                self._opacus.disable_hooks()
                return self._backward(losses, factors)
            # A factor of zero would not do, since zero times infinity is NaN.
            batch = batch.select(finite.nonzero().flatten().cpu())
        return (None,) * len(self.parameters)


class HookClipper(Clipper):
    """Holds each row's whole gradient, so it can average a patient's rows before clipping."""

    name = "hooks"

    def _wrap(self, model: nn.Module) -> Any:
        return GradSampleModule(model, loss_reduction="sum", strict=False)

    def _values_per_row(self, model: nn.Module) -> int:
        return sum(p.numel() for p in self.parameters.values())

    def _clip(self, batch: Batch) -> tuple[Tensor | None, ...]:
        sizes = batch.sizes.to(self.device)
        owners = torch.repeat_interleave(sizes)
        self._opacus.set_grad_sample_to_none()
        self._backward(self._losses(batch), 1 / sizes[owners])

        by_unit = {}
        for name, parameter in self.parameters.items():
            if (rows := getattr(parameter, "grad_sample")) is not None:  # noqa: B009
                rows = rows.reshape(len(rows), -1)
                if len(rows) != len(owners):
                    raise ValueError(f"the layer of {name} must get the rows on its first axis")
                if len(owners) != len(batch):
                    rows = rows.new_zeros(len(batch), rows.shape[1]).index_add_(0, owners, rows)
                by_unit[name] = rows
        norms = torch.stack([rows.norm(dim=1) for rows in by_unit.values()]).norm(dim=0)
        finite = norms.isfinite()
        if not finite.all():
            norms, by_unit = norms[finite], {name: rows[finite] for name, rows in by_unit.items()}
        factors = (self.bound / (norms + 1e-6)).clamp(max=1)
        return tuple(factors @ by_unit[n] if n in by_unit else None for n in self.parameters)


def _require_flat_rows(_layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    # Over a sequence, the ghost norm is a sum of signed terms. With large weights, which the
    # coordinator chooses, they cancel in float32 and the norm comes out too small.
    if inputs[0].ndim != 2:
        raise ValueError("ghost clipping cannot bound a linear layer over a sequence")

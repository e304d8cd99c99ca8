"""The loss of each row by itself, as a flat vector, and the labels that each loss needs.

Ghost clipping multiplies the losses by one factor a row. Losses of shape (B, 1) would broadcast
against those factors to (B, B), and nothing would be clipped.

What labels mean follows from the loss and the shapes, which are public. Their values can leave
a row out, but never lead to another loss.
"""

import copy
import inspect
import statistics
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from flower_secure.clients.dp.model import main_output
from flower_secure.errors import Refusal, SettingError

Loss = Callable[[Any, Tensor], Tensor]

BY_CLASS = nn.CrossEntropyLoss | nn.NLLLoss | nn.MultiMarginLoss
# Room for probabilities that were written with two decimals.
_SUM_TOLERANCE = 0.05


class RowLoss:
    """A user's loss, or by default binary or multi-class cross-entropy on logits."""

    def __init__(self, loss: Loss | None) -> None:
        if isinstance(loss, type) or not (loss is None or callable(loss)):
            raise SettingError("loss", loss, "a torch loss object, or a function of two tensors")
        self.name: str = getattr(loss, "__name__", type(loss).__name__) if loss else "default"
        if isinstance(loss, nn.Module):
            _check_module(loss)
        self._reduction = getattr(loss, "reduction", None)
        self._loss: Any = loss
        if hasattr(loss, "reduction"):
            self._loss = copy.deepcopy(loss)
            self._loss.reduction = "none"
        self._device: torch.device | None = None
        self._usual_weight, self._is_called_by_row = _usual_weight(loss), False
        self._binary, self._multiclass = (
            nn.BCEWithLogitsLoss(reduction="none"),
            nn.CrossEntropyLoss(reduction="none"),
        )

    def __call__(self, output: Any, labels: Tensor) -> Tensor:
        """Give one loss for each row. A loss of the user's own may take the whole output."""
        losses = None
        if self._may_take_whole(output):
            with suppress(TypeError, AttributeError):
                losses = self._loss(output, labels)
        if losses is None:
            loss = self._choose(outputs := _widened(main_output(output)))
            if isinstance(loss, nn.Module) and outputs.device != self._device:
                loss.to(outputs.device)
                self._device = outputs.device
            losses = self._of_rows(loss, outputs, labels)
        if losses.shape[:1] != labels.shape[:1]:
            raise self._not_by_row()
        rows: Tensor = losses.reshape(len(labels), -1)
        if rows.shape[1] == 1:
            return rows.view(-1)
        return rows.sum(1) if self._reduction in ("sum", "batchmean") else rows.mean(1)

    def divisor(self, output: Any, labels: Tensor) -> float:
        """Give what torch's mean divides these rows' summed losses by. It is exact, so private.

        That is their number, unless labels count by their class's weight, or are ignored.
        """
        loss = self._choose(outputs := main_output(output, or_any=True))
        if not (
            isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss)
            and self._reduction in ("mean", None)
            and are_classes(loss, outputs, labels)
        ):
            return len(labels)
        classes = labels[labels.long() != loss.ignore_index].long()
        total = len(classes) if loss.weight is None else loss.weight.cpu()[classes].double().sum()
        return float(total) / labels.shape[1:].numel() / self._usual_weight

    def valid(self, output: Any, labels: Tensor) -> tuple[Tensor, str]:
        """Mark the rows whose labels suit the loss, and say what does. One row's output will do."""
        if self._may_take_whole(output):
            return torch.ones(len(labels), dtype=torch.bool), "finite"
        loss = self._choose(outputs := _widened(main_output(output)).cpu())
        if isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) and _has_one_class(outputs):
            raise Refusal(
                "unsafe-loss",
                f"the loss {self.name} is constant for one output: use BCEWithLogitsLoss",
            )
        return valid_rows(loss, outputs, labels, is_default=self._loss is None)

    def logits(self, output: Any) -> Tensor:
        """Give the outputs as logits. Only `BCELoss` tells that they are probabilities."""
        outputs = _widened(main_output(output))
        return outputs.logit() if isinstance(self._loss, nn.BCELoss) else outputs

    def check_labels(self, output: Any, labels: Tensor) -> None:
        """Refuse unless all labels suit the loss."""
        valid, allowed = self.valid(output, labels)
        if not valid.all():
            raise Refusal("bad-data", f"the labels must be {allowed}")

    def check_total(self, output: Any, labels: Tensor) -> None:
        """Refuse a loss that gives one value for a batch, unless its rows' values make that up."""
        losses = self(output, labels)
        if self._is_called_by_row:
            outputs = _widened(main_output(output))
            total = self._loss(outputs, fitted(self._loss, outputs, labels))
            if not any(torch.isclose(total, each, 1e-3) for each in (losses.mean(), losses.sum())):
                raise self._not_by_row()

    def _of_rows(self, loss: Loss, outputs: Tensor, given: Tensor) -> Tensor:
        labels = fitted(loss, outputs, given)
        if type(loss) is nn.BCELoss:
            # It raises on a NaN, which weights can cause, and on a GPU that ends the process.
            return torch.add(loss(outputs.nan_to_num(0.5), labels), 0 * outputs)
        if not self._is_called_by_row:
            losses = loss(outputs, labels)
            # Segmentation losses often have no value for each row. With one label a row, a call
            # for each would cancel any class weights.
            if losses.ndim or labels.shape[1:].numel() == 1:
                is_weighted = self._usual_weight != 1 and are_classes(loss, outputs, given)
                return losses / self._usual_weight if is_weighted else losses
            self._is_called_by_row = True
        return torch.stack([*map(loss, outputs[:, None], labels[:, None])])

    def _not_by_row(self) -> Refusal:
        return Refusal(
            "unsafe-loss",
            f"the loss {self.name} must give a value for each row: use reduction='none'. If it has "
            "no such option and means something for one row, give a function that calls it on "
            "each: lambda x, y: torch.stack([*map(loss, x.split(1), y.split(1))])",
        )

    def _may_take_whole(self, output: object) -> bool:
        return not (isinstance(output, Tensor) or self._loss is None or is_torchs(self._loss))

    def _choose(self, outputs: Tensor) -> Loss:
        default = self._binary if _has_one_class(outputs) else self._multiclass
        return default if self._loss is None else self._loss


def _usual_weight(loss: object) -> float:
    """Give a public stand-in for the labels' mean weight, by which torch's mean divides.

    It is the harmonic mean of the C class weights. If they are k / (a class's share), as is usual,
    both are k × C. And as in torch, it makes no difference what k is.
    """
    if not isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) or loss.reduction != "mean":
        return 1.0
    weights = [] if loss.weight is None else loss.weight.tolist()
    counted = [each for at, each in enumerate(weights) if each > 0 and at != loss.ignore_index]
    return float(statistics.harmonic_mean(counted or [1]))


def _widened(outputs: Tensor) -> Tensor:
    return outputs.float() if outputs.is_floating_point() and outputs.itemsize == 2 else outputs


def _has_one_class(outputs: Tensor) -> bool:
    return outputs.shape[1:2].numel() == 1


def _check_module(loss: nn.Module) -> None:
    name = type(loss).__name__
    try:
        inspect.signature(loss.forward).bind("outputs", "labels")
    except TypeError:
        raise Refusal(
            "unsafe-loss",
            f"the loss {name} takes more than outputs and labels: give a function of those two "
            "that splits them and calls it with reduction='none'",
        ) from None
    except ValueError:
        pass  # A compiled module has no signature. The trial on made-up rows will tell.
    if type(loss).__module__.startswith("torch.nn.") and list(loss.parameters()):
        raise Refusal(
            "unsafe-loss",
            f"the loss {name} has weights of its own, which would not be trained: "
            "end the model with a Linear layer, and use CrossEntropyLoss",
        )


def are_classes(loss: object, outputs: Tensor, labels: Tensor) -> bool:
    """Tell whether the labels are class numbers, and not one value for each output."""
    soft = isinstance(loss, nn.CrossEntropyLoss) and _width(labels) == _width(outputs)
    return isinstance(loss, BY_CLASS) and not soft


def fitted(loss: object, outputs: Tensor, labels: Tensor) -> Tensor:
    """Give labels the shape and type that the loss takes, or refuse their shape."""
    if are_classes(loss, outputs, labels):
        return _shaped(labels, outputs.shape[2:], outputs).long()
    if isinstance(loss, nn.MultiLabelMarginLoss):
        return _shaped(labels, outputs.shape[1:], outputs).long()
    if _width(labels) == _width(outputs) and _lines_up(labels.shape[1:], outputs.shape[1:]):
        return labels.reshape(len(labels), *outputs.shape[1:]).to(outputs.dtype)
    if not is_torchs(loss):
        return labels.to(outputs.dtype) if _width(labels) == _width(outputs) else labels
    # With another number of axes, torch would broadcast the rows against something else.
    pairs = zip(labels.shape[1:], outputs.shape[1:], strict=False)
    broadcasts = labels.ndim == outputs.ndim and all(a == b or 1 in (a, b) for a, b in pairs)
    if _width(labels) == _width(outputs) or not broadcasts:
        raise _misshapen(labels, outputs.shape[1:], outputs)
    return labels.to(outputs.dtype)


def valid_rows(
    loss: object, outputs: Tensor, labels: Tensor, *, is_default: bool
) -> tuple[Tensor, str]:
    """Mark the rows whose labels the loss would not misread or fail on, and say what it takes."""
    given, labels = labels, fitted(loss, outputs, labels)
    if are_classes(loss, outputs, given) or isinstance(loss, nn.MultiLabelMarginLoss):
        least, classes = (0 if isinstance(loss, BY_CLASS) else -1), outputs.shape[1:2].numel()
        valid = (labels >= least) & (labels < classes)
        valid |= labels == getattr(loss, "ignore_index", least)
        valid &= labels == given.reshape(labels.shape)
        allowed = f"whole numbers from {least} to {classes - 1}"
    elif isinstance(loss, nn.BCEWithLogitsLoss | nn.BCELoss):
        valid, allowed = (labels >= 0) & (labels <= 1), "between 0 and 1"
    elif isinstance(loss, nn.KLDivLoss) and not loss.log_target:
        valid, allowed = labels >= 0, "0 or more, or the loss must have log_target=True"
    elif isinstance(loss, nn.CrossEntropyLoss) and is_default:
        valid = (labels >= 0).all(1) & ((labels.sum(1) - 1).abs() <= _SUM_TOLERANCE)
        allowed = (
            "one-hot, or probabilities that add up to 1, for the default loss: give "
            "loss=nn.BCEWithLogitsLoss() for multi-label targets, or nn.MSELoss() for measurements"
        )
    else:
        return torch.ones(len(labels), dtype=torch.bool), "finite"
    return valid.flatten(1).all(1) if valid.ndim > 1 else valid, allowed


def _width(rows: Tensor) -> int:
    return rows.shape[1:].numel()


def is_torchs(loss: object) -> bool:
    """Tell whether a loss computes just what one of `torch.nn` does."""
    return isinstance(loss, nn.Module) and loss.forward.__module__ == nn.MSELoss.__module__


def _lines_up(given: torch.Size, needed: torch.Size) -> bool:
    """Axes of length 1 mean nothing, and flat values have one order. Any other might be swapped."""
    first, second = ([length for length in shape if length != 1] for shape in (given, needed))
    return given.numel() == needed.numel() and (first == second or 1 in (len(first), len(second)))


def _shaped(labels: Tensor, needed: torch.Size, outputs: Tensor) -> Tensor:
    if not _lines_up(labels.shape[1:], needed):
        raise _misshapen(labels, needed, outputs)
    return labels.reshape(len(labels), *needed)


def _misshapen(labels: Tensor, needed: torch.Size, outputs: Tensor) -> Refusal:
    return Refusal(
        "unsafe-loss",
        f"for a row's outputs of shape {tuple(outputs.shape[1:])}, the loss takes labels of shape "
        f"{tuple(needed)}, not {tuple(labels.shape[1:])}: permute or reshape one of them, with "
        "any classes on the first axis after the rows",
    )

"""The shape, type and range that each kind of loss needs its labels in.

What labels mean follows from the loss and the shapes, which are public. Their values can leave
a row out, but never lead to another loss.
"""

import torch
from torch import Tensor, nn

from flower_secure.errors import Refusal

BY_CLASS = nn.CrossEntropyLoss | nn.NLLLoss | nn.MultiMarginLoss
# Room for probabilities that were written with two decimals.
_SUM_TOLERANCE = 0.05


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

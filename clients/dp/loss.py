"""The loss of each row by itself, as a flat vector.

Ghost clipping multiplies the losses by one factor a row. Losses of shape (B, 1) would broadcast
against those factors to (B, B), and nothing would be clipped.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from flower_secure.errors import Refusal, SettingError

Loss = Callable[[Tensor, Tensor], Tensor]


class RowLoss:
    """A user's loss, or by default binary or multi-class cross-entropy on logits."""

    def __init__(self, loss: Loss | None) -> None:
        if isinstance(loss, type) or not (loss is None or callable(loss)):
            raise SettingError("loss", loss, "a torch loss object, or a function of two tensors")
        self.name: str = getattr(loss, "__name__", type(loss).__name__) if loss else "default"
        self._adds_up = getattr(loss, "reduction", None) in ("sum", "batchmean")
        self._loss: Any = loss
        if hasattr(loss, "reduction"):
            self._loss = copy.deepcopy(loss)
            self._loss.reduction = "none"
        self._binary, self._multiclass = (
            nn.BCEWithLogitsLoss(reduction="none"),
            nn.CrossEntropyLoss(reduction="none"),
        )

    def __call__(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Give one loss for each row."""
        loss = self._choose(outputs)
        if isinstance(loss, nn.Module):
            loss.to(outputs.device)
        if labels.numel() == outputs.numel():
            labels = labels.reshape(outputs.shape).to(outputs.dtype)
        elif isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss):
            labels = labels.reshape(len(outputs), *outputs.shape[2:]).long()
        losses: Tensor = loss(outputs, labels)
        if losses.shape[:1] != outputs.shape[:1]:
            raise Refusal(
                "unsafe-loss",
                f"the loss {self.name} must give a value for each row: use reduction='none'",
            )
        losses = losses.reshape(len(outputs), -1)
        return losses.sum(1) if self._adds_up else losses.mean(1)

    def check_labels(self, outputs: Tensor, labels: Tensor) -> None:
        """Refuse labels that the loss would fail on only in the step that samples them."""
        loss = self._choose(outputs)
        if isinstance(loss, nn.BCEWithLogitsLoss | nn.BCELoss):
            valid, allowed = (labels >= 0) & (labels <= 1), "between 0 and 1"
        elif isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss):
            if outputs[0].numel() == 1:
                raise Refusal(
                    "unsafe-loss",
                    f"the loss {self.name} is constant for one output: use BCEWithLogitsLoss",
                )
            if labels.shape[1:].numel() == outputs[0].numel():
                return
            classes, whole = outputs.shape[1], labels.long()
            valid = (whole == labels) & (whole >= 0) & (whole < classes)
            valid |= whole == loss.ignore_index
            allowed = f"whole numbers from 0 to {classes - 1}"
        else:
            return
        if not torch.all(valid):
            raise Refusal("bad-data", f"the labels must be {allowed}")

    def _choose(self, outputs: Tensor) -> Loss:
        default = self._binary if outputs.shape[1:].numel() == 1 else self._multiclass
        return default if self._loss is None else self._loss

"""The loss of each row by itself, as a flat vector.

Ghost clipping multiplies the losses by one factor a row. Losses of shape (B, 1) would broadcast
against those factors to (B, B), and nothing would be clipped.
"""

import copy
import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from flower_secure.clients.dp.calling import main_output
from flower_secure.clients.dp.labels import are_classes, check_values, fitted, is_torchs
from flower_secure.errors import Refusal, SettingError

Loss = Callable[[Any, Tensor], Tensor]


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
            if isinstance(loss, nn.Module):
                loss.to(outputs.device)
            losses = loss(outputs, fitted(loss, outputs, labels))
        if losses.shape[:1] != labels.shape[:1]:
            raise Refusal(
                "unsafe-loss",
                f"the loss {self.name} must give a value for each row: use reduction='none'",
            )
        rows: Tensor = losses.reshape(len(labels), -1)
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
        return float(total) / labels.shape[1:].numel()

    def check_labels(self, output: Any, labels: Tensor) -> None:
        """Refuse a table's labels if they do not suit the loss. One row of outputs is enough."""
        if self._may_take_whole(output):
            return
        loss = self._choose(outputs := _widened(main_output(output)).cpu())
        if isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) and _has_one_class(outputs):
            raise Refusal(
                "unsafe-loss",
                f"the loss {self.name} is constant for one output: use BCEWithLogitsLoss",
            )
        check_values(loss, outputs, labels, is_default=self._loss is None)

    def _may_take_whole(self, output: object) -> bool:
        return not (isinstance(output, Tensor) or self._loss is None or is_torchs(self._loss))

    def _choose(self, outputs: Tensor) -> Loss:
        default = self._binary if _has_one_class(outputs) else self._multiclass
        return default if self._loss is None else self._loss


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

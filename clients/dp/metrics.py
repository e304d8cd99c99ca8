"""What `DPClient.evaluate` measures of each patient beside the loss: bounded values, and a risk."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from flower_secure.errors import SettingError
from flower_secure.sums.messages import AUC_HISTOGRAM, Metrics
from flower_secure.sums.release import Floats

Metric = Callable[[Tensor, Tensor], ArrayLike | Tensor]

_AUC = "auc"
# Edges in log odds, which span risks of 2% to 98%. Each further bin would add noise to the AUC.
_NOISED_EDGES, _EXACT_EDGES = np.arange(-4.0, 5), np.arange(-80, 81) / 10


def accuracy(outputs: Tensor, labels: Tensor) -> Tensor:
    """The share of the labels that the likeliest class gets right."""
    found, true = _classes(outputs, labels)
    return (found == true).double().mean()


def dice(outputs: Tensor, labels: Tensor) -> float:
    """The mean of 2 |A ∩ B| / (|A| + |B|) over the classes above 0 that occur, or 1 if none do."""
    found, true = _classes(outputs, labels)
    if not len(true):
        return math.nan
    count = max(2, outputs.shape[1:2].numel())
    sizes = (found.bincount(minlength=count) + true.bincount(minlength=count))[1:]
    shared = true[found == true].bincount(minlength=count)[1:]
    return float((2 * shared / sizes)[sizes > 0].mean()) if sizes.any() else 1.0


_BUILT_IN: dict[str, Metric] = {"accuracy": accuracy, "dice": dice}


@dataclass(frozen=True)
class PatientMetrics:
    """A patient's part of a sum: each metric less ½, and then their cell of a histogram of risks.

    The cells are the bins without the event, and then with it. A patient's rows share one count.
    """

    functions: dict[str, Metric]
    has_auc: bool
    is_exact: bool = False

    @classmethod
    def of(cls, metrics: Sequence[str | Metric]) -> "PatientMetrics":
        """Read `DPClient`'s setting."""
        if not isinstance(metrics, list | tuple):
            raise SettingError("metrics", type(metrics).__name__, "a list of names and functions")
        functions: dict[str, Metric] = {}
        for each in metrics:
            name = each if isinstance(each, str) else getattr(each, "__name__", "")
            is_own = callable(each) and name.isidentifier() and name not in (_AUC, "loss")
            if name in functions or not (is_own or each in (*_BUILT_IN, _AUC)):
                allowed = "'accuracy', 'dice', 'auc', or a function from def with a name of its own"
                raise SettingError("each of metrics", name or type(each).__name__, allowed)
            if each != _AUC:
                functions[name] = _BUILT_IN[each] if isinstance(each, str) else each
        return cls(functions, _AUC in metrics)

    @property
    def width(self) -> int:
        """The length of a part."""
        return len(self.functions) + 2 * (len(self._edges) + 1) * self.has_auc

    @property
    def squared_bound(self) -> float:
        """The square of a part's greatest norm."""
        return len(self.functions) / 4 + self.has_auc

    def part(self, logits: Tensor, labels: Tensor) -> Floats:
        """Give one patient's part, with a NaN for a value that is not from 0 to 1.

        A function sees no other patient, so it cannot mix them.
        """
        found = (torch.as_tensor(each(logits, labels)) for each in self.functions.values())
        values = np.array([float(each.double().mean()) for each in found])
        values = np.where((values >= 0) & (values <= 1), values - 0.5, np.nan)
        return np.append(values, self._cells(logits, labels)) if self.has_auc else values

    def read(self, total: Floats, count: int, deviation: float) -> Metrics:
        """Give the means of so many parts. Like the loss's, they are left unclamped."""
        means, cells = np.split(total, [len(self.functions)])
        metrics: Metrics = dict(zip(self.functions, (0.5 + means / count).tolist(), strict=True))
        return metrics | ({AUC_HISTOGRAM: [*cells.tolist(), deviation**2]} if self.has_auc else {})

    @property
    def _edges(self) -> Floats:
        return _EXACT_EDGES if self.is_exact else _NOISED_EDGES

    def _cells(self, logits: Tensor, labels: Tensor) -> Floats:
        logits, events = logits.reshape(len(labels), -1).double(), labels.flatten().double().numpy()
        if logits.shape[1] > 2 or len(events) != len(labels):
            raise ValueError("an AUC needs one or two outputs and one label for each row")
        odds = (logits[:, -1] - (logits[:, 0] if logits.shape[1] == 2 else 0)).numpy()
        bins = len(self._edges) + 1
        if np.isnan(odds).any() or not np.isin(events, (0, 1)).all():
            return np.full(2 * bins, np.nan)
        cells = np.searchsorted(self._edges, odds) + bins * events.astype(int)
        return np.bincount(cells, minlength=2 * bins) / len(cells)


def _classes(outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Give the likeliest and the true class wherever a label names one. Others are ignored."""
    is_binary = outputs.shape[1:2].numel() == 1
    found = ((outputs > 0).long() if is_binary else outputs.argmax(1)).flatten()
    if len(true := labels.flatten().double()) != len(found):
        raise ValueError("it needs class numbers as labels. For others, give a function")
    is_class = (
        (true == true.round()) & (true >= 0) & (true < (2 if is_binary else outputs.shape[1]))
    )
    return found[is_class], true[is_class].long()

"""A model with one more weight for each canary, which only that canary's gradient reaches.

A small model has no room to memorise a row, so ordinary canaries would pass with no noise at
all. With a weight of its own, each canary leaves the largest trace that clipping allows, and
only the noise hides it.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from flower_secure.simulations.models.problem import Classifier, Weights
from flower_secure.tables.patients import Patients

TRACES = "traces.weight"
# So steep that a canary is always clipped, and nearly all that is left falls on its own weight.
_STEEPNESS = 1000.0


def mark(features: NDArray[Any], numbers: NDArray[Any]) -> NDArray[np.float32]:
    """Flatten rows, and append each one's canary number: from 1, or 0 for a real row."""
    return np.column_stack([features.reshape(len(features), -1), numbers]).astype(np.float32)


@dataclass(frozen=True)
class Marked:
    """The `Classifier` that takes marked rows. `shape` is that of a row for `inner`."""

    inner: Classifier
    shape: tuple[int, ...]
    canaries: int

    def build(self) -> nn.Module:
        return _Traced(self.inner.build(), self.shape, self.canaries)

    def initial_weights(self, seed: int) -> Weights:
        return self._widen(self.inner.initial_weights(seed))

    def logits(self, weights: Weights, features: NDArray[Any]) -> NDArray[Any]:
        own = {name.removeprefix("inner."): weights[name] for name in weights if name != TRACES}
        return self.inner.logits(own, self._unmark(features))

    def pooled_weights(self, patients: Patients, seed: int) -> Weights:
        rows = Patients(self._unmark(patients.features), patients.labels)
        return self._widen(self.inner.pooled_weights(rows, seed))

    def _widen(self, weights: Weights) -> Weights:
        named = {f"inner.{name}": values for name, values in weights.items()}
        return named | {TRACES: np.zeros((1, self.canaries), np.float32)}

    def _unmark(self, features: NDArray[Any]) -> NDArray[Any]:
        return features[:, :-1].reshape(-1, *self.shape)


class _Traced(nn.Module):
    def __init__(self, inner: nn.Module, shape: tuple[int, ...], canaries: int) -> None:
        super().__init__()
        self.inner, self.traces, self._shape = inner, nn.Linear(canaries, 1, bias=False), shape

    def forward(self, rows: Tensor) -> Tensor:
        logits: Tensor = self.inner(rows[:, :-1].reshape(-1, *self._shape))
        numbers = torch.arange(1, self.traces.in_features + 1, device=rows.device)
        trace = self.traces((rows[:, -1:] == numbers).to(rows.dtype))
        # Zero in value, so that a canary's pull does not fade as its weight grows.
        pull = _STEEPNESS * (trace - trace.detach())
        return logits + nn.functional.pad(pull, (0, logits.shape[1] - 1))

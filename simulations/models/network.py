"""Any torch classifier as a problem's model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from flower_secure.clients.dp.loss import RowLoss
from flower_secure.simulations.models.problem import Weights
from flower_secure.tables.patients import Patients

_SCORING_ROWS = 512
_POOLED_BATCH = 128


@dataclass(frozen=True)
class TorchClassifier:
    """The `Model` that `architecture` makes. Its pooled fit is a few epochs of Adam."""

    architecture: Callable[[], nn.Module]
    pooled_epochs: int = 3
    pooled_learning_rate: float = 1e-3

    def build(self) -> nn.Module:
        return self.architecture()

    def initial_weights(self, seed: int) -> Weights:
        with _seeded(seed):
            return _weights_of(self.build())

    def logits(self, weights: Weights, features: NDArray[Any]) -> NDArray[Any]:
        module = self.build().eval()
        module.load_state_dict({name: torch.tensor(values) for name, values in weights.items()})
        with torch.no_grad():
            pieces = torch.from_numpy(features).chunk(-(-len(features) // _SCORING_ROWS))
            return np.concatenate([module(piece).numpy() for piece in pieces])

    def pooled_weights(self, patients: Patients, seed: int) -> Weights:
        features, labels = torch.from_numpy(patients.features), torch.from_numpy(patients.labels)
        with _seeded(seed):
            module, loss = self.build(), RowLoss(None)
            optimizer = torch.optim.Adam(module.parameters(), self.pooled_learning_rate)
            for _ in range(self.pooled_epochs):
                order = torch.randperm(len(patients))
                for start in range(0, len(order), _POOLED_BATCH):
                    batch = order[start : start + _POOLED_BATCH]
                    optimizer.zero_grad()
                    torch.autograd.backward(loss(module(features[batch]), labels[batch]).mean())
                    optimizer.step()
        return _weights_of(module)


def _weights_of(module: nn.Module) -> Weights:
    return {name: values.numpy() for name, values in module.state_dict().items()}


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield

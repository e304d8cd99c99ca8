"""The sites' half of `table_recipe`: a module and a loss whose gradient is the round's sum."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import one_hot, pad

from flower_secure.simulations.models.table_recipe import (
    COUNT,
    ERROR_SCALE,
    LEAST_LENGTH_KEY,
    STAGE_KEY,
    TALLY,
    TRAIN,
    VARIANCE_SCALE,
)
from flower_secure.tables.features import ROW_NORM
from flower_secure.tables.patients import Patients

_MADE_UP_ROWS = 16


class TableModule(nn.Module):
    """A model in the stage that a round's config names. Outside training, a tally is trained.

    `DPClient` bounds each patient's gradient, whatever the config says.
    """

    def __init__(
        self, model: nn.Module, features: int, classes: int, bound: float, config: Mapping[str, Any]
    ) -> None:
        super().__init__()
        self.model, self._classes, self._bound = model, classes, bound
        self._stage = config.get(STAGE_KEY, TRAIN)
        self._least_length = float(config.get(LEAST_LENGTH_KEY, 0))
        if self._stage == TRAIN:
            self._bound /= _steepness(model, features)
        else:
            model.requires_grad_(False).eval()
            self.add_module(TALLY, tally := nn.Linear(1, 2 * classes))
            nn.init.zeros_(tally.weight).requires_grad_(False)
            nn.init.zeros_(tally.bias)

    def forward(self, rows: Tensor, shares: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Give the outputs that are trained, the logits, and each row's length and weight."""
        # The 1 is the intercept's input.
        logits, lengths = self.model(rows), (rows.square().sum(1, keepdim=True) + 1).sqrt()
        trained = logits if self._stage == TRAIN else self.get_submodule(TALLY)(0 * shares)
        return trained, logits, lengths, shares

    def loss(self, outputs: tuple[Tensor, Tensor, Tensor, Tensor], labels: Tensor) -> Tensor:
        """Give a loss whose steepest descent, for each row, is that row's part of the sum."""
        trained, logits, lengths, shares = outputs
        with torch.no_grad():
            parts = self._bound * shares * self._parts(logits, lengths, labels)
        return -(parts * trained).sum(1)

    def _parts(self, logits: Tensor, lengths: Tensor, labels: Tensor) -> Tensor:
        truths = one_hot(labels.long().flatten(), self._classes).to(logits.dtype)
        if self._stage == COUNT:
            return pad(truths, (0, self._classes))
        chances = pad(logits, (self._classes - logits.shape[1], 0)).softmax(1)
        errors = truths - chances
        if self._stage != TRAIN:
            return torch.cat([ERROR_SCALE * errors, VARIANCE_SCALE * chances * (1 - chances)], 1)
        # A row is scaled for the worst label that it could have had. Clipping by the label that
        # it has would weigh the rarer class down, and with it every risk.
        if self._classes == 2:
            errors, worst = errors[:, 1:], chances.amax(1)
        else:
            worst = (chances.square().sum(1) + 1 - 2 * chances.amin(1)).sqrt()
        return errors / (lengths * worst[:, None]).clamp(min=self._least_length)


def row_shares(patients: Patients, most_rows: int) -> NDArray[np.float32]:
    """Weigh the rows so that a patient, whose rows are averaged, counts as up to so many rows."""
    if patients.ids is None or most_rows == 1:
        return np.ones((len(patients), 1), np.float32)
    _, owners, rows = np.unique(patients.ids, return_inverse=True, return_counts=True)
    return np.asarray(np.minimum(rows[owners, None] / most_rows, 1), np.float32)


def _steepness(model: nn.Module, features: int) -> float:
    """Tell how much longer a logit's gradient is than in a linear model, on made-up rows.

    It grows as a network learns. Left in, it would have the rarer class clipped after all.
    """
    generator, was_training = torch.Generator().manual_seed(0), model.training
    rows = torch.randn(_MADE_UP_ROWS, features, generator=generator) * ROW_NORM / features**0.5
    trained, ratios = [each for each in model.parameters() if each.requires_grad], []
    for row, logits in zip(rows, model.eval()(rows), strict=True):
        odds = logits[0] if len(logits) == 1 else (logits[1] - logits[0]) / 2**0.5
        parts = torch.autograd.grad(odds, trained, retain_graph=True, materialize_grads=True)
        ratios.append(sum(float(part.square().sum()) for part in parts) / float(row @ row + 1))
    model.train(was_training)
    return float(np.sqrt(np.mean(ratios))) or 1.0

"""The loss on a site's held-out rows: exact, or clipped for each patient and noised."""

import copy
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from flower_secure.clients.dp.device import withheld_errors
from flower_secure.clients.dp.loss import RowLoss
from flower_secure.clients.dp.rows import Batch
from flower_secure.errors import Refusal
from flower_secure.privacy.accounting import GaussianEvent, calibrate_noise
from flower_secure.privacy.ledger import Ledger, Receipt
from flower_secure.privacy.noise import add_noise
from flower_secure.sums.messages import EVALUATE

_ROWS_AT_ONCE = 1024


class Scorer:
    """Works on its own copy of a model, so that no layer can carry these rows into an update."""

    def __init__(self, model: nn.Module, loss: RowLoss, device: torch.device) -> None:
        self._model, self._loss, self._device = copy.deepcopy(model).to(device).eval(), loss, device

    def mean_loss(self, rows: Batch) -> tuple[float, int]:
        """Return the exact mean over the rows as torch has it, and their number if any counts."""
        with withheld_errors("evaluation-failed"), torch.no_grad():
            outputs = self._model(rows.features[:2].to(self._device, copy=True)).cpu()
        self._loss.check_labels(outputs, rows.labels)
        with withheld_errors("evaluation-failed"):
            pieces = zip(*self._pieces(rows), strict=True)
            total = sum(float(self._losses(*piece).sum()) for piece in pieces)
            divisor = self._loss.divisor(outputs, rows.labels)
        return (total / divisor, len(rows.features)) if divisor else (0.0, 0)

    def noised_loss(
        self, rows: Batch, most_rows: int, bound: float, multiplier: float
    ) -> tuple[float, int]:
        """Return the mean of the patients' mean losses, each at most `bound`, and their number.

        Both come from one noised sum, to which a patient adds a vector no longer than 1.
        """
        rows = rows.select(torch.arange(len(rows)), most_rows)
        pieces = zip(*self._pieces(rows), strict=True)
        losses = torch.cat([self._losses_or_nan(*piece) for piece in pieces]).numpy()
        sizes = rows.sizes.numpy()
        with np.errstate(all="ignore"):
            means = np.bincount(np.repeat(np.arange(len(sizes)), sizes), losses, len(sizes)) / sizes
            shares = np.nan_to_num(means / bound, nan=1).clip(0, 1)
        lost, spared = add_noise(np.array([shares.sum(), (1 - shares).sum()]), multiplier)
        patients = max(1, round(lost + spared))
        # Left unclamped, so that the sites' weighted mean is that of their sums.
        return float(bound * lost / patients), patients

    def _pieces(self, rows: Batch) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        return torch.split(rows.features, _ROWS_AT_ONCE), torch.split(rows.labels, _ROWS_AT_ONCE)

    def _losses(self, features: Tensor, labels: Tensor) -> Tensor:
        with torch.no_grad():
            outputs = self._model(features.to(self._device, copy=True))
            return self._loss(outputs, labels.to(self._device)).double().cpu()

    def _losses_or_nan(self, features: Tensor, labels: Tensor) -> Tensor:
        """The weights could be chosen so that one patient's presence decides whether it raises."""
        try:
            return self._losses(features, labels)
        except Exception:
            if len(features) < 2:
                return torch.full((len(features),), math.nan, dtype=torch.float64)
            halves = zip(features.tensor_split(2), labels.tensor_split(2), strict=True)
            return torch.cat([self._losses_or_nan(*half) for half in halves])


def charge_evaluation(
    ledger: Ledger,
    run_id: int,
    epsilon: float,
    delta: float,
    rounds: int,
    has_ids: bool,
    reserve: Sequence[GaussianEvent],
) -> tuple[float, Receipt]:
    """Charge one of a run's evaluations, and return its noise multiplier.

    `reserve` is what the run's training has yet to spend, which evaluation must not use up.
    """
    event = GaussianEvent(calibrate_noise(epsilon, delta, 1.0, rounds))
    with ledger.transaction() as account:
        if len(account.events(run_id, EVALUATE)) >= rounds:
            detail = f"the run has had the {rounds} evaluations that evaluation_epsilon is for"
            raise Refusal("budget-spent", detail)
        receipt = account.charge(
            run_id,
            [event],
            unit="patient",
            mode="local",
            purpose=EVALUATE,
            has_ids=has_ids,
            reserve=reserve,
        )
    return event.noise_multiplier, receipt

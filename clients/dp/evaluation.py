"""The loss on a site's held-out rows: exact, or clipped for each patient and noised."""

import logging
import math
from collections.abc import Sequence
from operator import methodcaller

import numpy as np
import torch
from torch import Tensor, nn

from flower_secure.clients.dp.calling import call
from flower_secure.clients.dp.clipping import MOST_ROWS
from flower_secure.clients.dp.device import withheld_errors
from flower_secure.clients.dp.loss import RowLoss
from flower_secure.clients.dp.randomness import FullDropout
from flower_secure.clients.dp.rows import Batch, Rows
from flower_secure.clients.dp.trained import light_copy
from flower_secure.errors import Refusal
from flower_secure.privacy.accounting import GaussianEvent, calibrate_noise
from flower_secure.privacy.ledger import Ledger, Receipt
from flower_secure.privacy.noise import add_noise
from flower_secure.sums.messages import EVALUATE

_log = logging.getLogger("flwr.secure")


class Scorer:
    """Works on its own copy of a model, so that no layer can carry these rows into an update."""

    def __init__(
        self, model: nn.Module, loss: RowLoss, device: torch.device, rows_at_once: int = MOST_ROWS
    ) -> None:
        self._model, self._loss, self._device = light_copy(model).to(device).eval(), loss, device
        self._rows_at_once = rows_at_once

    def mean_loss(self, rows: Rows) -> tuple[float, int]:
        """Return the exact mean over the rows as torch has it, and their number if any counts."""
        rows, total, divisor = rows.apart(), 0.0, 0.0
        with withheld_errors("evaluation-failed"):
            outputs = self._outputs(rows.select(torch.arange(min(2, len(rows)))).load())
        self._loss.check_labels(outputs, rows.example().labels)
        with withheld_errors("evaluation-failed"):
            for piece in map(methodcaller("load"), rows.pieces(self._rows_at_once)):
                total += float(self._losses(piece).sum())
                divisor += self._loss.divisor(outputs, piece.labels)
        return (total / divisor, rows.count) if divisor else (0.0, 0)

    def noised_loss(
        self, rows: Rows, most_rows: int, bound: float, multiplier: float
    ) -> tuple[float, int]:
        """Return the mean of the patients' mean losses, each at most `bound`, and their number.

        Both come from one noised sum, to which a patient adds a vector no longer than 1.
        """
        rows = rows.select(torch.arange(len(rows)), most_rows)
        # One at a time: in company, even a patient's rounding could be made to depend on another.
        # Taking a patient passes over all the rows that they are among, so pieces come first.
        patients = (each for piece in rows.pieces(self._rows_at_once) for each in piece.pieces(1))
        with FullDropout():
            means = np.fromiter(map(self._mean_or_nan, patients), np.float64, len(rows))
        if np.isnan(means).any():
            _log.warning(
                "Some held-out patients count as loss_bound, since they cannot be read, or the "
                "model or the loss raises or gives NaN on them: run them outside Flower to see why."
            )
        with np.errstate(all="ignore"):
            shares = np.nan_to_num(means / bound, nan=1).clip(0, 1)
        lost, spared = add_noise(np.array([shares.sum(), (1 - shares).sum()]), multiplier)
        count = max(1, round(lost + spared))
        # Left unclamped, so that the sites' weighted mean is that of their sums.
        return float(bound * lost / count), count

    @torch.no_grad()
    def _outputs(self, batch: Batch) -> object:
        return call(self._model, batch.inputs_on(self._device, copy=True))

    @torch.no_grad()
    def _losses(self, batch: Batch) -> Tensor:
        outputs = self._outputs(batch)
        if batch.has_new_labels:
            self._loss.check_labels(outputs, batch.labels)
        return self._loss(outputs, batch.labels.to(self._device)).double().cpu()

    def _mean_or_nan(self, patient: Rows) -> float:
        """The weights could be chosen so that one patient's presence decides whether it raises."""
        try:
            return float(self._losses(patient.load()).mean())
        except Exception:
            return math.nan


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

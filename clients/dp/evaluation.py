"""The loss on a site's held-out rows: exact, or clipped for each patient and noised."""

import logging
import math
from contextlib import suppress
from operator import methodcaller

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from flower_secure.clients.dp.clipping import MOST_ROWS
from flower_secure.clients.dp.device import FullDropout, withheld_errors
from flower_secure.clients.dp.loss import RowLoss
from flower_secure.clients.dp.model import call, light_copy
from flower_secure.clients.dp.rows import Batch, Rows
from flower_secure.errors import Refusal
from flower_secure.sums.release import Floats, Sums

_log = logging.getLogger("flwr.secure")

# A loss is withheld once over this share of the patients, beyond the noise, is not in it whole.
_MOST_OUTSIDE, _DEVIATIONS = 0.05, 4.5
_ROUNDING = 1e-6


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
        self, sums: Sums, rows: Rows, most_rows: int, bound: float, alone: bool
    ) -> tuple[float, int]:
        """Return the mean of the patients' mean losses, and their number.

        A patient adds a vector no longer than 1 to one noised sum: their loss as a share of
        `bound` and the rest of 1, or else a mark that it is above the bound or cannot be had.
        `alone` gives each a pass of their own, where no other can sway their rounding.
        """

        def clipped_total(chosen: NDArray[np.intp]) -> Floats:
            # Taking a patient passes over all the rows that they are among, so pieces come first.
            pieces = rows.select(chosen, most_rows).pieces(self._rows_at_once)
            with FullDropout(), np.errstate(all="ignore"):
                means = [self._means(piece, alone) for piece in pieces]
                shares = np.concatenate([np.zeros(0), *means]) / bound
                inside = shares[(shares > -_ROUNDING) & (shares <= 1)].clip(0)
                above = (shares > 1).sum()
            if others := len(shares) - len(inside) - above:
                _log.warning("Held-out patients whose loss is negative or fails are left out.")
            return np.array([inside.sum(), (1 - inside).sum(), above, others], np.float64)

        lost, spared, above, others = sums.add(len(rows), clipped_total, 1.0)
        count = max(1, round(lost + spared + above))
        if max(above, others) - _DEVIATIONS * sums.paid[0].noise_multiplier > _MOST_OUTSIDE * count:
            raise Refusal(
                "loss-out-of-bounds",
                f"for many held-out patients the loss is not from 0 to loss_bound = {bound:g}, or "
                "cannot be computed, so their mean would be wrong: raise loss_bound, or run them "
                "outside Flower to see why",
            )
        # Left unclamped, so that the sites' weighted mean is that of their sums.
        return float(bound * (lost + above) / count), count

    @torch.no_grad()
    def _outputs(self, batch: Batch) -> object:
        return call(self._model, batch.inputs_on(self._device, copy=True))

    @torch.no_grad()
    def _losses(self, batch: Batch) -> Tensor:
        outputs = self._outputs(batch)
        self._loss.check_labels(outputs, batch.labels)
        return self._loss(outputs, batch.labels.to(self._device)).double().cpu()

    def _means(self, piece: Rows, alone: bool) -> Floats:
        """Give each patient's mean loss, or NaN: weights could be chosen so that it raises."""
        if len(piece) == 1 or not alone:
            with suppress(Exception):
                losses = self._losses(piece.load()).numpy()
                sizes = piece.sizes.numpy()
                return np.asarray(np.add.reduceat(losses, sizes.cumsum() - sizes) / sizes)
        if len(piece) == 1:
            return np.array([math.nan])
        return np.concatenate([self._means(patient, True) for patient in piece.pieces(1)])

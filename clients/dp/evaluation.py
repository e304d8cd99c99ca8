"""The loss and metrics on a site's held-out rows: exact, or clipped for each patient and noised."""

import logging
import math
from contextlib import suppress
from operator import methodcaller

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from flower_secure.clients.dp.check import made_up_rows, same_randomness
from flower_secure.clients.dp.clipping import MOST_ROWS
from flower_secure.clients.dp.device import FullDropout, withheld_errors
from flower_secure.clients.dp.loss import RowLoss
from flower_secure.clients.dp.metrics import PatientMetrics
from flower_secure.clients.dp.model import call, light_copy
from flower_secure.clients.dp.rows import Batch, Rows
from flower_secure.errors import Refusal
from flower_secure.sums.messages import Metrics
from flower_secure.sums.release import Floats, Sums

_log = logging.getLogger("flwr.secure")

# A loss is withheld once over this share of the patients, beyond the noise, is not in it whole.
_MOST_OUTSIDE, _DEVIATIONS = 0.05, 4.5
_ROUNDING = 1e-6
_NO_METRICS = PatientMetrics.of(())


class Scorer:
    """Works on its own copy of a model, so that no layer can carry these rows into an update."""

    def __init__(
        self,
        model: nn.Module,
        loss: RowLoss,
        device: torch.device,
        rows_at_once: int = MOST_ROWS,
        metrics: PatientMetrics = _NO_METRICS,
    ) -> None:
        self._model, self._loss, self._device = light_copy(model).to(device).eval(), loss, device
        self._rows_at_once, self._metrics = rows_at_once, metrics

    def check_metrics(self, rows: Rows) -> None:
        """Refuse metrics that do not suit the shapes, on a made-up row and before any charge."""
        if not self._metrics.width:
            return
        with same_randomness():
            made_up = made_up_rows(rows.example(), 1)
        try:
            self._metrics.part(self._loss.logits(self._outputs(made_up)).cpu(), made_up.labels)
        except Exception as error:
            detail = f"a metric fails on a made-up row: {type(error).__name__}: {error}"
            raise Refusal("unsafe-loss", detail) from error

    def exact(self, rows: Rows) -> tuple[float, int, Metrics]:
        """Return the loss as torch has it, the number of rows if any counts, and their metrics."""
        rows, total, divisor = rows.apart(), np.zeros(1 + self._metrics.width), 0.0
        with withheld_errors("evaluation-failed"):
            outputs = self._outputs(rows.select(torch.arange(min(2, len(rows)))).load())
        self._loss.check_labels(outputs, rows.example().labels)
        with withheld_errors("evaluation-failed"):
            for piece in map(methodcaller("load"), rows.pieces(self._rows_at_once)):
                total += self._scores(piece).sum(0)
                divisor += self._loss.divisor(outputs, piece.labels)
        if not divisor:
            return 0.0, 0, {}
        if np.isnan(total[1:]).any():
            raise Refusal("evaluation-failed", "for some rows a metric is not from 0 to 1")
        return float(total[0]) / divisor, rows.count, self._metrics.read(total[1:], rows.count, 0)

    def noised(
        self, sums: Sums, rows: Rows, most_rows: int, bound: float, alone: bool
    ) -> tuple[float, int, Metrics]:
        """Return the mean of the patients' mean losses, their number, and their metrics.

        All is one noised sum. A patient adds their loss as a share of `bound` and the rest of 1, or
        else a mark that it is above the bound, and then their part for the metrics. One for whom
        any of it cannot be had adds another mark, and nothing else.
        `alone` gives each a pass of their own, where no other can sway their rounding.
        """

        def clipped_total(chosen: NDArray[np.intp]) -> Floats:
            # Taking a patient passes over all the rows that they are among, so pieces come first.
            pieces = rows.select(chosen, most_rows).pieces(self._rows_at_once)
            with FullDropout(), np.errstate(all="ignore"):
                scores = np.vstack([self._failed(0), *(self._tried(x, alone) for x in pieces)])
                shares, parts = scores[:, 0] / bound, scores[:, 1:]
                counts = (shares > -_ROUNDING) & np.isfinite(parts).all(1)
                inside = shares[counts & (shares <= 1)].clip(0)
            if others := (~counts).sum():
                _log.warning("Held-out patients whose loss or metrics are unusable are left out.")
            of_loss = [inside.sum(), (1 - inside).sum(), counts.sum() - len(inside), others]
            return np.append(of_loss, parts[counts].sum(0))

        longest = math.sqrt(1 + self._metrics.squared_bound)
        (lost, spared, above, others), parts = np.split(
            sums.add(len(rows), clipped_total, longest), [4]
        )
        count, deviation = max(1, round(lost + spared + above)), sums.paid[0].noise_multiplier
        if max(above, others) - _DEVIATIONS * longest * deviation > _MOST_OUTSIDE * count:
            raise Refusal(
                "loss-out-of-bounds",
                f"for many held-out patients the loss is not from 0 to loss_bound = {bound:g}, a "
                "metric is not from 0 to 1, or either cannot be computed, so their mean would be "
                "wrong: raise loss_bound, or run them outside Flower to see why",
            )
        metrics = self._metrics.read(parts, count, longest * deviation)
        # Left unclamped, so that the sites' weighted mean is that of their sums.
        return float(bound * (lost + above) / count), count, metrics

    @torch.no_grad()
    def _outputs(self, batch: Batch) -> object:
        return call(self._model, batch.inputs_on(self._device, copy=True))

    @torch.no_grad()
    def _scores(self, batch: Batch) -> Floats:
        """Give a line for each patient: their mean loss, and their part for the metrics."""
        outputs, sizes = self._outputs(batch), batch.sizes.numpy()
        self._loss.check_labels(outputs, batch.labels)
        losses = self._loss(outputs, batch.labels.to(self._device)).double().cpu().numpy()
        means = np.add.reduceat(losses, sizes.cumsum() - sizes) / sizes
        if not self._metrics.width:
            return np.asarray(means[:, None])
        columns = self._loss.logits(outputs).cpu(), batch.labels
        parts = map(self._metrics.part, *(torch.split(each, sizes.tolist()) for each in columns))
        return np.column_stack([means, [*parts]])

    def _tried(self, piece: Rows, alone: bool) -> Floats:
        """Give each patient's scores, or NaN: weights could be chosen so that it raises."""
        if len(piece) == 1 or not alone:
            with suppress(Exception):
                return self._scores(piece.load())
        if len(piece) == 1:
            return self._failed(1)
        return np.vstack([self._tried(patient, True) for patient in piece.pieces(1)])

    def _failed(self, patients: int) -> Floats:
        return np.full((patients, 1 + self._metrics.width), math.nan)

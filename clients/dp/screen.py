"""Which of a site's units can be trained on, and what follows when some cannot.

Such a unit adds nothing, and the site's log says why: a refusal would show that it is there. But a
table with a column of NaN, or with labels 1 and 2 for a binary loss, would then give a wrong model
and no error. So a site without a ledger stops if a survey finds many such units. The survey does
not use the trained weights, so they cannot move a site to the edge of it. But any exact test has an
edge that one patient can tip, so a site with a ledger relies on the noised count of `BatchCounts`.
"""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from flower_secure.clients.dp.loss import RowLoss
from flower_secure.clients.dp.model import call
from flower_secure.clients.dp.rows import NOT_FINITE, UNREADABLE, Batch, Rows
from flower_secure.errors import Refusal

_log = logging.getLogger("flwr.secure")

# One in a hundred of a large table, and never fewer than a study would suppress as a small count.
_SURVEYED, _MANY = 1000, 10


@dataclass(repr=False)
class Screen:
    """Leaves out units, for one round.

    Attributes
    ----------
    output
        The model's output for a made-up row, which shows what labels the loss takes.
    made_up_model
        The model on the CPU, with random weights.
    table
        The rows to survey at the first sign of trouble, or None if the site must never stop.
    """

    loss: RowLoss
    output: Any
    made_up_model: nn.Module
    table: Rows | None = None
    _causes: set[str] = field(default_factory=set)

    def inspect(self) -> None:
        """Look at what of the table is in memory, so that a stop comes before any charge."""
        if self.table is not None:
            example = self.table.example()
            if not (example.is_finite() and self.loss.valid(self.output, example.labels)[0].all()):
                self._survey_values()

    def usable(self, rows: Rows) -> Batch:
        """Read the units whose values are finite and whose labels suit the loss."""
        batch, causes = self._sift(rows)
        for cause in causes:
            if self.warn(cause):
                self._survey_values()
        return batch

    def note_error(self) -> None:
        """Take note of a unit on which the model or the loss raised. Its text may hold data."""
        if not self.warn(
            "the model or the loss raises on them: run them outside Flower to see why"
        ):
            return
        errors = []
        for unit in self._surveyed(1):
            try:
                if len(batch := self._sift(unit)[0]):
                    with torch.no_grad():
                        self.loss(call(self.made_up_model, batch.features), batch.labels)
            except Exception as error:
                errors.append(error)
                if len(errors) == _MANY:
                    raise

    def warn(self, cause: str) -> bool:
        """Tell the site's log of a cause, unless it has been told. Return whether it is new."""
        if is_new := cause not in self._causes:
            self._causes.add(cause)
            _log.warning("Some of the site's patients add nothing to training, since %s.", cause)
        return is_new

    def _sift(self, rows: Rows) -> tuple[Batch, dict[str, int]]:
        """Also count the others, by cause."""
        read = rows.read()
        finite = read if read.is_finite() else read.keep(read.finite_rows())
        valid, allowed = self.loss.valid(self.output, finite.labels)
        batch = finite.keep(valid)
        if batch is rows:
            return batch, {}
        causes = {
            UNREADABLE: len(rows) - len(read),
            NOT_FINITE: len(read) - len(finite),
            f"their labels must be {allowed}": len(finite) - len(batch),
        }
        return batch, {cause: units for cause, units in causes.items() if units}

    def _survey_values(self) -> None:
        causes = Counter[str]()
        for piece in self._surveyed(_MANY):
            causes.update(self._sift(piece)[1])
            if causes.total() >= _MANY:
                cause = causes.most_common(1)[0][0]
                raise Refusal("bad-data", f"many patients cannot be trained on, since {cause}")

    def _surveyed(self, rows_at_once: int) -> Iterator[Rows]:
        if self.table is not None:
            # The same in each round, and spread out, since a table is often sorted by its labels.
            units = np.random.default_rng(0).permutation(len(self.table))[:_SURVEYED]
            yield from self.table.select(units, _MANY).pieces(rows_at_once)

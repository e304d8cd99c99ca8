"""A site's training under the noise that a plan calls for: charge, clip, add noise."""

import logging
import math
from collections.abc import Sequence

import numpy as np

from flower_secure.averaging.noise_grid import share_deviation
from flower_secure.averaging.run_account import RunAccount
from flower_secure.averaging.update import Update
from flower_secure.encoding.model import Tensor
from flower_secure.errors import Refusal
from flower_secure.privacy import noise
from flower_secure.privacy.terms import NoiseTerms
from flower_secure.sums.gate import Exact, Gate, Noised
from flower_secure.sums.handoff import Handoff
from flower_secure.sums.task import Result, Task

_log = logging.getLogger("flwr.secure")


def noised_update(gate: Gate, task: Task, account: RunAccount, min_sites: int) -> Noised[Update]:
    """Run the site's training, and add its share of the noise."""
    terms = account.terms
    _check_terms(terms)
    gate.require_noise(terms.mode, terms.unit, terms.colluders)
    offer = Handoff(gate, task, terms, account.charge)
    if terms.unit == "patient":
        changes = _patients_sum(offer, account)
    else:
        account.charge(None)
        changes = _clipped(_device_update(offer), terms)
    deviation = share_deviation(terms, min_sites)
    noised = []
    for change, start in zip(changes, task.model.values(), strict=True):
        values = np.zeros(start.size) if change is None else change
        if terms.mode == "distributed":
            # The sum's grid must be the only one that a share is rounded to.
            values = values + deviation * noise.gaussian(start.size)
        elif terms.mode == "local" and change is not None:
            values = noise.add_noise(values, deviation)
        noised.append(values)
    # The weight and the app's metrics describe the data, and have no noise.
    trained = tuple(change is not None for change in changes)
    return Noised(Update(1, account.settings, noised, trained=trained), account.receipt)


def _patients_sum(offer: Handoff, account: RunAccount) -> Sequence[Tensor | None]:
    """Take what `DPClient` clipped. The app's reply is not used."""
    try:
        try:
            offer.run()
        finally:
            # Charged in any case, since even how the training fails can depend on the data.
            account.charge(None)
        changes = _clipped_sum(offer)
    except Exception as error:
        raise offer.gate.failure(error) from None
    return offer.gate.release(Exact(changes, "changed-update")) if offer.changed_start else changes


def _device_update(offer: Handoff) -> Update:
    """With a ledger, a failure becomes an update of zero: the model could be chosen to cause it."""
    task = offer.task
    try:
        return Update.check(task, offer.run() or Result(1, task.model))
    except Exception:
        if offer.gate.rules.ledger is None:
            raise
        _log.exception("The site's training failed, so it sends noise alone.")
        return Update.check(task, Result(1, task.model))


def _check_terms(terms: NoiseTerms) -> None:
    if terms.mode == "local" and terms.unit == "patient":
        raise Refusal("unsafe-noise", "local noise for patients is DPClient's to add")
    if terms.unit == "site" and terms.sample_rate != 1:
        raise Refusal("unsafe-noise", "the coordinator knows its sample, which so hides nothing")


def _clipped_sum(offer: Handoff) -> Sequence[Tensor | None]:
    sums, starts = offer.clipped_sum, offer.task.model.values()
    if (
        sums is None
        or len(sums) != len(starts)
        or any(p is not None and np.size(p) != s.size for p, s in zip(sums, starts, strict=True))
    ):
        # The app may have stopped short of DPClient because of its rows.
        offer.gate.release(Exact(None, "refusal", ["noise-mismatch"]))
        detail = "the coordinator uses PatientNoise: train with a DPClient of the same noise mode"
        raise Refusal("noise-mismatch", detail)
    return [None if part is None else np.ravel(part) for part in sums]


def _clipped(update: Update, terms: NoiseTerms) -> Sequence[Tensor | None]:
    """Scale the whole update into the clipping norm. Counters and flags are not sent."""
    assert update.starts is not None
    changes = [
        change if start.dtype.kind == "f" else None
        for change, start in zip(update.changes(), update.starts, strict=True)
    ]
    norm = math.sqrt(sum(np.square(change).sum() for change in changes if change is not None))
    factor = min(1.0, terms.clipping_norm / (norm * (1 + 1e-9) or 1))
    return [None if change is None else change * factor for change in changes]

"""Runs a site's task, and takes through the gate what may go into the mean."""

import logging
from dataclasses import replace
from typing import Any

from flower_secure.averaging.noising import noised_device_update
from flower_secure.averaging.update import Update
from flower_secure.errors import Refusal
from flower_secure.privacy.terms import NoiseTerms
from flower_secure.sums.gate import Gate, Kind
from flower_secure.sums.handoff import Handoff, lined_up, same_tensors
from flower_secure.sums.messages import DP_SETTINGS, EVALUATE, TRAIN
from flower_secure.sums.names import record_of, shown
from flower_secure.sums.task import Result

_log = logging.getLogger("flwr.secure")

_KINDS: dict[str, Kind] = {TRAIN: "update", EVALUATE: "evaluation"}


def released_update(offer: Handoff) -> Update:
    """Return the site's update, evaluation or answer, or raise Refusal."""
    gate, purpose, terms = offer.gate, offer.task.purpose, offer.terms
    if terms is not None and terms.unit == "site":
        return noised_device_update(offer, terms).value
    if terms is not None:
        return _step_of_dp_client(offer, terms)
    if purpose == TRAIN and gate.rules.ledger is not None:
        return _trained_by_dp_client(offer)
    if purpose == EVALUATE and gate.rules.ledger is not None and gate.rules.evaluate == "noised":
        return _evaluated_by_dp_client(offer)
    return _exact(offer)


def _exact(offer: Handoff) -> Update:
    gate, task = offer.gate, offer.task
    kind = _KINDS.get(task.purpose, "answer")
    gate.require_allowed(kind)
    try:
        result = offer.run()
        update = _listed_metrics(
            gate, Update.check(task, _listed_arrays(gate, result or Result(0)))
        )
    except Exception as error:
        code = error.code if isinstance(error, Refusal) else "site-error"
        # Every round, these two come from a site that has nothing to evaluate on.
        if code not in ("nothing-to-add", "no-handler"):
            gate.let_out("refusal", [code])
        raise
    if gate.rules.ledger is not None:
        # These names would pass for a statement of the ledger's.
        kept = {name: value for name, value in update.metrics.items() if name not in DP_SETTINGS}
        update = replace(update, metrics=kept)
    gate.let_out(kind, sorted(map(shown, update.metrics)))
    return update


def _step_of_dp_client(offer: Handoff, terms: NoiseTerms) -> Update:
    """The app's reply is not used."""
    offer.gate.require_noise(terms.mode, terms.unit, terms.colluders)
    advice = "the coordinator uses PatientNoise: train with a DPClient of the same noise mode"
    update: Update = _run_dp_client(offer, Refusal("noise-mismatch", advice))[0]
    if offer.changed_start:
        offer.gate.let_out("changed-update")
    return update


def _trained_by_dp_client(offer: Handoff) -> Update:
    """The weight and the metrics are `DPClient`'s, whatever the app replied."""
    gate, task = offer.gate, offer.task
    result, replied = _run_dp_client(offer, _no_noise("update"))
    own = lined_up(result.tensors, list(task.model))
    changed = own is None or (replied is not None and not same_tensors(replied.tensors, own))
    if not (changed or offer.changed_start):
        return _checked(offer, replace(result, tensors=own or {}))
    gate.require_allowed("changed-update")
    tensors = (own or {}) if replied is None else replied.tensors
    update = _checked(offer, replace(result, tensors=tensors))
    gate.let_out("changed-update")
    return update


def _evaluated_by_dp_client(offer: Handoff) -> Update:
    result, _ = _run_dp_client(offer, _no_noise("evaluation"))
    if offer.changed_start:
        detail = "the app changed the model before DPClient.evaluate: give it the global model"
        raise offer.gate.failure(Refusal("evaluation-failed", detail))
    return _listed_metrics(offer.gate, _checked(offer, result))


def _run_dp_client(offer: Handoff, otherwise: Refusal) -> tuple[Any, Result | None]:
    """Give what `DPClient` released, and the app's reply. How another app fared may not show."""
    try:
        replied = offer.run()
    except Exception as error:
        if offer.has_dp_client or offer.gate.rules.ledger is None:
            raise offer.gate.failure(error) from None
        _log.exception("The site's app failed.")
    else:
        if offer.noised is not None:
            return offer.noised.value, replied
    # The app may have stopped short of DPClient because of its rows.
    offer.gate.let_out("refusal", [otherwise.code])
    raise otherwise


def _no_noise(what: str) -> Refusal:
    return Refusal("noise-required", f"this site has a ledger, and no DPClient noised the {what}")


def _checked(offer: Handoff, result: Result) -> Update:
    try:
        return Update.check(offer.task, result)
    except Refusal as refusal:
        raise offer.gate.failure(refusal) from None


def _listed_metrics(gate: Gate, update: Update) -> Update:
    if gate.rules.metrics is None:
        return update
    listed = {*gate.rules.metrics, *DP_SETTINGS}
    return replace(update, metrics={k: v for k, v in update.metrics.items() if shown(k) in listed})


def _listed_arrays(gate: Gate, result: Result) -> Result:
    """A policy's `metrics` name all that may enter a sum beside the model."""
    if (listed := gate.rules.metrics) is None:
        return result
    further = {name: each for name, each in result.further.items() if record_of(name) in listed}
    return replace(result, further=further)

"""Runs a site's task, and takes through the gate what may go into the mean."""

import logging
from dataclasses import replace

from flower_secure.averaging.noising import noised_update
from flower_secure.averaging.run_account import RunAccount, rounds_ahead
from flower_secure.averaging.update import Update
from flower_secure.errors import Refusal
from flower_secure.privacy.terms import NoiseTerms
from flower_secure.protocol.base import Memory
from flower_secure.protocol.messages import SumId
from flower_secure.sums.gate import Exact, Gate, Kind, Noised
from flower_secure.sums.handoff import Handoff, lined_up, same_tensors
from flower_secure.sums.messages import DP_SETTINGS, EVALUATE, TRAIN
from flower_secure.sums.names import record_of, shown
from flower_secure.sums.task import Result, Task

_log = logging.getLogger("flwr.secure")

_KINDS: dict[str, Kind] = {TRAIN: "update", EVALUATE: "evaluation"}


def released_update(
    gate: Gate,
    task: Task,
    terms: NoiseTerms | None,
    sum_id: SumId,
    min_sites: int,
    memory: Memory,
) -> Update:
    """Return the site's update, evaluation or answer, or raise Refusal."""
    rules = gate.rules
    if task.purpose == TRAIN and terms is not None:
        account = RunAccount(terms, sum_id, rules.ledger, memory, task.resumes)
        return gate.release(noised_update(gate, task, account, min_sites))
    if task.purpose == TRAIN and rules.ledger is not None:
        return _trained_by_dp_client(Handoff(gate, task))
    if task.purpose == EVALUATE and rules.evaluate == "noised":
        reserved = rounds_ahead(memory, sum_id.round)
        return _evaluated_by_dp_client(Handoff(gate, task, reserved=reserved))
    return _exact(Handoff(gate, task))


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
            gate.release(Exact(None, "refusal", [code]))
        raise
    if gate.rules.ledger is not None:
        # These names would pass for a statement of the ledger's.
        kept = {name: value for name, value in update.metrics.items() if name not in DP_SETTINGS}
        update = replace(update, metrics=kept)
    return gate.release(Exact(update, kind, sorted(map(shown, update.metrics))))


def _trained_by_dp_client(offer: Handoff) -> Update:
    """The weight and the metrics are `DPClient`'s, whatever the app replied."""
    gate, task = offer.gate, offer.task
    noised, replied = _run_dp_client(offer, "update")
    result = gate.release(noised)
    own = lined_up(result.tensors, list(task.model))
    changed = own is None or (replied is not None and not same_tensors(replied.tensors, own))
    if not (changed or offer.changed_start):
        return _checked(offer, replace(result, tensors=own or {}))
    gate.require_allowed("changed-update")
    tensors = (own or {}) if replied is None else replied.tensors
    update = _checked(offer, replace(result, tensors=tensors))
    return gate.release(Exact(update, "changed-update"))


def _evaluated_by_dp_client(offer: Handoff) -> Update:
    noised, _ = _run_dp_client(offer, "evaluation")
    if offer.changed_start:
        detail = "the app changed the model before DPClient.evaluate: give it the global model"
        raise offer.gate.failure(Refusal("evaluation-failed", detail))
    return _listed_metrics(offer.gate, _checked(offer, offer.gate.release(noised)))


def _run_dp_client(offer: Handoff, kind: Kind) -> tuple[Noised[Result], Result | None]:
    """Only DPClient's result or refusal may show, not how another app fared."""
    try:
        replied = offer.run()
    except Exception as error:
        if offer.has_dp_client:
            raise offer.gate.failure(error) from None
        _log.exception("The site's app failed.")
    else:
        if offer.noised is not None:
            return offer.noised, replied
    # The app may have stopped short of DPClient because of its rows.
    offer.gate.release(Exact(None, "refusal", ["noise-required"]))
    raise Refusal("noise-required", f"this site has a ledger, and no DPClient noised the {kind}")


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

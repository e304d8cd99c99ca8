"""Runs a site's task, and takes through the gate what may go into the mean, noised or exact."""

import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from flower_secure.averaging.update import Update
from flower_secure.errors import Refusal
from flower_secure.privacy.account import Events, RunAccount
from flower_secure.privacy.accounting import GaussianEvent, noise_schedule, spent_epsilon
from flower_secure.privacy.sum_noise import NoiseTerms
from flower_secure.protocol.base import Memory
from flower_secure.sums.bounded.rows import Dense
from flower_secure.sums.gate import Gate, Kind
from flower_secure.sums.handoff import Handoff, lined_up, same_tensors
from flower_secure.sums.messages import DP_SETTINGS, EVALUATE, TRAIN, record_of, shown
from flower_secure.sums.release import Floats, Noised, Price, Request, Sums, release
from flower_secure.sums.site import Result

_log = logging.getLogger("flwr.secure")

_KINDS: dict[str, Kind] = {TRAIN: "update", EVALUATE: "evaluation"}


def released_update(offer: Handoff) -> Update:
    """Return the site's update, evaluation or answer, or raise Refusal."""
    gate, purpose, terms = offer.gate, offer.task.purpose, offer.terms
    if terms is not None and terms.unit == "site":
        return noised_device_update(offer, terms).value
    if terms is not None:
        return _step_of_dp_client(offer, terms)
    if purpose == TRAIN and gate.rules.needs_noise:
        return _trained_by_dp_client(offer)
    if purpose == EVALUATE and gate.rules.ledger is not None and gate.rules.evaluate == "noised":
        return _evaluated_by_dp_client(offer)
    return _exact(offer)


def _exact(offer: Handoff) -> Update:
    gate, task = offer.gate, offer.task
    kind = _KINDS.get(task.purpose, "answer")
    gate.require_allowed(kind)
    try:
        result = offer.run() or Result(0)
        if task.purpose == EVALUATE:
            result = replace(result, metrics={**result.metrics, **offer.histogram})
        update = _listed_metrics(gate, Update.check(task, _listed_arrays(gate, result)))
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


def release_round(
    offer: Handoff,
    draw: Callable[[Sums], Floats],
    trained: Sequence[bool],
    has_ids: bool | None = None,
    weight: float = 1.0,
    also: Callable[[RunAccount, Events], None] = lambda run, planned: None,
) -> Noised[Update]:
    """Release the round's one noised sum, as an update.

    `draw` gives all the model's values in order, and for patients their counts after them. A site
    that scales those and their bound by a `weight` under 1 adds the same noise, and so pays less.
    `also` adds the caller's own entries and checks to the charge, and is given the rounds to come.
    """
    terms = offer.terms
    assert terms is not None
    _check_terms(terms)
    event, steps = GaussianEvent(terms.noise_multiplier / weight, terms.sample_rate), 0

    def price(run: RunAccount) -> Price:
        nonlocal steps
        plan, past = planned_rounds(terms, offer.gate.memory, weight), run.events(TRAIN)
        run.assume(TRAIN, plan[: run.unseen.rounds])
        steps = run.unseen.rounds + len(past) + 1
        # The noise follows the round's number, so a round that the site missed will not come.
        ahead = plan[max(steps, offer.round) :]
        also(run, [event, *ahead])
        if spent_epsilon([*run.training(), event], terms.delta) > terms.epsilon:
            detail = f"another round would pass the run's ε of {terms.epsilon}"
            raise Refusal("budget-spent", detail + unseen_advice(run))
        run.expect(ahead)
        return Price([event], reserve=() if past else ahead)

    def compute(sums: Sums) -> Update:
        ends = list(accumulate(tensor.size for tensor in offer.task.model.values()))
        *changes, counts = np.split(draw(sums), ends)
        if terms.mode == "local":
            changes = [
                change * is_trained for change, is_trained in zip(changes, trained, strict=True)
            ]
        epsilon = spent_epsilon(sums.spent, terms.delta)
        settings = (epsilon, terms.delta, event.noise_multiplier, terms.sample_rate, steps)
        metrics = dict(zip(DP_SETTINGS, settings, strict=True))
        return Update(1, {**metrics}, changes, trained=tuple(trained), counts=(*counts,) or (0, 0))

    request = Request(
        TRAIN, price, has_ids, terms.mode, terms.unit, terms.colluders, sites=offer.min_sites
    )
    return release(offer.gate, request, compute)


def unseen_advice(run: RunAccount) -> str:
    """Explain a spent budget of which the account has not seen all."""
    if not run.unseen.rounds:
        return ""
    return (
        f". This site has no record of {run.unseen.rounds} earlier rounds, so it counts them as "
        "spent: with a ledger that shows the run, it would count only its own"
    )


def noised_device_update(offer: Handoff, terms: NoiseTerms) -> Noised[Update]:
    """Run any app's training, and scale its whole update into the bound.

    Counters and flags are not sent. Nor are the weight and the metrics, which have no noise.
    """
    trained = [start.dtype.kind == "f" for start in offer.task.model.values()]

    def clipped_total(_: object) -> Floats:
        changes = _device_update(offer).changes()
        whole = np.concatenate(
            [change * is_sent for change, is_sent in zip(changes, trained, strict=True)]
        )
        return Dense(whole[None]).clipped_total(len(whole), np.zeros(1, int), terms.bound)

    return release_round(offer, lambda sums: sums.add(1, clipped_total, terms.bound), trained)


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


def planned_rounds(terms: NoiseTerms, memory: Memory, weight: float = 1.0) -> list[GaussianEvent]:
    """List each round's release. The site remembers, since each message may get a new process."""
    settings = terms.epsilon, terms.delta, terms.sample_rate, terms.rounds, 1, terms.schedule
    if (name := f"noise-planned/{settings}") not in memory:
        memory[name] = json.dumps(noise_schedule(*settings)).encode()
    return [GaussianEvent(each / weight, terms.sample_rate) for each in json.loads(memory[name])]

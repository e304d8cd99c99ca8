"""A site's training under the noise that a plan calls for: clip, charge, add noise."""

import json
import logging
import math
from collections.abc import Sequence
from dataclasses import astuple, replace

import numpy as np

from flower_secure.averaging.noise_grid import share_deviation
from flower_secure.averaging.update import Result, Task, Update
from flower_secure.encoding.model import Tensor
from flower_secure.errors import Refusal
from flower_secure.privacy import handoff, noise
from flower_secure.privacy.handoff import NoiseTerms
from flower_secure.protocol.base import Memory
from flower_secure.protocol.messages import SumId
from flower_secure.sums.messages import DP_SETTINGS
from flower_secure.sums.rules import SiteRules

_log = logging.getLogger("flwr.secure")

_EVENTS = "noise-events"


def train(
    task: Task,
    terms: NoiseTerms | None,
    sum_id: SumId,
    min_sites: int,
    rules: SiteRules,
    memory: Memory,
) -> Update:
    """Run the site's training, and return what may go into the sum."""
    if terms is None:
        return _without_terms(task, rules)
    _check_trust(terms, rules)
    # Charged first, since even how the training fails can depend on the data.
    spent = _charge(terms, sum_id, rules, memory)
    with handoff.offering(terms) as offer:
        if terms.unit == "patient":
            update = Update.check(task, task.run())
            changes = _clipped_sum(offer, update)
        else:
            update = _device_update(task, rules)
            changes = _clipped(update, terms)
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
    return replace(update, weight=1, tensors=noised, starts=None, metrics=spent, trained=trained)


def _without_terms(task: Task, rules: SiteRules) -> Update:
    """With a ledger, only DPClient's result or refusal may show, not how another app fared."""
    with handoff.offering(None) as offer:
        try:
            update = Update.check(task, task.run())
            if rules.ledger is None or offer.noised_locally:
                return update
        except Exception:
            if rules.ledger is None or offer.has_dp_client:
                raise
            _log.exception("The site's training failed.")
    raise Refusal("noise-required", "this site has a ledger, and the update has no noise")


def _device_update(task: Task, rules: SiteRules) -> Update:
    """With a ledger, a failure becomes an update of zero: the model could be chosen to cause it."""
    try:
        return Update.check(task, task.run())
    except Exception:
        if rules.ledger is None:
            raise
        _log.exception("The site's training failed, so it sends noise alone.")
        return Update.check(task, Result(1, task.model))


def _check_trust(terms: NoiseTerms, rules: SiteRules) -> None:
    if terms.mode == "distributed" and terms.colluders < rules.colluders:
        detail = f"the noise allows for {terms.colluders} colluders, not {rules.colluders}"
        raise Refusal("unsafe-noise", detail)
    if terms.mode == "local" and terms.unit == "patient":
        raise Refusal("unsafe-noise", "local noise for patients is DPClient's to add")
    if terms.unit == "site" and terms.sample_rate != 1:
        raise Refusal("unsafe-noise", "the coordinator knows its sample, which so hides nothing")
    if rules.ledger is not None and terms.unit != rules.unit:
        # One patient can move a clipped update by twice the norm that ε per site allows for.
        detail = f"the noise is per {terms.unit}, but the node config's dp-unit is {rules.unit!r}"
        raise Refusal("ledger-unit", detail)
    if terms.mode == "central" and rules.ledger is not None and not rules.trusts_coordinator:
        raise Refusal("unsafe-noise", "central noise needs dp-trust-coordinator in the node config")


def _clipped_sum(offer: handoff.Handoff, update: Update) -> Sequence[Tensor | None]:
    sums = offer.clipped_sum
    if sums is None or len(sums) != len(update.tensors):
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


def _charge(
    terms: NoiseTerms, sum_id: SumId, rules: SiteRules, memory: Memory
) -> dict[str, float | list[float]]:
    """Add this round to the run's account and to the ledger, and return the DP settings."""
    # The accountant loads SciPy, which a run without noise does not need.
    from flower_secure.privacy.accounting import GaussianEvent, spent_epsilon
    from flower_secure.privacy.schedule import noise_schedule

    event = GaussianEvent(terms.noise_multiplier, terms.sample_rate)
    remembered = [GaussianEvent(*past) for past in json.loads(memory.get(_EVENTS, b"[]"))]
    # The ledger, unlike the memory, outlasts a restart.
    events = [*(remembered if rules.ledger is None else rules.ledger.events(sum_id.run)), event]
    epsilon = spent_epsilon(events, terms.delta)
    if epsilon > terms.epsilon:
        raise Refusal("budget-spent", f"another round would pass the run's ε of {terms.epsilon}")
    if rules.ledger is not None:
        ahead = []
        if len(events) == 1:
            rate = terms.sample_rate
            plan = noise_schedule(terms.epsilon, terms.delta, rate, terms.rounds, 1, terms.schedule)
            ahead = [GaussianEvent(multiplier, rate) for multiplier in plan[sum_id.round :]]
        rules.ledger.charge(sum_id.run, [event], unit=terms.unit, mode=terms.mode, ahead=ahead)
    memory[_EVENTS] = json.dumps([astuple(past) for past in events]).encode()
    settings = (
        epsilon,
        terms.delta,
        terms.noise_multiplier,
        terms.sample_rate,
        sum(past.steps for past in events),
    )
    return dict(zip(DP_SETTINGS, settings, strict=True))

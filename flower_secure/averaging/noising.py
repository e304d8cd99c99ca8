"""A round of training whose noise the plan sets: `PatientNoise` or `SiteNoise`."""

import json
import logging
from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np

from flower_secure.averaging.update import Update
from flower_secure.errors import Refusal
from flower_secure.privacy.account import Events, RunAccount
from flower_secure.privacy.accounting import GaussianEvent, spent_epsilon
from flower_secure.privacy.schedule import noise_schedule
from flower_secure.privacy.terms import NoiseTerms
from flower_secure.protocol.base import Memory
from flower_secure.sums.bounded.rows import Dense
from flower_secure.sums.handoff import Handoff
from flower_secure.sums.messages import DP_SETTINGS, TRAIN
from flower_secure.sums.release import Floats, Noised, Price, Request, Sums, release
from flower_secure.sums.task import Result

_log = logging.getLogger("flwr.secure")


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

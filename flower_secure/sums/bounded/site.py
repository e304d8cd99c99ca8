"""A site's part in a bounded sum: check the asks, and answer them exactly or with noise."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from flower_secure.errors import Refusal, WireError
from flower_secure.privacy.account import Account, RunAccount
from flower_secure.privacy.accounting import GaussianEvent
from flower_secure.protocol import wire
from flower_secure.protocol.messages import Plan, SumId, site_limit
from flower_secure.sums import relay
from flower_secure.sums.bounded.inquiry import Ask, Inquiry, Respondent, Shape
from flower_secure.sums.bounded.layout import BoundedLayout, lengths_of, step_size
from flower_secure.sums.bounded.rows import Floats
from flower_secure.sums.bounded.wide_values import write_wide
from flower_secure.sums.gate import Gate
from flower_secure.sums.handoff import Handoff
from flower_secure.sums.messages import (
    NO_DP_SETTINGS,
    QUERY,
    Contribute,
    Contribution,
    HandedOver,
    HandOver,
)
from flower_secure.sums.release import Price, Request, Sums, release
from flower_secure.sums.site import Work

# The lowest lot, the highest lot and the share of each ask that was answered.
_Spends = list[tuple[float, float, float]]
_ROUNDING = 1e-9

Words = NDArray[np.int64]


@dataclass(frozen=True)
class ExecutionAccount:
    """Holds the asks of one sum to their execution's budget and to the site's approval."""

    gate: Gate
    inquiry: Inquiry
    execution: int
    asks: Sequence[Ask]
    shapes: Sequence[Shape]

    def __post_init__(self) -> None:
        if len(set(map(_step, self.asks))) < len(self.asks):
            raise Refusal("repeated", "one step is asked for twice in a sum")

    @property
    def name(self) -> str:
        """The key under which the account keeps it."""
        return f"inquiry/{self.inquiry.digest.hex()}/{self.execution}"

    def admit(self, account: Account) -> None:
        """Refuse a second execution of an approved inquiry."""
        ledger = self.gate.rules.ledger
        if ledger is not None and ledger.allowance is not None:
            ledger.allowance.hold_to(account, self.execution, begins=bool(self.asks))

    def price(self, run: RunAccount) -> Price:
        """Take the noised asks' shares of the budget, each once."""
        account, steps_key = run.account, f"{self.name}/steps"
        past: _Spends = json.loads(account.recall(self.name) or b"[]")
        spends = past + [(*shape.among, shape.share) for shape in self.shapes]
        if (after := _most_for_a_patient(spends)) > 1 + _ROUNDING:
            raise Refusal("budget-spent", "the asks would pass the ε that was planned for them all")
        answered: list[str] = json.loads(account.recall(steps_key) or b"[]")
        if {*answered} & {*map(_step, self.asks)}:
            raise Refusal("repeated", "this step was answered before, in another sum")
        account.keep(self.name, json.dumps(spends).encode())
        account.keep(steps_key, json.dumps([*answered, *map(_step, self.asks)]).encode())
        return Price(
            sums=[event for shape in self.shapes for event in self._events(shape.share, least=0)],
            cost=self._events(after - _most_for_a_patient(past)),
            reserve=self._events(1 - after),
        )

    def note_exact(self, sites: bytes, bits: int) -> None:
        """Take an exact inquiry's steps in order and with the same sites, each once or alike.

        Each other grid would show more of the sites' roundings, and other sites their difference.
        """
        with self.gate.account() as run:
            self.admit(run.account)
            answered = json.loads(run.account.recall(self.name) or b"{}")
            reached = json.loads(run.account.recall(f"{self.name}/reached") or b"{}")
            new = {(ask.analysis, ask.step) for ask in self.asks if _step(ask) not in answered}
            for ask in self.asks:
                asked = hashlib.sha256(bytes([bits]) + ask.parameters.tobytes()).hexdigest()
                cohort = hashlib.sha256(sites).hexdigest()
                known = answered.setdefault(_step(ask), asked), answered.setdefault("sites", cohort)
                if known != (asked, cohort):
                    detail = "it has answered with other parameters, sites or bits before"
                    raise Refusal("not-approved", detail)
            is_due = (step > reached[name] if name in reached else step == 0 for name, step in new)
            if not all(is_due) or len(dict(new)) < len(new):
                raise Refusal("not-approved", "an analysis's steps must come in order, one a sum")
            run.account.keep(self.name, json.dumps(answered).encode())
            run.account.keep(f"{self.name}/reached", json.dumps(reached | dict(new)).encode())

    def _events(self, share: float, least: float = _ROUNDING**1.5) -> list[GaussianEvent]:
        multiplier = self.inquiry.protection.multiplier
        return [GaussianEvent(multiplier / share**0.5)] if share > least else []


def _step(ask: Ask) -> str:
    return repr((ask.analysis, ask.step, ask.part))


def _most_for_a_patient(spends: _Spends) -> float:
    lots = {low for low, _, _ in spends}
    shares = (sum(share for low, high, share in spends if low <= lot < high) for lot in lots)
    return max(shares, default=0.0)


class BoundedWork(Work[BoundedLayout]):
    """Answers the asks of an inquiry that the site's own code has chosen to take part in."""

    layout_type = BoundedLayout

    def contribute(self, request: Contribute) -> Contribution:
        """Add the site's totals, and those of its light sites."""
        plan, member, layout = request.plan, self.member, self.layout
        if (layout.bits, layout.sites) != (plan.bits, len(plan.cohort)):
            raise WireError("the layout is not that of its plan")
        label = self._check_task(plan.sum_id)
        member.admit(plan)
        respondent = self._respondent(plan.sum_id, plan)
        if request.parcels and not respondent.inquiry.protection.is_local:
            raise Refusal("unsafe-noise", "a relay works under local noise only")
        (words, wide), settings = self._answer(respondent, plan), _settings(respondent)
        if not layout.asks:
            return Contribution(share=None, dp_settings=settings)
        read = partial(_read_words, plan.length, plan.limit)
        relayed, _ = relay.unwrap(member, request, label, read)
        for others in relayed.values():
            words = _fitted(words + others, plan.limit)
        values = member.blank(plan)
        values[:] = words
        share = member.protect(plan, request.brief, values, wide)
        return Contribution(share=share, dp_settings=settings, relayed=tuple(relayed))

    def hand_over(self, request: HandOver) -> HandedOver:
        """Seal the site's noised totals to its relay."""
        if not 2 <= self.layout.sites < 1 << max(0, min(self.layout.bits, 61) - 1):
            raise WireError("the layout's bits do not fit its sites")
        label = self._check_task(request.sum_id)
        respondent = self._respondent(request.sum_id, None)
        words, _ = self._answer(respondent, None)
        parcel = relay.wrap(self.member, self.gate.rules, request.relay, label, words.tobytes())
        return HandedOver(parcel=parcel, dp_settings=_settings(respondent))

    def _check_task(self, sum_id: SumId) -> bytes:
        if {sum_id.purpose, self.task.purpose} != {QUERY}:
            raise WireError("a bounded sum must come as a query")
        return self.label(sum_id, self.layout, self.layout.instructions)

    def _respondent(self, sum_id: SumId, plan: Plan | None) -> Respondent:
        """Call the site's code for its rows, and hold its inquiry to the site's rules."""
        self.member.claims.once_a_round("work", sum_id)
        gate, offer = self.gate, Handoff(self.gate, self.task)
        try:
            offer.run()
        except Exception as error:
            raise gate.failure(error) from None
        respondent: Respondent | None = offer.respondent
        if respondent is None:
            raise Refusal("no-handler", "the app's query function answers no analysis")
        inquiry, protection = respondent.inquiry, respondent.inquiry.protection
        if inquiry.digest != self.layout.inquiry:
            raise Refusal("wrong-inquiry", "the sum is for other settings than this site has")
        if self.layout.execution.resumable and gate.rules.ledger is None:
            # Repeats would average this site's share of noise away, at no charge to the others.
            raise Refusal("no-ledger", "a sum that may be repeated needs a ledger at every site")
        if gate.rules.metrics is not None and inquiry.name not in gate.rules.metrics:
            raise Refusal("not-allowed", f"the policy's metrics do not list {inquiry.name!r}")
        if protection.epsilon is None:
            gate.require_allowed("analysis", [inquiry.name])
            gate.require_patients(respondent.has_ids)
        else:
            gate.require_noise(protection.noise, "patient", protection.colluders)
            # Before the grid is worked out from it.
            if protection.noise == "distributed" and protection.colluders >= self.layout.sites:
                raise Refusal("unsafe-noise", "the plan leaves no honest site to add noise")
        # Only a ledger's cap keeps the coordinator from asking for noise that hides nothing.
        if not protection.is_local or gate.rules.ledger is None:
            self.require_everyone(plan)
        return respondent

    def _answer(self, respondent: Respondent, plan: Plan | None) -> tuple[Words, list[int]]:
        inquiry, layout, gate = respondent.inquiry, self.layout, self.gate
        place, protection = _place_in(plan, self.member.site), inquiry.protection
        asks = [replace(each.read(), place=place) for each in layout.asks]
        shapes = [inquiry.shape(ask) for ask in asks]
        if plan is not None and (plan.length, plan.wide) != lengths_of(shapes):
            raise WireError("the plan's length is not that of its asks")
        if protection.epsilon is not None and any(shape.is_wide for shape in shapes):
            raise Refusal("wrong-shape", "a wide sum has no noise")
        deviations = [protection.site_deviation(shape, layout.sites) for shape in shapes]
        steps = [step_size(*pair, layout) for pair in zip(shapes, deviations, strict=True)]
        account = ExecutionAccount(gate, inquiry, layout.execution.number, asks, shapes)

        def written(total: Callable[[Ask, Shape], Floats]) -> tuple[Words, list[int]]:
            try:
                parts, wide = [np.zeros(0)], []
                for ask, shape, step in zip(asks, shapes, steps, strict=True):
                    if shape.is_wide:
                        wide += write_wide(total(ask, shape))
                    else:
                        parts.append(np.rint(total(ask, shape) / step))
                return _fitted(np.concatenate(parts), site_limit(layout.bits, layout.sites)), wide
            except Exception as error:
                raise gate.failure(error) from None

        if protection.epsilon is None:
            # Before the rows are used: whether a total fits is an answer too.
            account.note_exact(_cohort_of(plan), layout.bits)
            if asks:
                gate.let_out("analysis", [inquiry.name, *respondent.about])
            return written(respondent.total)

        def compute(sums: Sums) -> bytes:
            def total(ask: Ask, shape: Shape) -> Floats:
                return sums.add(0, lambda _: respondent.total(ask, shape), shape.bound)

            return written(total)[0].tobytes()

        request = Request(
            inquiry.name,
            account.price,
            respondent.has_ids,
            protection.noise,
            colluders=protection.colluders,
            sites=layout.sites,
            occasion=self._occasion(account, plan),
            admit=account.admit,
        )
        return np.frombuffer(release(gate, request, compute).value, np.int64), []

    def _occasion(self, account: ExecutionAccount, plan: Plan | None) -> str | None:
        """Name the asks and the whole cohort, in a way that outlasts the run."""
        if not (self.layout.asks and self.layout.execution.resumable and self.has_everyone(plan)):
            return None
        # Ledgers hold these names, so they do not follow the wire's version.
        asked = wire.encode(self.layout.model_copy(update={"instructions": b""}), version=2)
        return f"{account.name}/{hashlib.sha256(asked + _cohort_of(plan)).hexdigest()}"


def _place_in(plan: Plan | None, site: int) -> tuple[int, int]:
    """Go by names if there are any, which outlast a node's restart. A light site has no place."""
    if plan is None:
        return 0, 0
    names = plan.names
    return sorted(plan.cohort, key=lambda each: (names.get(each, ""), each)).index(site), len(
        plan.cohort
    )


def _cohort_of(plan: Plan | None) -> bytes:
    sites = () if plan is None else plan.names.values() or map(str, plan.cohort)
    return repr(sorted(sites)).encode()


def _fitted(steps: Floats | Words, limit: int) -> Words:
    if not np.isfinite(steps).all():
        raise Refusal("not-finite", "a total is NaN or infinite")
    # The margin is for a limit that float64 cannot hold exactly.
    if not (np.abs(steps) <= limit * (1 - 2.0**-40)).all():
        raise Refusal("too-large", "a total is beyond the sum's public scale")
    return steps.astype(np.int64)


def _read_words(length: int, limit: int, content: bytes) -> Words:
    if len(content) != 8 * length:
        raise WireError("it does not have the plan's length")
    words = np.frombuffer(content, np.int64)
    _fitted(words.astype(np.float64), limit)
    return words


def _settings(respondent: Respondent) -> tuple[float | None, ...]:
    protection = respondent.inquiry.protection
    if protection.epsilon is None:
        return NO_DP_SETTINGS
    return protection.epsilon, protection.delta, protection.multiplier, None, None

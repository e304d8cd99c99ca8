"""What a run of `DPClient` may spend, the noise that keeps it to that, and each release's price."""

import hashlib
import json
import logging
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from pydantic import TypeAdapter

from flower_secure.averaging.releasing import unseen_advice
from flower_secure.clients.head import PersonalHead
from flower_secure.encoding.model import Model
from flower_secure.errors import FileError, Refusal, SettingError
from flower_secure.privacy.account import Events, RunAccount
from flower_secure.privacy.accounting import (
    SCHEDULES,
    GaussianEvent,
    calibrate_noise,
    calibrate_scale,
    noise_schedule,
    spent_epsilon,
)
from flower_secure.setting_checks import (
    require_choice,
    require_count,
    require_delta,
    require_positive,
    require_rate,
)
from flower_secure.sums.gate import Gate
from flower_secure.sums.messages import EVALUATE, TRAIN
from flower_secure.sums.release import Price

_log = logging.getLogger("flwr.secure")

# The count gets this many times the noise that would use up the budget. Training then needs
# about 2% more noise.
_COUNT_NOISE_FACTOR = 5.0
# Evaluation gets the noise of this share of ε. Training then needs about 10% more.
_EVALUATION_SHARE = 0.4
# After a restart, the remaining rounds make room for a second count by up to this much more noise.
_MOST_MAKING_ROOM = 2.0

UNKNOWN_EPSILON = 1e9
"""Stands for no guarantee, since a metric must be finite."""

_Steps = Counter[tuple[float, float]]


@dataclass(frozen=True)
class Spending:
    """A run's calibrated noise, and how far the run has come. A ledger stores it as JSON.

    Attributes
    ----------
    noise_multipliers
        The noise of a training step in each round, in clipping norms.
    count_noise
        The standard deviation of the noise in `size`, or 0 if it is a public size.
    size
        The public stand-in for the number of units.
    rounds
        The rounds that are spent.
    """

    noise_multipliers: list[float]
    count_noise: float
    size: int
    rounds: int


@dataclass(frozen=True)
class BudgetSettings:
    """The settings that training's ε depends on. They are fixed for a run."""

    epsilon: float
    delta: float
    rounds: int
    steps_per_round: int
    sample_rate: float
    public_size: int | None
    schedule: str
    batch_size: int | None = None

    def __post_init__(self) -> None:
        require_positive("epsilon", self.epsilon)
        require_delta(self.delta)
        require_count("rounds", self.rounds)
        require_count("steps_per_round", self.steps_per_round)
        require_rate("sample_rate", self.sample_rate)
        for name in ("public_size", "batch_size"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        require_choice("schedule", self.schedule, SCHEDULES)

    def require_round(self, *names: str) -> None:
        """Refuse a setting that leaves the site and looks computed from its number of rows."""
        for name in names:
            if (value := getattr(self, name)) is not None and not is_round(value):
                allowed = (
                    "a constant of at most two significant digits, or a power of two, since it "
                    "leaves the site and could show the site's size"
                )
                hint = ". For a batch of so many patients, give batch_size"
                raise SettingError(name, value, allowed + hint * (name == "sample_rate"))

    @property
    def stated_size(self) -> int | None:
        """The public size, unless it is so precise that it may be a count of the rows."""
        return int(self.public_size) if self.public_size and is_round(self.public_size) else None

    def count(self) -> list[GaussianEvent]:
        """List the release of the site's size, if one is needed."""
        if self.stated_size is not None:
            return []
        return [
            GaussianEvent(_COUNT_NOISE_FACTOR * calibrate_noise(self.epsilon, self.delta, 1, 1))
        ]

    def rate(self, size: int) -> float:
        """Return the sampling rate at a site of this public or noised size."""
        if self.batch_size is None:
            return float(self.sample_rate)
        return min(1.0, _two_digits(self.batch_size / size))

    def calibrate(self, size: int, beside: Events = ()) -> Spending:
        """Find the noise with which the count, all rounds and `beside` spend ε."""
        count, steps = self.count(), int(self.steps_per_round)
        multipliers = noise_schedule(
            *(self.epsilon, self.delta, self.rate(size), int(self.rounds), steps, self.schedule),
            beside=[*count, *beside],
        )
        return Spending(list(multipliers), count[0].noise_multiplier if count else 0.0, size, 0)

    def events(self, spending: Spending) -> list[GaussianEvent]:
        """List each round's release."""
        rate, steps = self.rate(spending.size), int(self.steps_per_round)
        return [GaussianEvent(noise, rate, steps) for noise in spending.noise_multipliers]


@dataclass(frozen=True)
class Budget:
    """Prices what one `DPClient` releases in a run.

    Attributes
    ----------
    evaluates
        Whether the client gives noised evaluations.
    evaluation_epsilon
        Their own budget, or None if they are paid for out of the plan's ε.
    evaluations
        How many of them the run may have.
    """

    plan: BudgetSettings
    gate: Gate
    flower_run: int
    evaluates: bool
    evaluation_epsilon: float | None
    evaluations: int

    def begun(self) -> Spending | None:
        """Give the run's spending under local noise, if it has had a round."""
        with self.gate.account() as run:
            return self._recall(run)

    @property
    def count_occasion(self) -> str:
        """Names the run's noised size, so that a refused first round does not count again."""
        return f"size/{self.flower_run}/{hashlib.sha256(repr(self.plan).encode()).hexdigest()}"

    def count_price(self, run: RunAccount) -> Price:
        """Price the noised size, if training can follow it."""
        self._require_round(run, run.unseen.rounds)
        # The size is not known yet, and any size's rounds cost about the same.
        rounds = self.plan.events(self.plan.calibrate(1, self._evaluations_within(run)))
        return Price(self.plan.count(), reserve=rounds[run.unseen.rounds :])

    def round_price(self, run: RunAccount, size: int) -> tuple[Price, Spending]:
        """Price the next round under local noise, and note it as spent."""
        before = self._recall(run)
        spending = before or self._begin(run, size)
        self._require_round(run, spending.rounds)
        this, *ahead = self.plan.events(spending)[spending.rounds :]
        spending = replace(spending, rounds=spending.rounds + 1)
        kept = {"plan": self._settings, "spending": asdict(spending), "part": self._part}
        run.account.keep_progress(run.run, json.dumps(kept))
        run.expect(ahead)
        return Price([this], reserve=() if before else ahead), spending

    def shared_weight(self, planned: Events) -> float:
        """Return what to scale the site's sums by, so that these rounds leave room to evaluate."""
        if self.evaluation_epsilon is not None or not self.evaluates:
            return 1.0
        plan = self.plan
        return min(
            1, 1 / calibrate_scale(plan.epsilon, plan.delta, (*planned,), (*self._evaluations(),))
        )

    def check_shared_round(self, run: RunAccount, planned: Events) -> None:
        """Hold the rounds that the strategy plans, and the evaluations so far, to the plan's ε."""
        self._assume_evaluations(run)
        if evaluations := self._evaluations_within(run):
            self._require_within([*run.training(), *evaluations, *planned])

    def evaluation_price(self, run: RunAccount) -> Price:
        """Price one evaluation, which must leave training what it still needs."""
        self._assume_evaluations(run)
        done = len(run.events(EVALUATE)) + run.unseen.evaluations
        if done >= self.evaluations:
            detail = f"the run has had its {self.evaluations} evaluations"
            raise Refusal("budget-spent", detail + unseen_advice(run))
        if self.evaluation_epsilon is None:
            self._require_within([*run.training(), *run.ahead(), *self._evaluations()])
        return Price(self._evaluations(1), reserve=run.ahead())

    def _begin(self, run: RunAccount, size: int) -> Spending:
        plan, evaluations, unseen = self.plan, self._evaluations_within(run), run.unseen.rounds
        spending = replace(plan.calibrate(size, evaluations), rounds=unseen)
        rounds = plan.events(spending)
        self._assume_evaluations(run)
        if not (unseen or run.unseen.epsilon) or unseen >= plan.rounds:
            return spending
        run.assume(TRAIN, [*plan.count(), *rounds[:unseen]] if unseen else [])
        beside, rest = (*run.training(), *evaluations), tuple(rounds[unseen:])

        def fits(scale: float) -> bool:
            scaled = (replace(e, noise_multiplier=scale * e.noise_multiplier) for e in rest)
            return spent_epsilon([*beside, *scaled], plan.delta) <= plan.epsilon

        if fits(1):
            return spending
        if not fits(_MOST_MAKING_ROOM):
            raise Refusal("budget-spent", f"ε = {plan.epsilon} is used up{unseen_advice(run)}")
        scale = calibrate_scale(plan.epsilon, plan.delta, rest, beside)
        return replace(spending, noise_multipliers=[scale * x for x in spending.noise_multipliers])

    def _recall(self, run: RunAccount) -> Spending | None:
        if not (kept := json.loads(run.account.progress(run.run, _as_one) or "{}")):
            return None
        changed = [name for name, x in self._settings.items() if kept["plan"].get(name, 0) != x]
        if not changed:
            return Spending(**kept["spending"])
        if self.gate.is_resumed and kept.get("part") != self._part:
            return None
        detail = f"{', '.join(changed)} changed during the run: keep the first round's settings"
        raise Refusal("budget-changed", detail)

    def _require_round(self, run: RunAccount, spent: int) -> None:
        if spent >= (plan := self.plan).rounds:
            raise Refusal(
                "budget-spent",
                f"all {plan.rounds} rounds that ε = {plan.epsilon} was planned for are used: "
                f"give DPClient the number of rounds that the run will have{unseen_advice(run)}",
            )

    def _require_within(self, events: Events) -> None:
        if spent_epsilon(events, self.plan.delta) > self.plan.epsilon:
            raise Refusal(
                "budget-spent",
                f"training and evaluation together would pass ε = {self.plan.epsilon}: give "
                "held_out to the DPClient that trains too, and its number of rounds. Or give "
                "evaluation_epsilon, a budget of its own",
            )

    def _evaluations(self, count: int | None = None) -> list[GaussianEvent]:
        """List so many evaluations, by default all."""
        plan = self.plan
        epsilon = self.evaluation_epsilon or _EVALUATION_SHARE * plan.epsilon
        noise = calibrate_noise(epsilon, plan.delta, 1.0, int(self.evaluations))
        return [GaussianEvent(noise, steps=int(self.evaluations) if count is None else count)]

    def _evaluations_within(self, run: RunAccount) -> list[GaussianEvent]:
        is_within = self.evaluation_epsilon is None and (self.evaluates or run.events(EVALUATE))
        return self._evaluations() if is_within else []

    def _assume_evaluations(self, run: RunAccount) -> None:
        if (unseen := run.unseen.evaluations) and (self.evaluates or self.evaluation_epsilon):
            run.assume(EVALUATE, self._evaluations(min(unseen, int(self.evaluations))))

    @property
    def _part(self) -> dict[str, int]:
        return {"run": self.flower_run}

    @property
    def _settings(self) -> dict[str, Any]:
        settings = asdict(self.plan).items()
        return {name: x if isinstance(x, str) else float(x or 0) for name, x in settings}


def is_round(value: float) -> bool:
    """Tell whether a number has at most two significant digits, or is a power of two."""
    return math.isclose(value, _two_digits(value), rel_tol=1e-7) or math.log2(value).is_integer()


def _two_digits(value: float) -> float:
    return float(f"{value:.1e}")


def _as_one(stored: list[str]) -> str:
    """Add up the rounds of a run that went on under another spelling of the data set's name."""
    parts = [json.loads(progress) for progress in stored]
    parts[0]["spending"]["rounds"] = sum(part["spending"]["rounds"] for part in parts)
    return json.dumps(parts[0])


@dataclass(frozen=True)
class _HeadSpend:
    """All rounds that were charged while a head was kept, and the unit that they protect."""

    unit: Literal["row", "patient"]
    events: tuple[GaussianEvent, ...] = ()


_HEAD_JSON = TypeAdapter(_HeadSpend)


class HeadAccount:
    """The privacy spent on a personal head, which every later update steered by it reveals."""

    def __init__(self, head: PersonalHead, by_patient: bool) -> None:
        self._head = head
        fresh = _HeadSpend("patient" if by_patient else "row")
        self._spend: _HeadSpend | None = None
        if (text := head.spend()) is not None:
            try:
                kept = _HEAD_JSON.validate_json(text) if text else fresh
            except ValueError:
                raise FileError("the personal head's record of its spend is damaged") from None
            # An ε for one unit says nothing about the other.
            self._spend = kept if kept.unit == fresh.unit else None

    def add_round(self, latest: Iterable[GaussianEvent], run: Iterable[GaussianEvent]) -> None:
        """Add a round's events. A head that was begun in mid-run owes all of the run so far."""
        if self._spend is not None:
            steps = _steps([*self._spend.events, *latest]) | _steps(run)
            events = tuple(GaussianEvent(*kind, count) for kind, count in steps.items())
            self._spend = _HeadSpend(self._spend.unit, events)

    def store(self, state: Model) -> None:
        """Store the personal layers together with the record."""
        spend = self._spend
        self._head.store(state, None if spend is None else _HEAD_JSON.dump_json(spend).decode())

    def epsilon(self, delta: float, planned: float) -> float:
        """Give the ε of all rounds behind the head, and warn if it is above the run's own."""
        spend = self._spend
        epsilon = UNKNOWN_EPSILON if spend is None else spent_epsilon(spend.events, delta)
        if epsilon > planned:
            _log.warning(
                "The kept personal head brings %s from earlier runs, so dp-epsilon is %.3g, not "
                "the run's own %.3g. A new head starts from nothing.",
                "an unknown spend" if spend is None else "a spend",
                epsilon,
                planned,
            )
        return epsilon


def _steps(events: Iterable[GaussianEvent]) -> _Steps:
    steps: _Steps = Counter()
    for event in events:
        steps[float(event.noise_multiplier), float(event.sample_rate)] += event.steps
    return steps

"""The one way in which a noised figure is made. Every ε rests on this file.

Training, evaluation, counts and analyses all call `release`. Nothing else imports the sampler, and
a sum's noise and sampling rate are read from the very events that were paid for.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from flower_secure.errors import Refusal
from flower_secure.privacy import noise
from flower_secure.privacy.account import Account, Events, RunAccount, read_events, write_events
from flower_secure.privacy.accounting import GaussianEvent
from flower_secure.sums.gate import Gate

Value = TypeVar("Value")
Floats = NDArray[np.float64]

# What an occasion holds before it has an answer. An answer is never this short.
_PAID, _FAILED = b"p", b"f"


@dataclass(frozen=True)
class Price:
    """What a figure costs.

    Attributes
    ----------
    sums
        The noised sums that it is made from, in order.
    cost
        What is charged, if that is less because some of the sums read different patients.
    reserve
        What must fit under the site's cap as well.
    """

    sums: Events
    cost: Events | None = None
    reserve: Events = ()


@dataclass(frozen=True)
class Request:
    """A request for a noised figure. Nothing in it depends on a row.

    Attributes
    ----------
    purpose
        What the account calls it.
    price
        Holds the request to its own plan, notes it in the account and prices it, or refuses.
    has_ids
        Whether patients are told apart by their ids. It is None where the unit is the site.
    mode, unit, colluders
        Who adds the noise, whom it protects, and how many sites may take their shares out again.
    sites
        Under distributed noise, the fewest sites whose shares are in the sum.
    occasion
        Names a figure, made of bytes, that is kept and sent again in place of a new one.
    admit
        Refuses even a figure that was paid for.
    """

    purpose: str
    price: Callable[[RunAccount], Price]
    has_ids: bool | None
    mode: str = "local"
    unit: str = "patient"
    colluders: int = 0
    sites: int = 1
    occasion: str | None = None
    admit: Callable[[Account], None] = lambda account: None


@dataclass(frozen=True, repr=False)
class Noised(Generic[Value]):
    """A figure that was charged, clipped and noised. Only `release` makes one."""

    value: Value


class Sums:
    """The noised sums that a request has `paid` for. `spent` is what its run has cost."""

    def __init__(self, request: Request, paid: Events, spent: Events) -> None:
        self.paid, self.spent, self._request = paid, spent, request
        self._left: Iterator[GaussianEvent] = (each for each in paid for _ in range(each.steps))

    def add(
        self, units: int, clipped_total: Callable[[NDArray[np.intp]], Floats], bound: float
    ) -> Floats:
        """Sample the units, and add noise to their total.

        `clipped_total` adds up the parts of the units that it is given, in float64. Each part is
        no longer than `bound`, and one that fails or is not finite adds nothing.
        """
        if (event := next(self._left, None)) is None:
            raise Refusal("budget-spent", "the figure needs more sums than were paid for")
        total = clipped_total(noise.poisson_sample(units, event.sample_rate))
        request = self._request
        deviation = site_deviation(
            event.noise_multiplier * bound, request.mode, request.sites, request.colluders
        )
        if request.mode == "local":
            return noise.add_noise(total, deviation)
        # The secure sum's grid must be the only one that a share of noise is rounded to.
        return total + deviation * noise.gaussian(len(total)) if deviation else total


def release(gate: Gate, request: Request, compute: Callable[[Sums], Value]) -> Noised[Value]:
    """Check a request against the site's rules, charge for it, and only then compute its figure.

    `compute` may read rows only through `Sums.add`. The mod holds the reply until its time.
    """
    gate.require_noise(request.mode, request.unit, request.colluders, request.purpose)
    gate.require_patients(request.has_ids)
    if request.mode == "distributed" and request.colluders >= request.sites:
        raise Refusal("unsafe-noise", "the plan leaves no honest site to add noise")
    with gate.account() as run:
        request.admit(run.account)
        if (kept := _recall(run.account, request.occasion)) is not None:
            return Noised(cast(Value, kept))
        sums = Sums(request, _charge(run, request), run.spent())
    if request.occasion is None:
        return Noised(compute(sums))
    # A coordinator can fake a crash, so a repeat must get neither fresh noise nor more work.
    try:
        figure = cast(bytes, compute(sums))
    except Exception:
        _settle(gate, request.occasion, _FAILED)
        raise
    return Noised(cast(Value, _settle(gate, request.occasion, figure)))


def site_deviation(whole: float, mode: str, sites: int, colluders: int) -> float:
    """Return the noise that each site adds, so that the honest ones' together is `whole`."""
    if mode == "distributed":
        return whole / math.sqrt(sites - colluders)
    return whole if mode == "local" else 0.0


def add_central_noise(total: Floats, deviation: float) -> Floats:
    """Add the coordinator's noise to an opened sum, for which each site has charged itself."""
    return noise.add_noise(total, deviation)


def _recall(account: Account, occasion: str | None) -> bytes | None:
    kept = None if occasion is None else account.recall(occasion)
    if kept == _FAILED:
        raise Refusal("repeated", "this figure was asked for before, and could not be computed")
    return None if kept == _PAID else kept


def _charge(run: RunAccount, request: Request) -> Events:
    """Return the sums that may be drawn. A site that was killed at its work pays only once."""
    account, occasion = run.account, request.occasion
    if occasion is not None and account.recall(occasion) == _PAID:
        return read_events(account.recall(f"{occasion}/sums"))
    price = request.price(run)
    account.charge(
        run.run,
        price.sums if price.cost is None else price.cost,
        unit=request.unit,
        mode=request.mode,
        purpose=request.purpose,
        colluders=request.colluders,
        has_ids=request.has_ids,
        reserve=price.reserve,
    )
    if occasion is not None:
        account.keep(occasion, _PAID)
        account.keep(f"{occasion}/sums", write_events(price.sums))
    return price.sums


def _settle(gate: Gate, occasion: str, outcome: bytes) -> bytes:
    """Keep an outcome before it leaves. Of two processes at the same work, the first decides."""
    with gate.account() as run:
        if (kept := _recall(run.account, occasion)) is not None:
            return kept
        run.account.keep(occasion, outcome)
    return outcome

"""What the coordinator asks in a bounded sum, what both sides know of it, and what comes back."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Literal, Protocol

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from flower_secure.errors import Refusal, SettingError
from flower_secure.privacy.accounting import calibrate_noise
from flower_secure.privacy.sum_noise import Positive
from flower_secure.protocol.messages import Count, SiteId
from flower_secure.protocol.wire import Message
from flower_secure.sums.bounded.rows import Floats, Rows, unpack_symmetric
from flower_secure.sums.release import site_deviation


@dataclass(frozen=True, eq=False)
class Ask:
    """One step of an analysis. Only its parameters, such as coefficients, are the coordinator's.

    `part` tells apart the asks of one step, and `analysis` those of several analyses in one sum.
    `place` is not sent. A site fills it in: its number in the cohort, from 0, and their count.
    """

    step: int = 0
    part: str = ""
    parameters: Floats = field(default_factory=lambda: np.zeros(0))
    analysis: str = ""
    place: tuple[int, int] | None = None


@dataclass(frozen=True)
class Shape:
    """What each side works out for an ask by itself.

    Attributes
    ----------
    length
        How many values the sum has.
    bound
        The most that one patient adds, in L2. An exact sum is not clipped to it: there it is a
        patient's usual size, and sets the scale.
    share
        Its part of the budget. Shares add up, since they are parts of one Gaussian's precision.
    among
        Each patient has a lot from 0 to 1, and the ask reads those whose lot is in this range.
        Asks that read different patients can each have the whole budget.
    is_wide
        For an exact sum whose size cannot be foretold. A value that is too large or not finite
        at a site is then not declined, but comes out as NaN.
    """

    length: int
    bound: float
    share: float = 1.0
    among: tuple[float, float] = (0.0, 1.0)
    is_wide: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class Sum:
    """The total for one ask. `deviation` is that of the noise in each value, or 0 if exact."""

    values: Floats
    deviation: float
    sites: int

    def matrix(self) -> Floats:
        """Read a sum of `Outer` rows. Off the diagonal the noise is smaller by √2."""
        return unpack_symmetric(self.values)


class Protection(Message):
    """The budget of all the sums of an inquiry together. Without `epsilon` they are exact."""

    epsilon: Positive | None = None
    delta: Annotated[float, Field(ge=1e-12, lt=1)] = 1e-5
    noise: Literal["local", "distributed"] = "local"
    colluders: Count = 0

    @property
    def is_local(self) -> bool:
        """Whether each site adds all the noise that it needs."""
        return self.epsilon is not None and self.noise == "local"

    @cached_property
    def multiplier(self) -> float:
        """The noise, in bounds, of a sum that has the whole budget."""
        return 0.0 if self.epsilon is None else calibrate_noise(self.epsilon, self.delta, 1.0, 1)

    def require_honest_site(self, sites: int) -> None:
        """Refuse so many colluders that nobody is left to add the noise."""
        if self.noise == "distributed" and self.colluders >= sites:
            raise SettingError("colluders", self.colluders, f"under the {sites} sites")

    def site_deviation(self, shape: Shape, sites: int) -> float:
        """Return the noise that each of this many sites adds."""
        whole = self.multiplier * shape.bound / math.sqrt(shape.share)
        return whole and site_deviation(whole, self.noise, sites, self.colluders)


class Execution(Message):
    """One carrying-out of an inquiry, whose budget its sums share.

    In a `resumable` one every site keeps what it sent, so that a later run can repeat a sum.
    """

    number: SiteId
    resumable: bool = False


class Inquiry(Protocol):
    """A series of bounded sums under one budget, as both sides know it beforehand."""

    @property
    def name(self) -> str:
        """What a site's rules and its ledger call it."""

    @property
    def digest(self) -> bytes:
        """A hash of all its settings, the protection among them."""

    @property
    def protection(self) -> Protection:
        """Its budget."""

    def shape(self, ask: Ask) -> Shape:
        """Describe an ask's sum, or raise Refusal if it is no part of this inquiry."""


@dataclass(frozen=True, eq=False, repr=False)
class Part:
    """A site's rows for one ask.

    Attributes
    ----------
    patients
        For each row, a number that is the same for all rows of a patient.
    lots
        For each row, its patient's lot, which depends on that patient alone. See `Shape`.
    """

    rows: Rows
    patients: NDArray[np.integer]
    lots: Callable[[], Floats]


@dataclass(frozen=True, eq=False, repr=False)
class Respondent:
    """A site's table, ready to answer an inquiry.

    Attributes
    ----------
    has_ids
        Whether it tells patients apart by their ids, and does not take each row for one.
    about
        Names that the ledger records with an exact answer.
    """

    inquiry: Inquiry
    part: Callable[[Ask], Part]
    has_ids: bool
    about: Sequence[str] = ()

    def total(self, ask: Ask, shape: Shape) -> Floats:
        """Sum the rows for an ask: under DP with each patient clipped. It has no noise yet."""
        # A warning would come only for some rows, and a strict app turns warnings into errors.
        with np.errstate(all="ignore"):
            part = self.part(ask)
            rows, patients = part.rows, part.patients
            if not rows.fits(len(patients), shape.length):
                raise Refusal("wrong-shape", "the analysis's rows do not have the shape of its ask")
            if shape.among != (0, 1):
                lots = part.lots()
                among = np.flatnonzero((lots >= shape.among[0]) & (lots < shape.among[1]))
                rows, patients = rows.take(among), patients[among]
            if self.inquiry.protection.epsilon is None:
                return rows.total(shape.length)
            owners = np.unique(patients, return_inverse=True)[1]
            return rows.clipped_total(shape.length, owners, shape.bound)

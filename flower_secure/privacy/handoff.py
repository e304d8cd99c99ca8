"""What `secure_mod` and the training code inside it tell each other, past Flower's records.

A clipped sum that has no noise yet goes this way only. Without the mod it has nowhere to go.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

from numpy.typing import NDArray
from pydantic import Field

from flower_secure.protocol.messages import Count
from flower_secure.protocol.wire import Message

Unit = Literal["patient", "site"]
UNITS = get_args(Unit)
Positive = Annotated[float, Field(gt=1e-30, lt=1e30)]


class NoiseTerms(Message):
    """The noise that a plan calls for in this round, and the budget of the whole run."""

    mode: Literal["local", "distributed", "central"]
    unit: Unit
    epsilon: Positive
    delta: Annotated[float, Field(ge=1e-12, lt=1)]
    noise_multiplier: Annotated[float, Field(ge=0.1, le=1e7)]
    clipping_norm: Positive
    sample_rate: Annotated[float, Field(gt=0, le=1)]
    colluders: Count
    rounds: Annotated[int, Field(ge=1, le=1_000_000)] = 1
    schedule: Literal["constant", "rising", "falling"] = "constant"


@dataclass(repr=False)
class Handoff:
    """One training call.

    Attributes
    ----------
    terms
        Set by the mod when it will add the noise and keep the account itself.
    clipped_sum
        Set by `DPClient` under such terms: minus the sum of the sampled, clipped gradients, in
        `state_dict` order, with None for a tensor that is not trained.
    has_dp_client
        Set when a `DPClient` is built, whose refusals may reach the coordinator.
    noised_locally
        Set by `DPClient` once it has charged and run its own DP-SGD.
    """

    terms: NoiseTerms | None
    clipped_sum: Sequence[NDArray[Any] | None] | None = None
    has_dp_client: bool = False
    noised_locally: bool = False


_current: ContextVar[Handoff | None] = ContextVar("handoff", default=None)


def current() -> Handoff | None:
    """Return the handoff of the call in progress, or None outside `secure_mod`."""
    return _current.get()


@contextmanager
def offering(terms: NoiseTerms | None) -> Iterator[Handoff]:
    """Open a handoff for the training code that runs in the block."""
    handoff = Handoff(terms)
    token = _current.set(handoff)
    try:
        yield handoff
    finally:
        _current.reset(token)

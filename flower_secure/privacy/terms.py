"""The terms of the noise that the mod adds to a round of training."""

import math
from typing import Annotated, Literal, get_args

from pydantic import Field

from flower_secure.protocol.messages import Count
from flower_secure.protocol.wire import Message

Unit = Literal["patient", "site"]
UNITS = get_args(Unit)
Mode = Literal["local", "distributed", "central"]
MODES = get_args(Mode)
Positive = Annotated[float, Field(gt=1e-30, lt=1e30)]

# A step of DP-SGD releases one vector, to which a patient adds at most 1 in norm: this much in an
# entry that counts the batch, and the rest as a gradient. So one event covers both.
COUNT_SHARE = 0.1
GRADIENT_SHARE = math.sqrt(1 - COUNT_SHARE**2)


class NoiseTerms(Message):
    """The noise that a plan calls for in this round, and the budget of the whole run."""

    mode: Mode
    unit: Unit
    epsilon: Positive
    delta: Annotated[float, Field(ge=1e-12, lt=1)]
    noise_multiplier: Annotated[float, Field(ge=0.1, le=1e7)]
    clipping_norm: Positive
    sample_rate: Annotated[float, Field(gt=0, le=1)]
    colluders: Count
    rounds: Annotated[int, Field(ge=1, le=1_000_000)] = 1
    schedule: Literal["constant", "rising", "falling"] = "constant"

    @property
    def bound(self) -> float:
        """The most that one unit moves the sum: a patient's gradient and count, or an update."""
        return self.clipping_norm / (GRADIENT_SHARE if self.unit == "patient" else 1)

"""How a model is trained: public constants that the coordinator and the sites must agree on."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The training constants for one data set and model.

    Attributes
    ----------
    public_size
        A round figure for the training patients of all sites together, never a count of them.
    sample_rate, clipping_norm
        As in `DPClient`. Where ε is for whole sites, the norm bounds a site's update.
    steps_per_round
        Under local noise or none. A round of distributed or central noise is one step.
    learning_rates
        Those of the first round and the last. Long steps first reach the optimum, and short ones
        then average the noise out.
    momentum
        The share of a step of DP-SGD that is added to the next.
    unclipped_factor, unclipped_steps
        For steps without DP-SGD, whose gradients are not clipped: what scales their learning
        rates, and how many a round has, if not `steps_per_round`.
    """

    public_size: int
    sample_rate: float
    clipping_norm: float
    steps_per_round: int
    learning_rates: tuple[float, float]
    momentum: float = 0.0
    unclipped_factor: float = 1.0
    unclipped_steps: int | None = None

    def learning_rate(self, server_round: int, rounds: int) -> float:
        return float(np.interp(server_round, (1, max(rounds, 2)), self.learning_rates))

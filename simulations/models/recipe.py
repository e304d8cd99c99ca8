"""How a model is trained: public constants that the coordinator and the sites must agree on."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Outputs:
    """A model's classes, the name of any tensor that is added to its logits, and its kind."""

    classes: int
    intercept: str | None
    is_linear: bool


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The training constants for one data set and model.

    Attributes
    ----------
    public_size, site_size
        What a sum is divided by, under shared noise and under local noise: a round figure that
        does not follow from the patients. Without one, a noised count takes its place.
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
    steered
        Set where the coordinator takes the steps and sets the risks, as `table_recipe` describes.
    """

    public_size: int | None = None
    site_size: int | None = None
    sample_rate: float
    clipping_norm: float
    steps_per_round: int
    learning_rates: tuple[float, float]
    momentum: float = 0.0
    unclipped_factor: float = 1.0
    unclipped_steps: int | None = None
    steered: Outputs | None = None

    def learning_rate(self, server_round: int, rounds: int) -> float:
        return float(np.interp(server_round, (1, max(rounds, 2)), self.learning_rates))

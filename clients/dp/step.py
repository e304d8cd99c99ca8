"""The steps of DP-SGD: sample, clip, sum, add noise, descend."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from flower_secure.clients.dp.clipping import Clipper
from flower_secure.clients.dp.descent import Descent
from flower_secure.clients.dp.rows import Rows
from flower_secure.privacy.noise import add_noise, poisson_sample

_log = logging.getLogger("flwr.secure")

# A step releases one vector, to which a unit adds at most 1 in norm: this much in an entry that
# counts the batch, and the rest as its gradient. So the accountant's one event covers both.
_COUNT_SHARE = 0.1
_GRADIENT_SHARE = math.sqrt(1 - _COUNT_SHARE**2)
# A size is replaced once the counts exceed this multiple of it by so many of their deviations.
_TOO_LOW, _DEVIATIONS = 2.0, 3.0


@dataclass(frozen=True)
class Sampling:
    """The chance that a unit is in a batch, and the most rows that it then brings."""

    rate: float
    most_rows: int

    def draw(self, table: Rows) -> Rows:
        """Draw a Poisson sample of units."""
        return table.select(poisson_sample(len(table), self.rate), self.most_rows)


def train_round(
    clipper: Clipper,
    descent: Descent,
    table: Rows,
    sampling: Sampling,
    *,
    steps: int,
    noise_multiplier: float,
    size: int,
) -> int:
    """Move the model's parameters, and the clipper's copies, against noised gradient sums.

    `size` is the public stand-in for the number of units. Return it, or the noised count that
    took its place because it was far too low.
    """
    parameters = descent.parameters
    starts = [parameter.detach().clone() for parameter in parameters]
    count_noise, counted = noise_multiplier / _COUNT_SHARE, 0.0
    for step in range(1, steps + 1):
        batch = sampling.draw(table)
        total = clipper.clipped_sum(batch)
        noised = add_noise(total.cpu().numpy(), noise_multiplier * clipper.bound / _GRADIENT_SHARE)
        counted += float(add_noise(np.array([float(len(batch))]), count_noise)[0])

        # From here on, only noised values are read.
        margin = _DEVIATIONS * count_noise * math.sqrt(step)
        if counted - margin > _TOO_LOW * size * sampling.rate * step:
            stale, size = size, round(counted / (sampling.rate * step))
            _shorten(parameters, starts, stale / size)
            _log.warning(
                "The site's size of %d is far too low, so this round's steps are divided by a "
                "noised count, %d. Give DPClient a public_size near that.",
                stale,
                size,
            )
        descent.step(torch.from_numpy(noised), sampling.rate * size)
        clipper.follow(parameters)
    return size


@torch.no_grad()
def _shorten(parameters: Sequence[torch.nn.Parameter], starts: list[Tensor], share: float) -> None:
    """Keep only a share of the way that the round's earlier, overlong steps have gone."""
    for parameter, start in zip(parameters, starts, strict=True):
        parameter.lerp_(start, 1 - share)

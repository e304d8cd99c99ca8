"""One step of DP-SGD: sample, clip, sum, add noise, descend."""

import torch
from torch import Tensor

from flower_secure.clients.dp.clipping import Clipper
from flower_secure.clients.dp.rows import Batch
from flower_secure.privacy.noise import add_noise, poisson_sample


def sampled_gradient_sum(clipper: Clipper, table: Batch, sample_rate: float) -> Tensor:
    """Sum the clipped gradients of a Poisson sample of units. An empty sample gives zeros.

    The result has no noise yet, so it must not leave the site as it is.
    """
    return clipper.clipped_sum(table.select(poisson_sample(len(table), sample_rate)))


def noised_step(
    clipper: Clipper, table: Batch, *, sample_rate: float, noise_multiplier: float, step_size: float
) -> None:
    """Move the clipper's parameters against one noised gradient sum.

    Parameters
    ----------
    step_size
        The learning rate over the expected size of a batch. It must be public.
    """
    total = sampled_gradient_sum(clipper, table, sample_rate)
    noised = add_noise(total.cpu().numpy(), noise_multiplier * clipper.bound)
    parameters = clipper.parameters.values()
    gradients = torch.from_numpy(noised).to(total).split_with_sizes([p.numel() for p in parameters])
    with torch.no_grad():
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.sub_(gradient.view(parameter.shape), alpha=step_size)

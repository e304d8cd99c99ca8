"""A generated model and generated updates. With no training, a round is all overhead."""

import math
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

LAYERS = 10
COLUMNS = 100

Layers = list[NDArray[np.float32]]


def first_model(values: int) -> Layers:
    """Return equal matrices with this many values in all."""
    rng, shape = np.random.default_rng(0), (values // LAYERS // COLUMNS, COLUMNS)
    return [0.05 * rng.standard_normal(shape, np.float32) for _ in range(LAYERS)]


def weight_of(site: int) -> int:
    """Return a number of examples, under the 1,000 that SecAgg+ allows by default."""
    return 100 + site % 400


def step(layer: NDArray[np.float32], position: int, site: int) -> NDArray[np.float32]:
    """Stand in for training, in a way that the coordinator can repeat."""
    moved = np.random.default_rng([site, position]).standard_normal(layer.shape, np.float32)
    moved *= 0.01
    moved += layer
    return moved


def trained(model: Layers, site: int) -> Layers:
    return [step(layer, position, site) for position, layer in enumerate(model)]


def largest_error(result: Layers, model: Layers, sites: Collection[int]) -> float:
    """Compare a round's result with the float64 mean of these sites' models."""
    errors, weight = [], sum(map(weight_of, sites))
    for position, (got, layer) in enumerate(zip(result, model, strict=True)):
        total = np.zeros(layer.shape)
        for site in sites:
            total += step(layer, position, site) * np.float64(weight_of(site))
        errors.append(np.abs(got - total / weight).max())
    return float(np.max(errors))


def train_an_epoch(model: Layers, rows: int) -> None:
    """Train a network of as many weights. Its result is not sent, so that errors can be checked."""
    import torch

    width = math.isqrt(sum(layer.size for layer in model) // len(model))
    layers = [part for _ in model for part in (torch.nn.Linear(width, width), torch.nn.Tanh())]
    network = torch.nn.Sequential(*layers)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.01)
    for start in range(0, rows, 32):
        batch = torch.randn(min(32, rows - start), width)
        optimizer.zero_grad()
        torch.autograd.backward(torch.nn.functional.mse_loss(network(batch), batch))
        optimizer.step()

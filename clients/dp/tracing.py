"""Made-up rows, and what each layer of a model makes of them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from flower_secure.clients.dp.calling import call, main_output, map_inputs, tensors_in
from flower_secure.clients.dp.layers import refuse_layer
from flower_secure.clients.dp.rows import Batch

CPU = torch.device("cpu")


@dataclass(frozen=True, repr=False)
class Trace:
    """The model's output, and each layer's in the order in which they finish. The model is "".

    `products` is about how many multiplications its linear and convolutional layers made.
    `has_drawn` tells whether it drew a random number, and `has_written` if it changed its input.
    """

    output: Any
    layers: dict[str, Tensor]
    products: int
    has_drawn: bool
    has_written: bool


@contextmanager
def same_randomness(seed: int = 0) -> Iterator[None]:
    """Seed torch for the block."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def made_up_rows(like: Batch, count: int) -> Batch:
    """Make rows with values in [0, 2): as indices, masks or labels, 0 and 1 are always valid."""

    def make(real: Tensor) -> Tensor:
        values = 2 * torch.rand(count, *real.shape[1:])
        if real.is_floating_point():
            return values.to(real.dtype)
        if real.ndim > 1 and real.shape[-1] > 1:
            values[..., 0] = 1  # A mask that hides every position would give NaN.
        return values.floor().to(real.dtype)

    features = map_inputs(make, like.features)
    labels = torch.randint(2, (count, *like.labels.shape[1:])).to(like.labels.dtype)
    return Batch(features, labels, torch.ones(count, dtype=torch.long))


def trace(model: nn.Module, batch: Batch, seed: int = 0) -> Trace:
    """Run a model on the CPU."""
    layers: dict[str, Tensor] = {}
    products: list[int] = []

    def record(name: str, layer: nn.Module, _inputs: object, output: object) -> None:
        first = tensors_in(output)[:1]
        if first and first[0].shape[:1] == (batch.count,):
            layers[name] = first[0].clone()
            if isinstance(layer, nn.Linear | _ConvNd):
                products.append(first[0].numel() * layer.weight.shape[1:].numel())

    def check_groups(name: str, layer: nn.GroupNorm, inputs: tuple[Tensor, ...]) -> None:
        if inputs[0][0].numel() == layer.num_groups:
            refuse_layer(
                model, name, "has one value in a group, so its output is constant: use LayerNorm"
            )

    with ExitStack() as hooks, same_randomness(seed):
        for name, layer in model.named_modules():
            hooks.enter_context(layer.register_forward_hook(partial(record, name)))
            if isinstance(layer, nn.GroupNorm):
                hooks.enter_context(layer.register_forward_pre_hook(partial(check_groups, name)))
        before, inputs = torch.get_rng_state(), batch.inputs_on(CPU, copy=True)
        versions = [each._version for each in tensors_in(inputs)]
        output = call(model, inputs)
        has_written = versions != [each._version for each in tensors_in(inputs)]
        has_drawn = not torch.equal(before, torch.get_rng_state())
    layers[""] = main_output(output, or_any=True)
    if layers[""].shape[:1] != (batch.count,):
        fix = ": use squeeze(-1), not squeeze()" * (batch.count == 1)
        refuse_layer(model, "", f"must return a tensor with the rows first{fix}")
    return Trace(output, layers, sum(products), has_drawn, has_written)

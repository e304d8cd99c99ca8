"""Each row's gradient, by Opacus's formulas, from a layer's input and its output's gradient.

Opacus's own hooks forbid any in-place change of a layer's output, and have torch compute the summed
gradients as well. So the forward pass is only watched, and one call of autograd asks for the rest.
"""

import copy
import logging
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn import functional
from torch.nn.modules.conv import _ConvNd

# Opacus gives the root logger a handler unless it has one, and Flower's lines then print twice.
logging.root.addHandler(_placeholder := logging.NullHandler())
try:
    from opacus.grad_sample import GradSampleModule
    from opacus.grad_sample.functorch import ft_compute_per_sample_gradient, prepare_layer
    from opacus.grad_sample.gsm_base import AbstractGradSampleModule
    from opacus.layers import DPGRU, DPLSTM, DPRNN
finally:
    logging.root.removeHandler(_placeholder)

_FORMULAS = GradSampleModule.GRAD_SAMPLERS

# For each parameter that has a gradient, a matrix with one flat gradient for each row. For a linear
# layer's weight it can be two, the output's gradient and the input, whose outer products those are.
# The two give the norms and the sum at far less cost, which is known as ghost clipping.
Gradients = dict[Tensor, tuple[Tensor, ...]]


def has_opacus(layer: nn.Module) -> bool:
    """Tell whether Opacus's own hooks are attached to a layer."""
    has_hooks = hasattr(layer, "autograd_grad_sample_hooks")
    return has_hooks or isinstance(layer, AbstractGradSampleModule)


def multiplied(factors: tuple[Tensor, ...]) -> Tensor:
    """Give a parameter's gradients as one matrix."""
    rows, *inputs = factors
    return (rows[:, :, None] * inputs[0][:, None]).flatten(1) if inputs else rows


class Watcher:
    """Is attached to a model for good, so give it a copy."""

    def __init__(self, model: nn.Module) -> None:
        self._rows, self._calls = 0, list[tuple[nn.Module, list[Tensor], GradientEdge]]()
        layers = list(dict.fromkeys(_trained_layers(model)))
        for layer in layers:
            if type(layer) not in _FORMULAS:
                prepare_layer(layer)  # It copies the layer, which must not have our hooks yet.
        for layer in layers:
            layer.register_forward_pre_hook(self._give_each_row_its_own)
            layer.register_forward_hook(self._note)

    def begin(self, rows: int) -> None:
        """Start a forward pass over so many rows."""
        self._rows, self._calls = rows, []

    def gradients(self, losses: Tensor) -> Gradients:
        """End it, with the rows' losses."""
        calls, self._calls, found = self._calls, [], Gradients()
        edges = [edge for _, _, edge in calls]
        backprops = [
            *torch.autograd.grad(losses, edges, torch.ones_like(losses), allow_unused=True)
        ]
        with torch.no_grad():
            while calls:
                (layer, inputs, _), each = calls.pop(), backprops.pop()
                for parameter, factors in () if each is None else _of_call(layer, inputs, each):
                    if parameter in found:
                        # The norm of a sum of outer products has signed terms, which can cancel.
                        found[parameter] = (multiplied(factors) + multiplied(found[parameter]),)
                    elif parameter is not None and parameter.requires_grad:
                        found[parameter] = factors
        return found

    def _give_each_row_its_own(
        self, _layer: nn.Module, inputs: tuple[Tensor, ...]
    ) -> tuple[Tensor, ...]:
        """Position embeddings are looked up once and broadcast, which adds the rows' gradients."""
        first, *others = inputs
        if first.ndim > 1 and len(first) == 1:
            first = first.expand(self._rows, *first.shape[1:])
        return first, *others

    def _note(self, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return output
        if len(output) != self._rows:
            raise ValueError(f"a {type(layer).__name__} does not get the rows on its first axis")
        # An in-place change of a view would cut its edge out of the graph.
        output = output if output._base is None else output.clone()
        self._calls.append((layer, [each.detach() for each in inputs], get_gradient_edge(output)))
        return output


def _of_call(
    layer: nn.Module, inputs: list[Tensor], backprops: Tensor
) -> list[tuple[Tensor, tuple[Tensor, ...]]]:
    """Give the gradients from one call of a layer."""
    if type(layer) is nn.Linear and backprops.ndim == 2:
        return [
            (layer.weight, (backprops, inputs[0].to(backprops.dtype))),
            (layer.bias, (backprops,)),
        ]
    formula = _FORMULAS.get(type(layer), ft_compute_per_sample_gradient)
    if isinstance(layer, _ConvNd) and layer.padding_mode != "zeros":
        # The formula pads with zeros whatever the mode, so it gets an input that is padded.
        padding = layer._reversed_padding_repeated_twice
        inputs = [functional.pad(inputs[0], padding, layer.padding_mode)]
        layer = copy.copy(layer)
        layer.padding, layer.padding_mode = (0,) * len(layer.kernel_size), "zeros"
    found = formula(layer, inputs, backprops)
    return [(parameter, (rows.reshape(len(backprops), -1),)) for parameter, rows in found.items()]


def _trained_layers(module: nn.Module) -> Iterator[nn.Module]:
    """As in Opacus, a layer for which it has no formula is taken whole, with all that is in it."""
    own = any(p.requires_grad for p in module.parameters(recurse=False))
    if own and type(module) not in (DPRNN, DPLSTM, DPGRU):
        yield module
        if type(module) not in _FORMULAS:
            return
    for child in module.children():
        yield from _trained_layers(child)

"""A model's inputs and outputs in the forms that people use: a tensor, a tuple or a dict."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from flower_secure.errors import Refusal

Inputs = Tensor | tuple[Tensor, ...] | dict[str, Tensor]

# What Hugging Face's and torchvision's models call their main output.
_MAIN_OUTPUTS = ("logits", "out")


def map_inputs(function: Callable[..., Tensor], inputs: Any, *alike: Any) -> Inputs:
    """Apply a function to each input, together with its counterparts in `alike`."""
    if isinstance(inputs, dict):
        return {k: function(each, *(other[k] for other in alike)) for k, each in inputs.items()}
    if isinstance(inputs, tuple):
        return tuple(map(function, inputs, *alike))
    return function(inputs, *alike)


def tensors_in(value: object) -> list[Tensor]:
    """List the tensors of a model's inputs, or at the top level of its output."""
    return [part for part in _parts(value).values() if isinstance(part, Tensor)]


def call(model: nn.Module, inputs: Inputs) -> Any:
    """Give a tuple as arguments and a dict as keywords, unless the model takes them whole."""
    if isinstance(inputs, Tensor):
        return model(inputs)
    ordered, named = ((), inputs) if isinstance(inputs, dict) else (inputs, {})
    try:
        inspect.signature(model.forward).bind(*ordered, **named)
    except TypeError:
        return model(inputs)
    return model(*ordered, **named)


def main_output(output: object, *, or_any: bool = False) -> Tensor:
    """Return the tensor that a loss takes: the logits, a tuple's first, or the only one."""
    parts = {name: part for name, part in _parts(output).items() if isinstance(part, Tensor)}
    # A Hugging Face model that was given labels puts its own loss, a single number, first.
    parts = {name: part for name, part in parts.items() if part.ndim} or parts
    named = [parts[name] for name in _MAIN_OUTPUTS if name in parts]
    if named or (parts and (or_any or len(parts) == 1 or isinstance(output, tuple | list))):
        return (named or list(parts.values()))[0]
    found = f"the tensors {', '.join(map(repr, parts))}" if parts else "no tensor"
    raise Refusal(
        "unsafe-model",
        f"the model's {type(output).__name__} has {found}, and none is named 'logits': give the "
        "model a head, or give a loss function that takes the whole output and the labels",
    )


def _parts(value: object) -> Mapping[object, object]:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(enumerate(value if isinstance(value, tuple | list) else [value]))

"""The user's model: how it is called, what of it is trained, and its weights as Flower's arrays."""

import copy
import dataclasses
import hashlib
import inspect
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from flwr.app import Context
from flwr.common import NDArrays
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from flower_secure.clients.head import PersonalHead, shared_part
from flower_secure.encoding.model import Tensor as Array
from flower_secure.errors import Refusal

Inputs = Tensor | tuple[Tensor, ...] | dict[str, Tensor]

# What Hugging Face's and torchvision's models call their main output.
_MAIN_OUTPUTS = ("logits", "out")

FROZEN_HASH = "frozen-hash"
# Smaller frozen weights are copied, as buffers are, so that a layer's writes to them stay there.
_SHARED_VALUES = 4096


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


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    """List the parameters that training changes, in the order of a gradient vector."""
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def trainable_part(model: nn.Module) -> dict[str, Array]:
    """Return the global model for `trainable_only`: the trained weights, and a hash of the rest."""
    arrays = {name: as_array(entry) for name, entry in entries(model, trained=True).items()}
    return arrays | {FROZEN_HASH: frozen_hash(model)}


def entries(model: nn.Module, *, trained: bool) -> dict[str, Tensor]:
    """List the trained entries of `state_dict`, or the others."""
    state = model.state_dict(keep_vars=True)
    return {name: entry for name, entry in state.items() if entry.requires_grad == trained}


def frozen_hash(model: nn.Module) -> Array:
    """Give the SHA-256 of all that is not trained, as whole numbers, which a mean leaves alone."""
    hasher = hashlib.sha256()
    for name, entry in entries(model, trained=False).items():
        hasher.update(repr((name, entry.dtype, tuple(entry.shape))).encode())
        hasher.update(entry.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return np.frombuffer(hasher.digest(), np.uint8).astype(np.int32)


def as_array(entry: Tensor) -> Array:
    """Copy an entry. NumPy has no bfloat16, and float32 holds it exactly."""
    entry = entry.detach().cpu()
    return entry.float().numpy() if entry.dtype == torch.bfloat16 else entry.numpy().copy()


def light_copy(model: nn.Module) -> nn.Module:
    """Copy a model, but for the values of its large frozen weights."""
    shared = {
        id(p): nn.Parameter(p.detach(), requires_grad=False)
        for p in model.parameters()
        if not p.requires_grad and p.numel() >= _SHARED_VALUES
    }
    return copy.deepcopy(model, shared)


def training_copy(model: nn.Module) -> nn.Module:
    """Copy a model for training. Its frozen parts are in eval mode, and the rest is not."""
    twin, frozen = light_copy(model).train(), frozen_layers(model)
    for name, layer in twin.named_modules():
        if name in frozen:
            layer.eval()
        # Opacus gives the padding row a gradient, and noise moves it in any case.
        if isinstance(layer, nn.Embedding):
            layer.padding_idx = None
    return twin


def frozen_layers(model: nn.Module) -> set[str]:
    """Name the layers of the parts that have weights and train none of them."""
    frozen: set[str] = set()
    for name, layer in model.named_modules():
        trains = {p.requires_grad for p in layer.parameters()}
        # With no weights to freeze, a BatchNorm is frozen by its mode.
        is_fixed_norm = isinstance(layer, _BatchNorm) and not (trains or layer.training)
        if trains == {False} or is_fixed_norm or name.rpartition(".")[0] in frozen:
            frozen.add(name)
    return frozen


class Weights:
    """Moves arrays into and out of a model. Personal or frozen layers may stay at the site."""

    def __init__(
        self, model: nn.Module, personal: Collection[str], context: Context, trainable_only: bool
    ) -> None:
        self._model, self._personal, self._trainable_only = model, personal, trainable_only
        self.head = (
            PersonalHead(self.whole(), personal, context, private=True) if personal else None
        )

    @property
    def entries(self) -> dict[str, Tensor]:
        """The `state_dict` itself, or its trainable part and the hash of the rest."""
        if not self._trainable_only:
            return self._model.state_dict(keep_vars=True)
        return entries(self._model, trained=True) | {FROZEN_HASH: self._frozen_hash}

    def whole(self) -> dict[str, Array]:
        """Copy the entries."""
        return {name: as_array(entry) for name, entry in self.entries.items()}

    def shared(self) -> dict[str, Array]:
        """Copy the part that the coordinator gets."""
        return self.whole() if self.head is None else shared_part(self.whole(), self._personal)

    def load(self, parameters: NDArrays) -> None:
        """Take the global model, or refuse it."""
        if self.head is not None:
            parameters = list(self.head.join(parameters).values())
        state = self.entries
        if len(parameters) != len(state):
            whole = "trainable_part(model)" if self._trainable_only else "state_dict"
            raise Refusal(
                "model-mismatch",
                f"got {len(parameters)} arrays for a model of {len(state)}: "
                f"send every entry of {whole}, in order",
            )
        for (name, own), array in zip(state.items(), parameters, strict=True):
            if np.shape(array) != tuple(own.shape):
                raise Refusal(
                    "model-mismatch",
                    f"'{name}' has shape {tuple(own.shape)} here, but {np.shape(array)} was sent",
                )
            state[name] = torch.from_numpy(np.array(array))
            if own.requires_grad and not state[name].to(own.dtype).isfinite().all():
                raise Refusal("model-not-finite", f"'{name}' was sent with a NaN or an infinity")
        if self._trainable_only and (state.pop(FROZEN_HASH) - self._frozen_hash).abs().max() > 0.5:
            raise Refusal(
                "model-mismatch",
                "this site's frozen weights are not the coordinator's: load the same pretrained "
                "model in the same precision, and seed any frozen layer that is drawn at random",
            )
        self._model.load_state_dict(state, strict=not self._trainable_only)

    @cached_property
    def _frozen_hash(self) -> Tensor:
        return torch.from_numpy(frozen_hash(self._model))

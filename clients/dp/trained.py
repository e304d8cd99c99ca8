"""What of a model is trained and what is frozen, and the copies of it that see a site's rows."""

import copy
import hashlib

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from flower_secure.encoding.model import Tensor as Array

FROZEN_HASH = "frozen-hash"
# Smaller frozen weights are copied, as buffers are, so that a layer's writes to them stay there.
_SHARED_VALUES = 4096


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

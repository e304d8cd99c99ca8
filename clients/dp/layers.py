"""Layers that are known not to work under DP-SGD, and what to use in their place."""

from typing import NoReturn

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from flower_secure.clients.dp.opacus_parts import AbstractGradSampleModule
from flower_secure.clients.dp.trained import frozen_layers
from flower_secure.errors import Refusal, SettingError

_REPLACEMENTS: dict[type[nn.Module], str] = {
    nn.LSTM: "DPLSTM",
    nn.GRU: "DPGRU",
    nn.RNN: "DPRNN",
    nn.MultiheadAttention: "DPMultiheadAttention",
}


def check_layers(model: nn.Module) -> None:
    """Refuse a model for what can be seen without running it."""
    if not isinstance(model, nn.Module):
        raise SettingError("model", type(model).__name__, "a torch.nn.Module")
    frozen = frozen_layers(model)
    for name, layer in model.named_modules():
        if isinstance(layer, AbstractGradSampleModule) or hasattr(
            layer, "autograd_grad_sample_hooks"
        ):
            raise Refusal(
                "unsafe-model",
                "Opacus is already attached to the model: pass the plain model, "
                "without make_private, or call to_standard_module()",
            )
        # Opacus's validator looks at trainable layers only, and passes affine=False.
        if isinstance(layer, _BatchNorm) and not (name in frozen and layer.track_running_stats):
            fix = "freeze a pretrained one by requires_grad_(False), or else use LayerNorm"
            refuse_layer(model, name, f"mixes rows: {fix}, or GroupNorm with one group")
        for kind, replacement in _REPLACEMENTS.items():
            if isinstance(layer, kind) and any(p.requires_grad for p in layer.parameters()):
                refuse_layer(
                    model, name, f"has no per-row gradients: use opacus.layers.{replacement}"
                )
    types = {p.dtype for p in model.parameters() if p.requires_grad}
    # Half precision rounds a sum by more than the clipping bound allows for.
    if types not in ({torch.float32}, {torch.float64}):
        raise SettingError(
            "the model's trainable types",
            sorted(map(str, types)),
            "float32 or float64. Frozen weights may be of half precision",
        )


def refuse_layer(model: nn.Module, name: str, reason: str) -> NoReturn:
    """Raise a refusal that names a layer of the model."""
    kind = type(model.get_submodule(name)).__name__
    subject = f"layer '{name}' ({kind})" if name else f"the model ({kind})"
    raise Refusal("unsafe-model", f"{subject} {reason}")

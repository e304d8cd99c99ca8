"""The models for a table: logistic regression, an MLP, or the user's own by import path."""

from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING

import numpy as np

from flower_secure.errors import SettingError
from flower_secure.simulations.app.settings import Settings
from flower_secure.simulations.models.logistic import Logistic
from flower_secure.simulations.models.problem import Classifier
from flower_secure.simulations.models.recipe import Outputs, Recipe
from flower_secure.simulations.models.table_recipe import table_recipe
from flower_secure.tables.features import feature_names
from flower_secure.tables.schema import Schema

if TYPE_CHECKING:
    from torch import nn

# Narrow, since every weight gets noise.
HIDDEN_UNITS = 32
_POOLED_EPOCHS = 10


def table_model(name: str, schema: Schema) -> Classifier:
    """Any name but "logistic" and "mlp" is imported, so it must come from this machine's user."""
    features, classes = len(feature_names(schema)), len(schema.classes)
    outputs = 1 if classes == 2 else classes
    if name == "logistic":
        return Logistic(features, outputs)
    # Loading torch takes seconds, which logistic regression is spared.
    from flower_secure.simulations.models.network import TorchClassifier

    factory = build_mlp if name == "mlp" else _import_factory(name, features, outputs)
    return TorchClassifier(partial(factory, features, outputs), _POOLED_EPOCHS)


def table_training(settings: Settings, schema: Schema) -> tuple[Classifier, Recipe]:
    """Give the model that the settings name, and its recipe."""
    model = table_model(settings.model, schema)
    intercept = _find_intercept(model, len(feature_names(schema)))
    outputs = Outputs(len(schema.classes), intercept, is_linear=isinstance(model, Logistic))
    return model, table_recipe(settings, outputs=outputs)


def _find_intercept(model: Classifier, features: int) -> str | None:
    """Name the last tensor that moves the log odds of made-up rows by just what is added to it."""
    weights = model.initial_weights(0)
    rows = np.random.default_rng(0).normal(size=(8, features)).astype(np.float32)
    logits = model.logits(weights, rows)
    shift = np.arange(1, logits.shape[1] + 1, dtype=np.float32)
    for name, values in reversed(list(weights.items())):
        if values.shape == shift.shape:
            errors = model.logits({**weights, name: values + shift}, rows) - logits - shift
            # Among several classes, what is added to all logits of a row changes no chance.
            errors -= errors[:, :1] * (len(shift) > 1)
            if np.abs(errors).max() < 1e-3:
                return name
    return None


def build_mlp(features: int, outputs: int) -> "nn.Module":
    from torch import nn

    return nn.Sequential(
        nn.Linear(features, HIDDEN_UNITS), nn.ReLU(), nn.Linear(HIDDEN_UNITS, outputs)
    )


def _import_factory(name: str, features: int, outputs: int) -> Callable[[int, int], "nn.Module"]:
    """Try it on made-up rows, so that a fault shows at once and its text holds no patient."""
    import torch

    from flower_secure.clients.dp.check import check_layers

    try:
        factory: Callable[[int, int], nn.Module] = resolve_name(name)
    except Exception as error:
        allowed = f"a factory that is installed or on PYTHONPATH ({_one_line(error)})"
        raise SettingError("model", name, allowed) from None
    wanted = f"a factory(features, outputs) of a torch module from (rows, {features}) to "
    wanted += f"(rows, {outputs}) logits"
    try:
        module = factory(features, outputs)
        shape = tuple(module.eval()(torch.zeros(2, features)).shape)
    except Exception as error:
        raise SettingError("model", name, f"{wanted} ({_one_line(error)})") from None
    if shape != (2, outputs):
        raise SettingError("model", name, f"{wanted} (two rows gave the shape {shape})")
    check_layers(module)
    return factory


def _one_line(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())

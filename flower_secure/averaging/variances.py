"""Keeps a BatchNorm's variances usable under noise, which could take them below zero.

It reads only the noised model, so it costs no privacy.
"""

import logging
import math

import numpy as np

from flower_secure.encoding.model import Model, Tensor
from flower_secure.privacy.sum_noise import SumNoise

_log = logging.getLogger("flwr.secure")

_NAMES = ("running_var", "moving_variance")


class VarianceFloor:
    """Raises a variance to the least deviation of a round's noise, below which it says nothing."""

    def __init__(self, noise: SumNoise | None) -> None:
        # Noise for patients goes only to trained weights.
        self._noise = noise if noise is not None and noise.unit == "site" else None
        self._names: list[str] | None = None
        self._has_warned = False

    def apply(self, model: Model, start: Model, round_number: int, sites: int) -> dict[str, Tensor]:
        """Return the model that a sum of this many sites gave, with its variances raised."""
        if self._noise is None:
            return dict(model)
        if self._names is None:
            self._names = find_variances(start)
        terms = self._noise.terms(round_number)
        floor = terms.noise_multiplier * terms.clipping_norm
        floor /= math.sqrt(sites) if terms.mode == "local" else sites
        low = [name for name in self._names if name in model and (model[name] < floor).any()]
        if low and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "The noise swamps the BatchNorm variances in tensors %s, so they are kept at %.2g "
                "or more. GroupNorm and LayerNorm keep no statistics, and do better under noise.",
                ", ".join(low),
                floor,
            )
        return {**model, **{name: np.maximum(model[name], floor) for name in low}}


def find_variances(model: Model) -> list[str]:
    """Name the running variances. Tensors that are only numbered are known by their neighbours."""
    names, tensors = list(model), list(model.values())
    if not all(name.isdecimal() for name in names):
        return [name for name in names if name.removesuffix(":0").endswith(_NAMES)]
    return [name for at, name in enumerate(names) if _lies_like_a_variance(tensors, at)]


def _lies_like_a_variance(tensors: list[Tensor], at: int) -> bool:
    own = tensors[at]

    def alike(place: int) -> bool:
        return 0 <= place < len(tensors) and tensors[place].shape == own.shape

    if own.ndim != 1 or own.dtype.kind != "f" or not alike(at - 1) or (own < 0).any():
        return False
    # Torch lists the mean, the variance and a count of batches.
    if any(after.size == 1 and after.dtype.kind == "i" for after in tensors[at + 1 : at + 2]):
        return True
    # Keras ends a layer with the scale, the shift, the mean and the variance.
    ends_four = alike(at - 2) and alike(at - 3) and not alike(at + 1)
    return ends_four and bool((own > 0).all() and (tensors[at - 3] > 0).all())

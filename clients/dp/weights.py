"""The user's model, as the arrays that Flower sends and receives."""

from collections.abc import Collection
from functools import cached_property

import numpy as np
import torch
from flwr.app import Context
from flwr.common import NDArrays
from torch import Tensor, nn

from flower_secure.clients.dp import trained
from flower_secure.clients.dp.trained import FROZEN_HASH
from flower_secure.clients.head import PersonalHead, shared_part
from flower_secure.encoding.model import Tensor as Array
from flower_secure.errors import Refusal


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
        return trained.entries(self._model, trained=True) | {FROZEN_HASH: self._frozen_hash}

    def whole(self) -> dict[str, Array]:
        """Copy the entries."""
        return {name: trained.as_array(entry) for name, entry in self.entries.items()}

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
        return torch.from_numpy(trained.frozen_hash(self._model))
